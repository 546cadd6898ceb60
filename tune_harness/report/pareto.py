"""The trade-off between the score and a second metric, such as the model's size or its latency."""

import math
from dataclasses import dataclass

from tune_harness.experiment.metrics import MEASUREMENT_NAMES
from tune_harness.experiment.state import TrialRecord
from tune_harness.report.search_analysis import SearchAnalysis


@dataclass(frozen=True)
class TradeOff:
    metric: str
    bounds: list[float]
    """The finite bounds of the metric's constraint."""
    values: dict[TrialRecord, float]
    """The metric of each trial that has it, also if the trial has no score."""
    front: list[TrialRecord]
    """The feasible trials that no other one dominates, from the best value of the metric to the best score."""


def find_trade_offs(analysis: SearchAnalysis) -> list[TradeOff]:
    """Return a trade-off for each measurement and each constrained metric that a trial has.

    Lower is better, except for a metric other than a measurement whose constraint has only a `min`.
    """
    constraints = {metric: (low, high) for metric, low, high in analysis.objective.constraints}
    trade_offs = []
    for metric in dict.fromkeys([*MEASUREMENT_NAMES, *constraints]):
        values = {
            trial: value
            for trial in analysis.snapshot.state.trials
            if (value := get_trial_metric(trial, metric)) is not None
        }
        if not values or metric == analysis.objective.metric:
            continue
        low, high = constraints.get(metric, (-math.inf, math.inf))
        sign = 1 if metric in MEASUREMENT_NAMES or math.isfinite(high) else -1
        costs = {
            trial: (sign * values[trial], analysis.objective.to_cost(analysis.get_score(trial)))
            for trial in analysis.ranking
            if trial in values
        }
        trade_offs.append(TradeOff(metric, list(filter(math.isfinite, (low, high))), values, _find_front(costs)))
    return trade_offs


def get_trial_metric(trial: TrialRecord, metric: str) -> float | None:
    """Return a measurement of the trial's model, or else a metric of its best epoch."""
    return trial.measurements.get(metric, (trial.best or {}).get(metric))


def _find_front(costs: dict[TrialRecord, tuple[float, float]]) -> list[TrialRecord]:
    front: list[TrialRecord] = []
    for trial in sorted(costs, key=costs.__getitem__):
        if not front or costs[trial][1] < costs[front[-1]][1] or costs[trial] == costs[front[-1]]:
            front.append(trial)
    return front
