"""Normalizing a space as it was written, and replacing values in it by dotted key."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tune_harness.errors import InputError, format_option
from tune_harness.space.domains import KINDS, MODIFIERS, is_domain
from tune_harness.space.file import parse_yaml
from tune_harness.space.keys import is_under, join_key
from tune_harness.space.schema import SHORT_FORMS, expand_short_form, is_placeholder

LOCATIONS = (
    *("data.source", "data.val", "data.test", "model.name", "model.weights", "task.name"),
    *("objective", "working_directory", "search.warm_start"),
)
"""The keys that may hold a path or an object from Python."""
CODE_NAMES = ("optimizer.name", "schedule.name", "loss.name")
"""The keys that hold a built-in name or a reference to code. Unlike `LOCATIONS`, they are part of the identity."""
_ARGUMENT_SECTIONS = ("model.args", "data.args", "optimizer.args", "schedule.args", "loss.args")
USER_SECTIONS = (*_ARGUMENT_SECTIONS, "model.rename", "groups", "task", "params", "search.constraints")
"""The mappings whose keys the user names, and which keep their letter case."""

_OPTIONAL_KEYS = (
    *SHORT_FORMS,
    *_ARGUMENT_SECTIONS,
    *("description", "search", "checkpoints", "data.augment", "params", "search.constraints"),
)
"""The keys for which null means the default."""


def is_location(key: str) -> bool:
    """Return whether `key` is in `LOCATIONS` or `CODE_NAMES`, or is the short form of such a key."""
    return _expand_short_key(key) in (*LOCATIONS, *CODE_NAMES)


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split `KEY=VALUE` into the dotted key and the value, parsed as YAML.

    Raises:
        InputError: `text` has another form, or the value is invalid YAML.
    """
    key, separator, value = text.partition("=")
    key = key.strip()
    if not separator or not all(key.split(".")):
        raise InputError(f"{format_option('set', text)}: write KEY=VALUE, such as init.std=0.02.")
    return key, parse_yaml(value, format_option("set", key), key)


def normalize_config(value: Any, directory: Path, key: str = "") -> Any:
    """Return a copy of `value` with the schema's keys in lower case, short forms expanded and paths made absolute.

    Args:
        value: A space or a part of one.
        directory: The base of relative paths.
        key: The dotted key of `value`, without list indexes and without the keys of domains.

    Raises:
        InputError: Two keys differ only in letter case.
    """
    if isinstance(value, Mapping):
        return _normalize_mapping(value, directory, key)
    if isinstance(value, list | tuple):
        return [normalize_config(item, directory, key) for item in value]
    if key in ("data.val", "data.test") and isinstance(value, str) and not (directory / value).exists():
        value = _parse_split_size(value)
    if is_location(key) and isinstance(value, str | os.PathLike):
        return _resolve_location(os.fspath(value), directory, _expand_short_key(key))
    if key == "command" and isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    return value


def map_leaves(value: Any, function: Callable[[str, Any], Any], key: str = "") -> Any:
    """Return a copy of `value` with each leaf replaced by `function(key, leaf)`.

    List items and the options of a domain have the key of the list or the domain itself.
    """
    if isinstance(value, list):
        return [map_leaves(item, function, key) for item in value]
    if is_domain(value):
        return {name: map_leaves(item, function, key) for name, item in value.items()}
    if isinstance(value, dict):
        return {name: map_leaves(item, function, join_key(key, name)) for name, item in value.items()}
    return function(key, value)


def assign_value(space: dict[str, Any], key: str, value: Any, directory: Path) -> None:
    """Replace the value at one dotted key of `space`, in place.

    Args:
        space: The values of a space, with domains as mappings.
        key: The dotted key. Missing mappings on the way to it are created.
        value: The new value.
        directory: The base of relative paths in `value`.

    Raises:
        InputError: `key` leads into a scalar, into a domain or past the end of a list.
    """
    node: Any = space
    parent = ""
    schema_key = ""
    remainder = key
    while True:
        name, remainder = _split_key(node, remainder)
        subscript = _get_subscript(node, name, key, parent)
        parent = join_key(parent, name)
        if isinstance(node, dict) and not is_domain(node):
            schema_key = join_key(schema_key, name)
        if not remainder:
            node[subscript] = normalize_config(expand_short_form(key, value), directory, schema_key)
            return
        if isinstance(node, dict) and node.get(subscript) is None:
            node[subscript] = {}
        node = node[subscript]


def _split_key(node: Any, key: str) -> tuple[str, str]:
    """Split the first name from `key`. A user's own key, such as `optimizer.lr` in `params`, may contain dots."""
    name = key.partition(".")[0]
    if isinstance(node, dict):
        name = max((existing for existing in node if is_under(key, existing)), key=len, default=name)
    return name, key[len(name) + 1 :]


def _get_subscript(node: Any, name: str, key: str, parent: str) -> str | int:
    option = format_option("set", key)
    if isinstance(node, list):
        if not name.isdecimal() or int(name) >= len(node):
            raise InputError(f"{option}: {parent} is a list of {len(node)} values, indexed from 0.")
        return int(name)
    if not isinstance(node, dict):
        raise InputError(f"{option}: {parent} is the single value {node!r} and has no '{name}'. Set all of {parent}.")
    if is_domain(node) and name not in (*KINDS, *MODIFIERS):
        raise InputError(f"{option}: {parent} is a domain. Set all of it, as in {parent}=VALUE.")
    return name


def _normalize_mapping(mapping: Mapping[Any, Any], directory: Path, key: str) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for written_name, item in mapping.items():
        name = str(written_name) if is_under(key, *USER_SECTIONS) else str(written_name).lower()
        if name in entries:
            raise InputError(f"{join_key(key, name)}: a key may stand only once, in whatever letter case.")
        entries[name] = item
    if key and is_domain(entries):
        return {name: normalize_config(item, directory, key) for name, item in entries.items()}
    result = {}
    for name, item in entries.items():
        path = join_key(key, name)
        if item is not None or path not in _OPTIONAL_KEYS:
            result[name] = normalize_config(expand_short_form(path, item), directory, path)
    return result


def _expand_short_key(key: str) -> str:
    return join_key(key, SHORT_FORMS[key]) if key in SHORT_FORMS else key


def _parse_split_size(text: str) -> str | float:
    """Convert a fraction or a count that is quoted or a percentage. Any other string is returned unchanged."""
    match = re.fullmatch(r"(\d*\.?\d+)\s*(%?)", text)
    if not match:
        return text
    if match[2]:
        return float(f"{match[1]}e-2")
    return int(text) if text.isdecimal() else float(text)


def _resolve_location(text: str, directory: Path, key: str) -> str:
    """Make `text` absolute if it is a path. Names, URLs and `module:callable` are returned unchanged."""
    if is_placeholder(text) or (key, text) == ("model.weights", "pretrained"):
        return text
    if key == "search.warm_start" and "://" in text:
        return text
    if match := re.fullmatch(r"(.*\.py)(:[\w.]+)", text):
        return os.path.abspath(directory / os.path.expanduser(match[1])) + match[2]
    if key in CODE_NAMES:
        return text
    path = directory / os.path.expanduser(text)
    is_path = key in ("search.warm_start", "working_directory") or not re.fullmatch(r"[\w-]+|\w[\w.]*:.+", text)
    if is_path or (is_under(key, "data") and path.exists()):
        return os.path.abspath(path)
    return text
