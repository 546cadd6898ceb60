"""Comparing trials at a rung, also when their epoch counts differ or they violate `search.constraints`."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tune_harness.experiment.state import ExperimentState, TrialRecord
from tune_harness.space import Space

_MIN_TREND_POINTS = 4
_MAX_TREND_POINTS = 40


@dataclass(frozen=True, slots=True)
class EpochCost:
    """What the pruner knows of a trial after one epoch."""

    epoch: int
    cost: float | None
    """From the averaged weights if they were scored. Lower is better, and None is not finite."""
    violation: float = 0.0
    """Of `search.constraints`; 0 if the epoch satisfies them."""


def get_epoch_cost(state: ExperimentState, trial: TrialRecord, epoch: int) -> EpochCost:
    """Return the cost of an epoch of the trial's history."""
    row = trial.history[epoch - 1]
    score = trial.pruning_scores.get(epoch, row.get(state.objective.metric))
    cost = None if score is None else state.objective.to_cost(score)
    return EpochCost(epoch, cost, state.objective.compute_violation(row, trial.measurements))


def estimate_cost_slope(points: Sequence[tuple[int, float]]) -> float:
    """Return the Theil-Sen slope of the cost over log(epoch), from the last `points` of (epoch, cost).

    It is 0 if the points are too few, or all at one epoch.
    """
    recent = points[-_MAX_TREND_POINTS:]
    if len(recent) < _MIN_TREND_POINTS or len({epoch for epoch, _ in recent}) == 1:
        return 0.0
    return statistics.median(
        (cost - other_cost) / math.log(epoch / other_epoch)
        for (epoch, cost), (other_epoch, other_cost) in itertools.combinations(recent, 2)
        if epoch != other_epoch
    )


class RungSchedule:
    """The rungs of a search. Each lies at the same fraction of every trial's own epoch count.

    Args:
        space: The space that gives each trial's epoch count.
        epochs: The rungs of a trial with the space's largest epoch count.
    """

    def __init__(self, space: Space, epochs: list[int]) -> None:
        self.epochs = epochs
        self._space = space
        self._scaled_epochs: dict[TrialRecord, tuple[int, ...]] = {}

    def get_epoch_count(self, trial: TrialRecord) -> int:
        return self._space.get_epoch_count(trial.params)

    def get_scaled_epochs(self, trial: TrialRecord) -> tuple[int, ...]:
        """Return the trial's epoch for each rung. In a short trial, several rungs may fall on one epoch."""
        if trial not in self._scaled_epochs:
            factor = self.get_epoch_count(trial) / self._space.max_epoch_count
            self._scaled_epochs[trial] = tuple(max(1, round(epoch * factor)) for epoch in self.epochs)
        return self._scaled_epochs[trial]

    def get_rungs(self, trial: TrialRecord) -> tuple[int, ...]:
        """Return the distinct epochs, before its last, after which the trial is compared."""
        epoch_count = self.get_epoch_count(trial)
        return tuple(epoch for epoch in dict.fromkeys(self.get_scaled_epochs(trial)) if epoch < epoch_count)

    def find_rung_index(self, trial: TrialRecord, epoch: int) -> int | None:
        """Return the index of the first rung that falls on `epoch` of the trial, or None."""
        scaled_epochs = self.get_scaled_epochs(trial)
        return scaled_epochs.index(epoch) if epoch in scaled_epochs else None

    def rank_among_peers(
        self,
        state: ExperimentState,
        trial: TrialRecord,
        own: EpochCost,
        is_comparable: Callable[[TrialRecord, int], bool] = lambda peer, epoch: True,
    ) -> tuple[int, int]:
        """Return how many of a trial's peers at a rung are better than it, and how many peers it has.

        A feasible trial has only feasible peers. An infeasible one is ranked by its violation first. The trend of the
        cost over the epochs trained is subtracted, so that a trial's length neither helps nor harms it.

        Args:
            state: The experiment.
            trial: The trial to rank.
            own: Its cost at one of its rungs.
            is_comparable: Whether a trial counts as a peer after the given epoch of its own.
        """
        index = self.get_scaled_epochs(trial).index(own.epoch)
        peers = []
        for peer in state.trials:
            scaled_epochs = self.get_scaled_epochs(peer)
            epoch = scaled_epochs[index]
            has_reached_rung = len(peer.history) >= epoch and scaled_epochs.index(epoch) == index
            if peer is not trial and has_reached_rung and is_comparable(peer, epoch):
                result = get_epoch_cost(state, peer, epoch)
                if result.cost is not None and (own.violation or not result.violation):
                    peers.append((result.epoch, result.cost, result.violation))
        if own.cost is None:
            return len(peers), len(peers)
        slope = estimate_cost_slope([*((epoch, cost) for epoch, cost, _ in peers), (own.epoch, own.cost)])
        better_count = sum(
            (violation, cost - slope * math.log(epoch / own.epoch)) < (own.violation, own.cost)
            for epoch, cost, violation in peers
        )
        return better_count, len(peers)
