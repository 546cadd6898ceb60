"""Ranking trials that have trained for different numbers of epochs, for the sampler."""

import math
import statistics
from collections.abc import Sequence

from tune_harness.experiment.events import TrialState
from tune_harness.experiment.state import ExperimentState, TrialRecord
from tune_harness.search.rungs import RungSchedule, estimate_cost_slope, get_epoch_cost
from tune_harness.space import Params

type _Curve = list[tuple[int, float]]
"""The epoch and the cost at each rung that a trial has reached, and then those of the completed trial."""


def rank_by_extrapolated_cost(state: ExperimentState, schedule: RungSchedule) -> list[TrialRecord]:
    """Return the trials that have a result, best first, by the final cost that they have or are predicted to have.

    Trials that violate `search.constraints` follow the feasible ones, in the order of their violation. Trials that
    ended without a score come last, and begin with those that were pruned for their measurements, the nearest first.
    """
    curves = {trial: curve for trial in state.trials if trial.ranked and (curve := _get_curve(state, trial, schedule))}
    costs = _predict_final_costs(curves, schedule)
    ranked = sorted(curves, key=lambda trial: (state.compute_violation(trial), costs[trial]))
    unranked = [trial for trial in state.trials if trial.ended and trial not in curves]
    return ranked + sorted(unranked, key=lambda trial: _compute_measured_violation(state, trial) or math.inf)


def subsample_trials(ranked: Sequence[Params], max_count: int) -> list[Params]:
    """Return the top trials and an evenly spaced sample of the rest, which bounds the time of a suggestion."""
    top_count = max_count // 3
    stride = math.ceil(max(1, len(ranked) - top_count) / (max_count - top_count))
    return [*ranked[:top_count], *ranked[top_count::stride]]


def _compute_measured_violation(state: ExperimentState, trial: TrialRecord) -> float:
    return state.objective.select_constraints(trial.measurements).compute_violation(trial.measurements)


def _get_curve(state: ExperimentState, trial: TrialRecord, schedule: RungSchedule) -> _Curve:
    """Return the trial's curve, which is empty if a cost is not finite."""
    curve = []
    for epoch in schedule.get_scaled_epochs(trial):
        if epoch <= len(trial.history):
            cost = get_epoch_cost(state, trial, epoch).cost
            if cost is None:
                return []
            curve.append((epoch, cost))
    if trial.state == TrialState.COMPLETED and trial.best:
        curve.append((schedule.get_epoch_count(trial), state.objective.to_cost(trial.best[state.objective.metric])))
    return curve


def _predict_final_costs(curves: dict[TrialRecord, _Curve], schedule: RungSchedule) -> dict[TrialRecord, float]:
    """Add to each trial's last cost the median change of the trials that continued from that rung, and so on.

    The trend over the epochs trained is removed at each rung, and that of the completed trials is added at the end. So
    only final scores tell whether longer trainings are better.
    """
    stages = range(len(schedule.epochs) + 1)
    slopes = [
        estimate_cost_slope([curve[stage] for curve in curves.values() if len(curve) > stage]) for stage in stages
    ]
    detrended = {
        trial: [cost - slope * math.log(epoch) for (epoch, cost), slope in zip(curve, slopes, strict=False)]
        for trial, curve in curves.items()
    }
    median_changes = [
        statistics.median(
            [costs[stage] - costs[stage - 1] for costs in detrended.values() if len(costs) > stage] or [0]
        )
        for stage in stages[1:]
    ]
    return {
        trial: costs[-1]
        + sum(median_changes[len(costs) - 1 :])
        + slopes[-1] * math.log(schedule.get_epoch_count(trial))
        for trial, costs in detrended.items()
    }
