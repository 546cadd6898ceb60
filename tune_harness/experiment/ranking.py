"""The objective, which ranks epochs and trials."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Self

EpochMetrics = dict[str, Any]
"""One epoch's numbers. One that is not finite is None."""


@dataclass(frozen=True)
class Objective:
    """In its methods, `measurements` are those of the rows' trial, and count as values of each row."""

    metric: str
    mode: str
    constraints: tuple[tuple[str, float, float], ...] = ()
    """The metric, lower bound and upper bound of each entry of `search.constraints`."""

    def to_cost(self, score: float) -> float:
        """Return the score with the sign for which lower is better."""
        return -score if self.mode == "max" else score

    def select_constraints(self, metrics: Collection[str]) -> Self:
        """Return a copy that has only the constraints on `metrics`."""
        return replace(self, constraints=tuple(bounds for bounds in self.constraints if bounds[0] in metrics))

    def describe_violations(self, values: Mapping[str, Any]) -> str:
        """Return a sentence for each constraint that `values` violate, or "" if they are feasible."""
        return " ".join(
            f"{metric} is {format_metric_value(values.get(metric))}, "
            f"but search.constraints requires {describe_bounds(metric, low, high)}."
            for metric, low, high in self.constraints
            if self.select_constraints([metric]).compute_violation(values)
        )

    def compute_violation(self, row: Mapping[str, Any], measurements: Mapping[str, float] = {}) -> float:
        """Return the summed relative distance from the constraints' bounds: 0 if feasible, infinite if unknown."""
        violation = 0.0
        for metric, low, high in self.constraints:
            if (value := row.get(metric, measurements.get(metric))) is None:
                return math.inf
            bound = min(max(value, low), high)
            violation += abs(value - bound) / (abs(bound) or 1)
        return violation

    def get_sort_key(
        self, row: Mapping[str, Any], measurements: Mapping[str, float] = {}
    ) -> tuple[float, float, float]:
        """Return a key that sorts the best row first: by violation, then by score, then by validation loss."""
        loss = row.get("val_loss")
        return (
            self.compute_violation(row, measurements),
            self.to_cost(row[self.metric]),
            math.inf if loss is None else loss,
        )

    def select_best(self, rows: Iterable[EpochMetrics], measurements: Mapping[str, float] = {}) -> EpochMetrics | None:
        """Return the best of the rows that have a score."""
        scored_rows = (row for row in rows if row.get(self.metric) is not None)
        return min(scored_rows, key=lambda row: self.get_sort_key(row, measurements), default=None)


class LastEpoch(Objective):
    """For a run that trains on its validation data, and so has nothing to choose an epoch by."""

    def select_best(self, rows: Iterable[EpochMetrics], measurements: Mapping[str, float] = {}) -> EpochMetrics | None:
        return max((row for row in rows if row.get(self.metric) is not None), key=itemgetter("epoch"), default=None)


def describe_bounds(metric: str, low: float, high: float) -> str:
    """Return a constraint as an inequality, such as `latency_ms <= 5`."""
    if low == -math.inf:
        return f"{metric} <= {format_metric_value(high)}"
    if high == math.inf:
        return f"{metric} >= {format_metric_value(low)}"
    return f"{format_metric_value(low)} <= {metric} <= {format_metric_value(high)}"


def format_metric_value(value: float | None) -> str:
    """Format an integer with all its digits, and any other number with six."""
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if float(value).is_integer() else f"{value:.6g}"
