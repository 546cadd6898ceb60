"""Finding the `state_dict` among the contents of a checkpoint file."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tune_harness.errors import InputError, format_suggestion

_CONVENTIONAL_KEYS = ("state_dict", "model_state_dict", "model", "state")
_PARAMETER_NAME = re.compile(r"(^|\.)(weight|bias)$")
_MAX_DEPTH = 8

StateDict = dict[str, Tensor]


def select_state_dict(content: object, key: str | None, key_parameter: str) -> tuple[StateDict, list[str]]:
    """Choose the model's tensors in a checkpoint.

    Without `key`, that is the only candidate, or the only one under a conventional key such as `state_dict`.

    Args:
        content: What the file holds.
        key: The dotted path of the `state_dict`, or None to find it.
        key_parameter: The name of the parameter that gives `key`, for error messages.

    Returns:
        The tensors by name, which are empty if there are none, and the paths of the candidates that were passed over.

    Raises:
        InputError: `key` names no tensors, or is None and there are several candidates.
    """
    groups = _find_tensor_groups(content)
    candidates = _list_candidates(groups)
    if key is not None:
        if key not in groups:
            raise InputError(f"{key_parameter}='{key}' names no state_dict. {format_suggestion(key, candidates)}")
        return groups[key], []
    conventional = [path for path in candidates if set(path.split(".")) <= set(_CONVENTIONAL_KEYS)]
    preferred = conventional or candidates
    if len(preferred) > 1:
        listing = ", ".join(f"{path!r} ({len(groups[path])} tensors)" for path in candidates)
        raise InputError(f"it has {len(candidates)} state_dicts: {listing}. Set {key_parameter} to one of these keys.")
    if not preferred:
        return {}, []
    if preferred == [""]:  # A slash in a bare state_dict is a part of the name.
        return _get_named_tensors(content), []
    return groups[preferred[0]], [path for path in candidates if path not in preferred]


def select_format1_state_dict(content: object) -> StateDict:
    """Return the tensors under the first conventional key, else the top-level ones, as experiments of format 1 do."""
    if not isinstance(content, Mapping):
        return {}
    groups = _group_by_directory(content)
    for key in _CONVENTIONAL_KEYS:
        if state := select_format1_state_dict(content.get(key, groups.get(key))):
            return state
    return _get_named_tensors(content)


def _find_tensor_groups(content: object) -> dict[str, StateDict]:
    """Return the named tensors of each nested mapping by its dotted path. Optimizer states are skipped."""
    groups = {}
    visited: dict[int, object] = {}  # It holds the objects, so that their ids are not reused.
    pending: deque[tuple[tuple[str, ...], object]] = deque([((), content)])
    while pending:
        path, node = pending.popleft()
        if not isinstance(node, Mapping | list | tuple) or id(node) in visited or len(path) > _MAX_DEPTH:
            continue
        visited[id(node)] = node
        children: dict[Any, Any]
        if isinstance(node, Mapping):
            if "param_groups" in node and path:
                continue
            children = {key: value for key, value in node.items() if "/" not in str(key)} | _group_by_directory(node)
        else:
            children = dict(enumerate(node))
        if tensors := _get_named_tensors(children):
            groups[".".join(path)] = tensors
        pending.extend(
            ((*path, str(key)), value) for key, value in children.items() if not str(key).endswith("_extra_state")
        )
    return groups


def _list_candidates(groups: Mapping[str, StateDict]) -> list[str]:
    """Return the paths of the groups that look most like a model's, and not like metrics or a generator's state."""
    with_parameter_names = [path for path, state in groups.items() if any(map(_PARAMETER_NAME.search, state))]
    with_arrays = [
        path for path, state in groups.items() if any(item.is_floating_point() and item.ndim for item in state.values())
    ]
    return with_parameter_names or with_arrays or list(groups)


def _group_by_directory(content: Mapping[Any, Any]) -> dict[str, dict[str, Any]]:
    """Group the keys of the form `group/name`, which is how HDF5 nests."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in content.items():
        directory, separator, name = str(key).partition("/")
        if separator:
            groups[directory][name] = value
    return groups


def _get_named_tensors(content: Any) -> StateDict:
    return {key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)}
