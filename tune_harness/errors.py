"""The errors that users see as one message, with no traceback, and helpers that format such messages."""

import difflib
from collections.abc import Iterable
from contextvars import ContextVar

_MAX_LISTED_CHOICES = 20

is_command_line: ContextVar[bool] = ContextVar("is_command_line", default=False)
"""Whether the caller is the command line. It decides how `format_option` spells an option."""


class HarnessError(Exception):
    """The operation could not continue. The command line exits with 1."""


class InputError(HarnessError, ValueError):
    """The input is invalid. The message names the parameter, the value and the rule. The command line exits with 2."""


def format_option(name: str, value: object = None) -> str:
    """Spell an option as the caller writes it: `--time-budget 5m` in a command, and `time_budget='5m'` in Python.

    Args:
        name: The option's keyword in the Python API.
        value: The value to show with it. None shows the name alone, and True stands for a flag without a value.
    """
    if not is_command_line.get():
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = f"--{name.replace('_', '-')}"
    if value is None or value is True:
        return flag
    return f"{flag} {value}"


def format_suggestion(word: object, valid: Iterable[str]) -> str:
    """Return a sentence that names the valid word closest to `word`, or lists the valid words if none is close."""
    words = sorted(valid)
    if closest := difflib.get_close_matches(str(word).lower(), words, n=1):
        return f"Did you mean '{closest[0]}'?"
    if not words:
        return "It takes none."
    if len(words) > _MAX_LISTED_CHOICES:
        words[_MAX_LISTED_CHOICES:] = ["..."]
    return f"Choose from: {', '.join(words)}."
