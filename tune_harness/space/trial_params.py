"""Converting `KEY=VALUE` assignments to the params of one trial of a space."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tune_harness.errors import InputError, format_option, format_suggestion
from tune_harness.space.domain_parser import parse_number
from tune_harness.space.domains import Choice, Domain, Params, Range, serialize_domains, walk
from tune_harness.space.keys import has_overlap, is_under, join_key
from tune_harness.space.overrides import USER_SECTIONS, normalize_config
from tune_harness.space.schema import expand_short_form
from tune_harness.space.space import Space
from tune_harness.space.variants import find_variant_index

Assignments = dict[str, Any]


def build_trial_params(space: Space, assignments: Iterable[tuple[str, Any]], default_params: Params) -> Params:
    """Return the params of the trial that has the assigned values.

    Args:
        space: The experiment's space.
        assignments: Pairs of a searched dotted key and a value. The prefix `params.` is optional. An option of a
            choice is selected by its value. A number may be outside its range, if the config is valid.
        default_params: The params for the domains that are not assigned. A domain that is missing here too takes its
            guess, or else its median.

    Raises:
        InputError: A key is not searched, a value is not an option, or the config is invalid.
    """
    searched = list(dict.fromkeys(domain.path for domain in space.domains.values()))
    requested = {}
    for written_key, value in assignments:
        key = _resolve_key(written_key, searched)
        requested[key] = normalize_config(value, Path.cwd(), key)
    params = _match_node(space.tree, "", requested, default_params)
    config = space.get_config(params)
    if space.is_builtin:
        find_variant_index(space.list_model_variants(), config)  # Rejects a data.size that was not decoded.
    return params


def _resolve_key(key: str, searched: list[str]) -> str:
    for candidate in (key, f"params.{key}"):
        if any(has_overlap(candidate, path) for path in searched):
            return candidate
    suggestion = format_suggestion(key, searched) if searched else "The space has no domains."
    raise InputError(f"{format_option('set', key)}: {key} is not a searched key. {suggestion}")


def _match_node(node: Any, path: str, requested: Assignments, defaults: Params) -> Params:
    """Return the params with which `node` has the `requested` values, whose keys are all at or under `path`."""
    if isinstance(node, Choice):
        return _match_choice(node, requested, defaults)
    node = expand_short_form(path, node)
    if isinstance(node, dict | list):
        return _match_container(node, path, requested, defaults)
    if extra := requested.keys() - {path}:
        raise InputError(f"{min(extra)} is not a key of the space: {path} is a single value.")
    if isinstance(node, Range):
        value = _parse_range_value(node, requested[path]) if requested else _get_default(node, defaults)
        return {node.key: value}
    if requested and not _is_equal(node, requested[path], path):
        raise InputError(f"{path} is {requested[path]!r}, but is not searched: the space fixes it at {node!r}.")
    return {}


def _match_container(node: dict[str, Any] | list[Any], path: str, requested: Assignments, defaults: Params) -> Params:
    children = _get_entries(node, path)
    remaining = dict(requested)
    if path in remaining:
        value = expand_short_form(path, remaining.pop(path))
        if type(value) is not type(node) or (isinstance(node, list) and len(value) != len(node)):
            raise InputError(f"{path} is {value!r}, but must have the structure of {serialize_domains(node)!r}.")
        remaining = _get_entries(value, path) | remaining
    params: Params = {}
    for child_path, child in children.items():
        child_requested = {key: remaining.pop(key) for key in list(remaining) if is_under(key, child_path)}
        params |= _match_node(child, child_path, child_requested, defaults)
    if remaining:
        key = next(iter(remaining))
        raise InputError(f"{key} is not a key of the space. {format_suggestion(key, children)}")
    return params


def _match_choice(choice: Choice, requested: Assignments, defaults: Params) -> Params:
    """Select the option that has the `requested` values: an identical one, else one in range, else the default."""
    matches = {}
    errors = []
    for index, option in enumerate(choice.options):
        try:
            matches[index] = {choice.key: index} | _match_node(option, choice.path, requested, defaults)
        except InputError as error:
            errors.append(error)
    description = ", ".join(f"{key}={value!r}" for key, value in requested.items())
    options = serialize_domains(list(choice.options))
    if not matches:
        raise InputError(f"{description} matches no option of {choice.path}, which are {options!r}.") from errors[0]
    identical = [index for index in matches if requested == {choice.path: options[index]}]
    in_range = [index for index, params in matches.items() if _is_in_range(choice, params, requested)]
    candidates = identical or in_range or list(matches)
    if len(candidates) == 1:
        return matches[candidates[0]]
    default_index = int(_get_default(choice, defaults))
    if default_index not in candidates:
        raise InputError(f"{description} matches several options of {choice.path}: {options!r}. Set all of one.")
    return matches[default_index]


def _is_in_range(choice: Choice, params: Params, requested: Assignments) -> bool:
    return all(
        domain.low <= params[domain.key] <= domain.high
        for domain, _ in walk(choice)
        if isinstance(domain, Range) and domain.key in params and is_under(domain.path, *requested)
    )


def _parse_range_value(domain: Range, value: Any) -> float:
    if domain.percent and value != 0 and not str(value).endswith("%"):
        raise InputError(f"{domain.path} is {value!r}, but must be a percentage, as its range is.")
    number = parse_number(value, domain, f"{domain.path}:")
    if domain.is_log and number <= 0:
        raise InputError(f"{domain.path} is {value!r}, but must be above 0, since its range is logarithmic.")
    return number


def _get_default(domain: Domain, defaults: Params) -> float:
    if domain.key in defaults:
        return defaults[domain.key]
    return domain.from_quantile(0.5) if domain.guess is None else domain.guess


def _get_entries(container: dict[str, Any] | list[Any], path: str) -> dict[str, Any]:
    entries = container.items() if isinstance(container, dict) else enumerate(container)
    return {join_key(path, name): item for name, item in entries}


def _is_equal(fixed: Any, value: Any, path: str) -> bool:
    if isinstance(fixed, str) and isinstance(value, str) and not is_under(path, *USER_SECTIONS):
        return fixed.lower() == value.lower()
    return fixed == value and isinstance(fixed, bool) == isinstance(value, bool)
