"""Dividing a model's parameters into the groups that a list of learning rates refers to."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from tune_harness.errors import InputError, format_suggestion


def assign_parameter_groups(
    model: nn.Module, groups: Sequence[str] | Mapping[str, str], head: frozenset[str]
) -> dict[str, list[str]]:
    """Assign each parameter of `model` to one group.

    Args:
        model: The model whose parameters are assigned.
        groups: The roles "body" and "head", or a shell pattern over parameter names for each group.
        head: The names of the head's parameters.

    Returns:
        The parameter names of each group. Only `body` may be empty, in a model that consists of its head.

    Raises:
        InputError: A group is unknown or empty, or a parameter is in no group.
    """
    names = [name for name, _ in model.named_parameters()]
    if isinstance(groups, Mapping):
        members = _group_by_pattern(names, groups)
        remedy = "End with a group for the rest, such as rest: '*'."
    else:
        members = _group_by_role(names, groups, head)
        remedy = "Use [body, head]."
    grouped = set().union(*members.values())
    if ungrouped := [name for name in names if name not in grouped]:
        others = f" and {len(ungrouped) - 1} more are" if len(ungrouped) > 1 else " is"
        raise InputError(f"groups: the parameter '{ungrouped[0]}'{others} in no group. {remedy}")
    return members


def _group_by_role(names: list[str], groups: Sequence[str], head: frozenset[str]) -> dict[str, list[str]]:
    roles = {"body": [name for name in names if name not in head], "head": [name for name in names if name in head]}
    if unknown := [group for group in groups if group not in roles]:
        raise InputError(
            f"groups: '{unknown[0]}' is not known in a list. {format_suggestion(unknown[0], roles)} "
            "Other groups need patterns, as in {stem: 'conv1.*', rest: '*'}."
        )
    if repeated := [group for group in groups if groups.count(group) > 1]:
        raise InputError(f"groups: '{repeated[0]}' must not be listed twice.")
    if "head" in groups and not roles["head"]:
        raise InputError("groups: no layer of the model makes its output. Give patterns, as in {all: '*'}.")
    return {group: roles[group] for group in groups}


def _group_by_pattern(names: list[str], patterns: Mapping[str, str]) -> dict[str, list[str]]:
    members: dict[str, list[str]] = {}
    assigned: set[str] = set()
    for group, pattern in patterns.items():
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            layers = {
                ".".join([*name.split(".")[:end], "*"]) for name in names for end in range(1, name.count(".") + 1)
            }
            raise InputError(
                f"groups.{group}: '{pattern}' matches no parameter. {format_suggestion(pattern, {*names, *layers})}"
            )
        members[group] = [name for name in matches if name not in assigned]
        if not members[group]:
            raise InputError(
                f"groups.{group}: all that '{pattern}' matches is in earlier groups. The first match wins."
            )
        assigned.update(matches)
    return members
