"""The order of a domain's values, and the valid values beyond its bounds.

A `value` here is an entry of a trial's `params`: a number of a range, or the index of an option.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from itertools import pairwise
from pathlib import Path

from tune_harness.display.describe import format_value
from tune_harness.errors import InputError
from tune_harness.space import Choice, Domain, Params, Range, Space, validate_config
from tune_harness.space.domains import serialize_domains
from tune_harness.space.overrides import assign_value

_MAX_EXTENSION_FACTOR = 100
_MAX_RANGE_LEVEL_COUNT = 6
_UNVALIDATED_PREFIXES = ("model.args.", "task.", "params.")


def get_levels(domain: Domain) -> list[float] | None:
    """Return the values of a numeric choice or a short discrete range in ascending order; None for other domains."""
    if isinstance(domain, Range):
        if domain.value_count is not None and domain.value_count <= _MAX_RANGE_LEVEL_COUNT:
            return [domain.get_value(index) for index in range(domain.value_count)]
        return None
    if all(type(option) in (int, float) for option in domain.options):
        return sorted(range(len(domain.options)), key=lambda index: domain.options[int(index)])
    return None


def list_discrete_values(domain: Domain) -> list[float] | None:
    """Return all values of a choice or a short discrete range, in their order if they have one."""
    if isinstance(domain, Range):
        return get_levels(domain)
    return get_levels(domain) or list(range(len(domain.options)))


def is_categorical(domain: Domain) -> bool:
    return isinstance(domain, Choice) and get_levels(domain) is None


def get_position(domain: Domain, value: float) -> float:
    """Return the quantile of `value` in the domain, or the index of a categorical option."""
    if isinstance(domain, Range):
        return domain.to_quantile(value)
    if levels := get_levels(domain):
        return (levels.index(value) + 0.5) / len(levels)
    return value


def add_values(domain: Range, values: Collection[float]) -> Range:
    """Return a range that also has `values`, which for an enqueued trial may be outside it or between its steps."""
    if all(domain.snap(value) == value for value in values):
        return domain
    step = domain.step
    if step and any(domain.get_value(domain.get_index(value)) != value for value in values):
        step = math.gcd(int(step), *(int(value - domain.low) for value in values)) if domain.is_integer else None
    return replace(domain, low=min(domain.low, *values), high=max(domain.high, *values), step=step)


def format_domain_value(domain: Domain, value: float) -> str:
    if isinstance(domain, Range):
        return format_value(domain.format_value(value))
    return format_value(serialize_domains(domain.options[int(value)]))


def round_bound(value: float, *, up: bool) -> float:
    """Round to two significant digits in the given direction."""
    return float(Context(2, ROUND_CEILING if up else ROUND_FLOOR).plus(Decimal(f"{value:.10g}")))


def find_extended_bound(space: Space, params: Params, domain: Domain, *, up: bool) -> float | None:
    """Return a valid number well beyond one bound of a numeric domain, or None if that bound is the key's limit."""
    for bound in _iter_extended_bounds(domain, up):
        if isinstance(domain, Range):
            extended = domain.with_bounds(min(bound, domain.low), max(bound, domain.high))
            bound = extended.high if up else extended.low
            if domain.key == "data.size" and not _is_variant_count_valid(space, extended):
                continue
        values = space.get_values(params)
        try:
            assign_value(
                values, domain.path, domain.format_value(bound) if isinstance(domain, Range) else bound, Path()
            )
            validate_config(values)
        except InputError:
            continue
        return bound
    return None


def _is_variant_count_valid(space: Space, domain: Range) -> bool:
    try:
        space.apply_overrides([(domain.path, serialize_domains(domain))]).list_model_variants()
    except InputError:
        return False
    return True


def _iter_extended_bounds(domain: Domain, up: bool) -> Iterator[float]:
    """Yield candidates for a new bound, the farthest first."""
    if isinstance(domain, Range):
        numbers = [domain.low, domain.high]
        is_integer = domain.is_integer
        is_geometric = domain.is_log
    else:
        numbers = sorted(domain.options)
        is_integer = all(type(number) is int for number in numbers)
        is_geometric = numbers[0] > 0 and all(higher >= 1.9 * lower for lower, higher in pairwise(numbers))
    inner, bound = numbers[-2:] if up else numbers[1::-1]
    if is_geometric:
        target = bound * min(_MAX_EXTENSION_FACTOR, max(1 / _MAX_EXTENSION_FACTOR, bound / inner))
    else:
        target = bound + (bound - inner)
        if numbers[0] >= 0:
            target = max(target, 0)
    if is_integer and numbers[0] >= 1:
        target = max(target, 1)
    # The schema has no limits for the user's own keys, and one that stays within 0..1 may be a probability.
    if not is_integer and numbers[-1] <= 1 <= target and domain.path.startswith(_UNVALIDATED_PREFIXES):
        target = (bound + 1) / 2
    for fraction in (1, 0.5, 0.25, 0.1, 0.02):
        if is_geometric and target:
            candidate = bound * (target / bound) ** fraction
        else:
            candidate = bound + (target - bound) * fraction
        if is_integer:
            candidate = (math.floor if up else math.ceil)(round(candidate, 6))
        else:
            candidate = _round_toward(candidate, bound)
        if candidate > bound if up else candidate < bound:
            yield candidate


def _round_toward(value: float, bound: float) -> float:
    rounded = round_bound(value, up=value < bound)
    return rounded if abs(rounded - value) < abs(bound - value) / 2 else float(f"{value:.6g}")
