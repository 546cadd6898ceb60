"""The scale, limits and ticks of an axis."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from matplotlib.scale import FuncScale, LinearScale, LogScale, ScaleBase
from matplotlib.ticker import LogLocator, MaxNLocator
from matplotlib.transforms import Transform
from numpy.typing import ArrayLike

from tune_harness.experiment.ranking import Objective
from tune_harness.report.domains import format_domain_value, list_discrete_values
from tune_harness.search.gaussian_process import Array
from tune_harness.space import Choice, Domain

_PADDING = 0.035
_MAX_OPTION_TICK_COUNT = 8
_ACCURACY_TICKS = (0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 1)
_ACCURACY_POLE = 1.01


@dataclass(frozen=True)
class Scale:
    label: str
    low: float
    high: float
    ticks: dict[float, str]
    mapping: ScaleBase = field(default_factory=lambda: LinearScale(None))
    note: str = ""
    """Follows the label of an axis."""

    @property
    def padded_limits(self) -> tuple[float, float]:
        transform: Transform = self.mapping.get_transform()
        start, end = transform.transform([self.low, self.high])
        padding = _PADDING * (end - start)
        low, high = transform.inverted().transform([start - padding, end + padding])
        return low, high

    def normalize(self, values: ArrayLike) -> Array:
        """Return the position of each value on the axis, from 0 at `low` to 1 at `high`."""
        start, end, *mapped = self.mapping.get_transform().transform(np.append([self.low, self.high], values))
        return (np.array(mapped) - start) / (end - start)


def make_linear_scale(label: str, values: Iterable[float], *, is_integer: bool = False, unit: str = "") -> Scale:
    low, high = _compute_limits(values)
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_integer, min_n_ticks=1).tick_values(low, high)
    return Scale(label, low, high, _format_ticks(ticks, low, high, unit))


def make_log_scale(label: str, values: Iterable[float], unit: str = "") -> Scale:
    """Return a logarithmic scale for the positive values, or a linear one if they span less than a factor of 5."""
    low, high = _compute_limits(value for value in values if value > 0)
    if low <= 0 or high < 5 * low:
        return make_linear_scale(label, (low, high), unit=unit)
    multiples = (1, 2, 5) if math.log10(high / low) < 2.1 else (1,)
    ticks = LogLocator(subs=multiples, numticks=7).tick_values(low, high)
    return Scale(label, low, high, _format_ticks(ticks, low, high, unit), LogScale(None))


def make_score_scale(objective: Objective, scores: Iterable[float]) -> Scale:
    """Return a scale that expands the good end if the poor scores would otherwise compress the good ones."""
    low, high = _compute_limits(scores)
    if objective.mode == "min" and 0 < 10 * low < high:
        return make_log_scale(objective.metric, (low, high))
    is_near_one = low >= 0 and 0.9 < high <= 1 and _ACCURACY_POLE - low > 6 * (_ACCURACY_POLE - high)
    if objective.mode == "max" and is_near_one:
        functions = (lambda score: -np.log(_ACCURACY_POLE - score), lambda value: _ACCURACY_POLE - np.exp(-value))
        ticks = _format_ticks(_ACCURACY_TICKS, low, high)
        return Scale(objective.metric, low, high, ticks, FuncScale(None, functions), " (stretched near 1)")
    return make_linear_scale(objective.metric, (low, high))


def make_epoch_scale(epoch_count: int) -> Scale:
    return make_linear_scale("epoch", (1, epoch_count), is_integer=True)


def make_time_scale(start: float, end: float) -> Scale:
    """Return a scale of seconds, with ticks in a unit that suits `end`."""
    units = (("hours", 3600, 3 * 3600), ("minutes", 60, 300), ("seconds", 1, -math.inf))
    label, seconds = next((label, seconds) for label, seconds, min_end in units if end > min_end)
    scale = make_linear_scale(label, (start / seconds, end / seconds))
    ticks = {tick * seconds: text for tick, text in scale.ticks.items()}
    return replace(scale, low=scale.low * seconds, high=scale.high * seconds, ticks=ticks)


def make_domain_scale(domain: Domain) -> Scale:
    """Return the scale of the results of `get_coordinate`."""
    if isinstance(domain, Choice):
        values = list_discrete_values(domain) or []
        ranks = range(0, len(values), math.ceil(len(values) / _MAX_OPTION_TICK_COUNT))
        ticks: dict[float, str] = {rank: format_domain_value(domain, values[rank]) for rank in ranks}
        return Scale(domain.key, -0.5, len(values) - 0.5, ticks)
    unit = "%" if domain.percent else ""
    if domain.is_log:
        return make_log_scale(domain.key, (domain.low, domain.high), unit)
    return make_linear_scale(domain.key, (domain.low, domain.high), is_integer=domain.is_integer, unit=unit)


def get_coordinate(domain: Domain, value: float) -> float:
    """Return the value of a range, or the rank of an option."""
    if isinstance(domain, Choice):
        return (list_discrete_values(domain) or []).index(value)
    return value


def _compute_limits(values: Iterable[float]) -> tuple[float, float]:
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    if high - low > 1e-9 * abs(low):
        return low, high
    padding = abs(low) / 20 or 1.0
    return low - padding, high + padding


def _format_ticks(ticks: Iterable[float], low: float, high: float, unit: str = "") -> dict[float, str]:
    tolerance = 1e-9 * (high - low)
    visible = (tick for tick in ticks if low - tolerance <= tick <= high + tolerance)
    return {tick: f"{tick:.6g}".replace("e-0", "e-") + unit for tick in visible}
