"""Domains: the nodes of a space's tree for which each trial samples its own value."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

RANGES = ("uniform", "loguniform", "int", "logint")
CHOICES = ("choice", "grid")
KINDS = (*RANGES, *CHOICES)
MODIFIERS = ("guess", "step")
"""The keys that a domain may have beside its kind."""

Params = dict[str, float]
"""A trial's sample for each domain's key: a range's value, or the index of an option."""


@dataclass(frozen=True)
class Range:
    """An interval of numbers that includes both bounds."""

    key: str
    """Unique in the space: the dotted path, with `[i]` where the domain is inside option i of a choice."""
    path: str
    kind: str
    low: float
    high: float
    guess: float | None = None
    percent: bool = False
    step: float | None = None
    """The distance between consecutive values, if the space states one. `high - low` is a multiple of it."""

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "logint")

    @property
    def is_log(self) -> bool:
        return self.kind in ("loguniform", "logint")

    @property
    def is_discrete(self) -> bool:
        return self.is_integer or self.step is not None

    @cached_property
    def value_count(self) -> int | None:
        """The number of distinct values, or None for a continuous range."""
        if self.is_discrete:
            return self.get_index(self.high) + 1
        return None

    def get_value(self, index: int) -> float:
        """Return `low + index * step` of a discrete range, in decimal arithmetic, so that 3 * 0.1 is 0.3."""
        if self.is_integer:
            return self.low + index * (self.step or 1)
        return float(Decimal(str(self.low)) + int(index) * Decimal(str(self.step)))

    def get_index(self, value: float) -> int:
        """Return the index of the value of a discrete range that is nearest to `value`, ignoring the bounds."""
        return round(self._count_steps(value))

    def snap(self, value: float) -> float:
        """Return the value of this range that is nearest to `value`."""
        clipped = min(max(value, self.low), self.high)
        if not self.is_discrete:
            return clipped
        return self.get_value(self.get_index(clipped))

    def with_bounds(self, low: float, high: float) -> Range:
        """Return a copy with other bounds. A discrete range rounds them outward to multiples of its step."""
        if self.is_discrete:
            low = self.get_value(math.floor(round(self._count_steps(low), 9)))
            high = self.get_value(math.ceil(round(self._count_steps(high), 9)))
        return replace(self, low=low, high=high)

    def from_quantile(self, quantile: float) -> float:
        """Return the value at `quantile`, from 0 to 1, of the range's distribution."""
        if self.is_log:
            low, high = self._get_log_bounds()
            return self.snap(low * (high / low) ** quantile)
        if self.value_count is not None:
            return min(self.high, self.get_value(int(quantile * self.value_count)))
        return min(self.high, self.low + quantile * (self.high - self.low))

    def to_quantile(self, value: float) -> float:
        """Invert `from_quantile`. A value outside the range gives a result outside 0 to 1."""
        if self.is_log:
            low, high = self._get_log_bounds()
            return math.log(value / low) / math.log(high / low)
        if self.value_count is not None:
            return (self._count_steps(value) + 0.5) / self.value_count
        return (value - self.low) / (self.high - self.low)

    def format_value(self, value: float) -> float | str:
        """Return `value` as a config holds it."""
        return f"{value}%" if self.percent else value

    def _count_steps(self, value: float) -> float:
        return (value - self.low) / (self.step or 1)

    def _get_log_bounds(self) -> tuple[float, float]:
        """Return the sampled interval. Each integer gets the interval that rounds to it, also at the bounds."""
        if self.is_integer:
            return self.low - 0.5, self.high + 0.5
        return self.low, self.high


@dataclass(frozen=True)
class Choice:
    """A list of options, which may contain further domains."""

    key: str
    path: str
    kind: str
    options: tuple[Any, ...]
    guess: int | None = None

    def from_quantile(self, quantile: float) -> int:
        """Return the index of the option at `quantile`, from 0 to 1."""
        return min(len(self.options) - 1, int(quantile * len(self.options)))


Domain = Range | Choice


def is_domain(value: Any) -> bool:
    """Return whether `value` states a domain, valid or not, as opposed to a mapping with a user's key named `grid`."""
    if not isinstance(value, Mapping):
        return False
    for kind in value.keys() & KINDS:
        if isinstance(value[kind], list | tuple):
            return True
        if value.keys() <= {kind, *MODIFIERS} and not isinstance(value[kind], Mapping):
            return True
    return False


def is_continuous(domain: Domain) -> bool:
    """Return whether `domain` has infinitely many values."""
    return isinstance(domain, Range) and not domain.is_discrete


def serialize_domains(tree: Any) -> Any:
    """Return `tree` with each domain as the mapping that a space file states."""
    if isinstance(tree, Range):
        mapping: dict[str, Any] = {tree.kind: [tree.format_value(tree.low), tree.format_value(tree.high)]}
        if tree.step is not None:
            mapping["step"] = tree.format_value(tree.step)
        if tree.guess is not None:
            mapping["guess"] = tree.format_value(tree.guess)
        return mapping
    if isinstance(tree, Choice):
        options = serialize_domains(list(tree.options))
        if tree.guess is None:
            return {tree.kind: options}
        return {tree.kind: options, "guess": options[tree.guess]}
    if isinstance(tree, dict):
        return {name: serialize_domains(item) for name, item in tree.items()}
    if isinstance(tree, list):
        return [serialize_domains(item) for item in tree]
    return tree


def fill(tree: Any, sample: Callable[[Domain], float]) -> Any:
    """Return `tree` with each domain replaced by its value. `sample` is not called inside unselected options."""
    node_type = type(tree)
    if node_type is dict:
        return {name: fill(item, sample) for name, item in tree.items()}
    if node_type is list:
        return [fill(item, sample) for item in tree]
    if node_type is Choice:
        return fill(tree.options[int(sample(tree))], sample)
    if node_type is Range:
        return tree.format_value(sample(tree))
    return tree


def walk(tree: Any, conditions: Mapping[str, int] | None = None) -> Iterator[tuple[Domain, dict[str, int]]]:
    """Yield each domain in `tree`, with the option index that each enclosing choice needs for it to apply."""
    conditions = dict(conditions or {})
    if isinstance(tree, Range | Choice):
        yield tree, conditions
    if isinstance(tree, Choice):
        for index, option in enumerate(tree.options):
            yield from walk(option, {**conditions, tree.key: index})
    for child in get_children(tree):
        yield from walk(child, conditions)


def get_children(tree: Any) -> list[Any]:
    """Return the values of a mapping or the items of a list. Any other node has none."""
    if isinstance(tree, dict):
        return list(tree.values())
    if isinstance(tree, list):
        return tree
    return []
