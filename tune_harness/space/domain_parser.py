"""Parsing and validating the domains that a space states."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from tune_harness.errors import InputError, format_suggestion
from tune_harness.space.domains import KINDS, MODIFIERS, RANGES, Choice, Domain, Range, is_domain
from tune_harness.space.keys import join_key

_MAX_STEP_COUNT = 10**12


def parse_domains(value: Any, path: str = "", key: str = "") -> Any:
    """Return a copy of `value` with a `Range` or a `Choice` wherever it states a domain.

    Args:
        value: A space or a part of one.
        path: The dotted key of `value`.
        key: Like `path`, with the option index of each enclosing choice.

    Raises:
        InputError: A domain is malformed.
    """
    if is_domain(value):
        return _parse_domain(value, path, key)
    if isinstance(value, Mapping):
        if path != "params":
            _reject_misspelled_domain(value, path)
        return {name: parse_domains(item, join_key(path, name), join_key(key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [parse_domains(item, join_key(path, index), join_key(key, index)) for index, item in enumerate(value)]
    return value


def parse_number(value: Any, domain: Range, message_prefix: str) -> float:
    """Convert a bound, step or value of `domain` to its number type.

    Raises:
        InputError: `value` is not such a number. The message starts with `message_prefix`.
    """
    text = str(value)
    if domain.percent:
        text = text.removesuffix("%")
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if domain.is_integer:
        if not number.is_integer():
            raise InputError(f"{message_prefix} {value!r} is not an integer.")
        return int(number)
    if not math.isfinite(number):
        raise InputError(f"{message_prefix} {value!r} is not a finite number.")
    return number


def _reject_misspelled_domain(value: Mapping[str, Any], path: str) -> None:
    names = [name for name in value if name not in MODIFIERS]
    if len(names) != 1 or not isinstance(value[names[0]], list):
        return
    if "guess" in value or difflib.get_close_matches(str(names[0]).lower(), KINDS, cutoff=0.75):
        raise InputError(f"{path}: '{names[0]}' is not a kind of domain. {format_suggestion(names[0], KINDS)}")


def _parse_domain(value: Mapping[str, Any], path: str, key: str) -> Domain:
    kind = next(kind for kind in KINDS if kind in value)
    if unknown := [name for name in value if name not in (kind, *MODIFIERS)]:
        raise InputError(f"{path}: a domain has one kind, and optionally 'guess' and 'step'. Remove '{unknown[0]}'.")
    if "step" in value and kind not in ("int", "uniform"):
        raise InputError(f"{path}: step is {value['step']!r}, but only int and uniform take a step, not {kind}.")
    if kind in RANGES:
        return _parse_range(value, kind, path, key)
    return _parse_choice(value, kind, path, key)


def _parse_choice(value: Mapping[str, Any], kind: str, path: str, key: str) -> Choice:
    options = value[kind]
    if not isinstance(options, list | tuple) or not options:
        raise InputError(f"{path}: {kind} is {options!r}, but must be a list of one value or more.")
    if duplicates := [option for index, option in enumerate(options) if options.index(option) != index]:
        raise InputError(f"{path}: {kind} lists {duplicates[0]!r} twice.")
    guess = None
    if "guess" in value:
        if value["guess"] not in options:
            raise InputError(f"{path}: the guess {value['guess']!r} must be one of the values {options!r}.")
        guess = options.index(value["guess"])
    parsed = tuple(parse_domains(option, path, f"{key}[{index}]") for index, option in enumerate(options))
    return Choice(key, path, kind, parsed, guess)


def _parse_range(value: Mapping[str, Any], kind: str, path: str, key: str) -> Range:
    bounds = value[kind]
    message_prefix = f"{path}: {kind} is {bounds!r}, but"
    if not isinstance(bounds, list | tuple) or len(bounds) != 2:
        raise InputError(f"{message_prefix} must be two numbers, [low, high].")
    is_percent = all(isinstance(bound, str) and bound.endswith("%") for bound in bounds)
    domain = Range(key, path, kind, 0, 0, percent=is_percent)
    low, high = (parse_number(bound, domain, message_prefix) for bound in bounds)
    if low > high or (low == high and not domain.is_integer):
        raise InputError(f"{message_prefix} the low end must come first and be less than the high end.")
    if domain.is_log and low <= 0:
        raise InputError(f"{message_prefix} both ends must be above 0 on a logarithmic scale.")
    domain = replace(domain, low=low, high=high)
    if value.get("step") is not None:
        domain = _apply_step(domain, value["step"])
    if value.get("guess") is None:
        return domain
    guess = parse_number(value["guess"], domain, f"{path}: the guess")
    if not low <= guess <= high:
        raise InputError(f"{path}: the guess {value['guess']!r} must lie inside the range {bounds!r}.")
    if not math.isclose(domain.snap(guess), guess, rel_tol=1e-12):
        raise InputError(
            f"{path}: the guess {value['guess']!r} must be {low} plus a multiple of the step {domain.step}, "
            f"such as {domain.snap(guess)}."
        )
    return replace(domain, guess=domain.snap(guess))


def _apply_step(domain: Range, value: Any) -> Range:
    """Set the step, and lower `high` to the last value that the step reaches."""
    step = parse_number(value, domain, f"{domain.path}: the step")
    width = Decimal(str(domain.high)) - Decimal(str(domain.low))
    if step <= 0 or 0 < width < Decimal(str(step)):
        raise InputError(f"{domain.path}: step is {value!r}, but must be above 0 and at most high - low = {width}.")
    step_count = int(width / Decimal(str(step)))
    if step_count > _MAX_STEP_COUNT:
        raise InputError(f"{domain.path}: step is {value!r}, but a range may have at most {_MAX_STEP_COUNT:,} steps.")
    domain = replace(domain, step=step)
    return replace(domain, high=domain.get_value(step_count))
