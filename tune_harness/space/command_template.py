"""The placeholders in the argument vector of a `command` space."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tune_harness.space.keys import join_key

TRIAL_PLACEHOLDERS = ("output_directory", "seed", "epochs", "trial_id")

_TOKEN = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}]*)\}|(?P<unmatched>[{}])")


def list_placeholders(command: Sequence[str]) -> list[str]:
    """Return the name of each placeholder in `command`.

    Raises:
        ValueError: An argument has an unmatched brace.
    """
    names = []
    for argument in command:
        for token in _TOKEN.finditer(argument):
            if brace := token["unmatched"]:
                raise ValueError(f"command: {argument!r} has an unmatched '{brace}'. Write '{brace * 2}' for a brace")
            if token["name"] is not None:
                names.append(token["name"])
    return names


def flatten_params(params: Mapping[str, Any] | list[Any], parent: str = "") -> dict[str, Any]:
    """Return every value in `params`, including mappings and lists, by its dotted key."""
    flat = {}
    for name, value in params.items() if isinstance(params, Mapping) else enumerate(params):
        key = join_key(parent, name)
        flat[key] = value
        if isinstance(value, dict | list):
            flat |= flatten_params(value, key)
    return flat


def expand_argument(argument: str, values: Mapping[str, Any]) -> list[str]:
    """Replace the placeholders in `argument` by `values`, which are not scanned for placeholders themselves.

    Returns:
        One argument, except that a lone placeholder whose value is a list gives one argument per item.
    """

    def replace_token(token: re.Match[str]) -> str:
        if token["name"] is None:
            return token[0][0]
        return _format_value(values[token["name"]])

    lone_token = _TOKEN.fullmatch(argument)
    if lone_token and isinstance(items := values.get(lone_token["name"]), list):
        return [_format_value(item) for item in items]
    return [_TOKEN.sub(replace_token, argument)]


def _format_value(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON, whose floats round-trip exactly."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
