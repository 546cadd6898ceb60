"""Counting and indexing the combinations of a space's discrete domains, without enumerating them.

With `grids_only`, only `grid` domains and the choices that contain one are enumerated.
"""

import math
from typing import Any

from tune_harness.space.domains import Choice, Params, Range, get_children, walk


def count_combinations(tree: Any, *, grids_only: bool = False) -> int:
    """Return the number of combinations in `tree`. A domain that is not enumerated counts as one."""
    if not _is_enumerated(tree, grids_only):
        return math.prod(count_combinations(child, grids_only=grids_only) for child in get_children(tree))
    if isinstance(tree, Choice):
        return sum(count_combinations(option, grids_only=grids_only) for option in tree.options)
    return tree.value_count


def get_combination(tree: Any, index: int, *, grids_only: bool = False) -> Params:
    """Return the params of combination `index`. The last domain varies fastest."""
    if _is_enumerated(tree, grids_only):
        if isinstance(tree, Range):
            return {tree.key: tree.get_value(index)}
        for option_index, option in enumerate(tree.options):
            count = count_combinations(option, grids_only=grids_only)
            if index < count:
                return {tree.key: option_index, **get_combination(option, index, grids_only=grids_only)}
            index -= count
    params: Params = {}
    for child in reversed(get_children(tree)):
        index, child_index = divmod(index, count_combinations(child, grids_only=grids_only))
        params |= get_combination(child, child_index, grids_only=grids_only)
    return params


def find_guess_index(tree: Any, *, grids_only: bool = False) -> int:
    """Return the index of the combination that has each guess, and the first value of each domain without one."""
    if _is_enumerated(tree, grids_only):
        if isinstance(tree, Range):
            return 0 if tree.guess is None else tree.get_index(tree.guess)
        *preceding, guessed = tree.options[: (tree.guess or 0) + 1]
        offset = sum(count_combinations(option, grids_only=grids_only) for option in preceding)
        return offset + find_guess_index(guessed, grids_only=grids_only)
    index = 0
    for child in get_children(tree):
        index *= count_combinations(child, grids_only=grids_only)
        index += find_guess_index(child, grids_only=grids_only)
    return index


def _is_enumerated(node: Any, grids_only: bool) -> bool:
    if isinstance(node, Range):
        return node.value_count is not None and not grids_only
    if isinstance(node, Choice):
        # A grid inside an option yields all its values only if that option is selected.
        return not grids_only or any(domain.kind == "grid" for domain, _ in walk(node))
    return False
