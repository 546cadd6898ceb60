"""The `Pruner` protocol, and one implementation for each value of `search.stop`."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Protocol

from tune_harness.experiment.events import TrialState
from tune_harness.experiment.state import ExperimentState, TrialRecord
from tune_harness.search.rungs import EpochCost, RungSchedule
from tune_harness.space import Params, Space

_ASHA_REDUCTION_FACTOR = 3
_FIRST_REDUCTION_FACTOR = 6
"""A first rung only separates bad configs from good ones, which is easy."""
_LATER_REDUCTION_FACTOR = 2
_FIRST_RUNG_DIVISOR = 15
"""Before this fraction of a training, the configs that end best are too often behind."""
_MIN_PEER_COUNT = 3
_MIN_TRIALS_PER_RUNG = 12
"""The sampler's later configs are better than its first, so it is wasteful to promote the best of only a few."""
_MIN_TRIALS_AT_LAST_RUNG = _MIN_PEER_COUNT + 1
"""For the last of three or more rungs, which few trials reach."""


class Pruner(Protocol):
    """Decides at each rung whether a trial continues. It only reads the state, so a resume repeats its decisions."""

    schedule: RungSchedule
    uses_averaged_weights: bool
    """Whether a trial also scores its averaged weights at its rungs."""

    def get_rungs(self, trial: TrialRecord) -> tuple[int, ...]:
        """Return the epochs after which `trial` can be pruned or paused."""
        return self.schedule.get_rungs(trial)

    def get_averaged_epochs(self, trial: TrialRecord) -> tuple[int, ...]:
        """Return the epochs in which `trial` also scores its averaged weights."""
        return self.get_rungs(trial) if self.uses_averaged_weights else ()

    def decide_state(self, trial: TrialRecord, result: EpochCost, can_wait: bool) -> TrialState:
        """Compare a trial with its peers, the other trials that have reached the same rung.

        Args:
            trial: A trial that is no replicate, has epochs left, and was not promoted from this epoch before.
            result: The epoch that it has finished.
            can_wait: Whether it can be paused until more trials have reached its rung.

        Returns:
            RUNNING, PRUNED, or, only if `can_wait`, PENDING.
        """


class NoPruner(Pruner):
    """Trains every trial to its end."""

    def __init__(self, space: Space, state: ExperimentState) -> None:
        self.schedule = RungSchedule(space, [])
        self.uses_averaged_weights = False

    def decide_state(self, trial: TrialRecord, result: EpochCost, can_wait: bool) -> TrialState:
        return TrialState.RUNNING


class AshaPruner(Pruner):
    """Asynchronous successive halving (Li et al., 2020): the best third continues at epochs 1, 3, 9 and so on."""

    def __init__(self, space: Space, state: ExperimentState) -> None:
        self._state = state
        self.schedule = RungSchedule(space, _list_geometric_rungs(1, _ASHA_REDUCTION_FACTOR, space.max_epoch_count - 1))
        self.uses_averaged_weights = False

    def decide_state(self, trial: TrialRecord, result: EpochCost, can_wait: bool) -> TrialState:
        if self.schedule.find_rung_index(trial, result.epoch) is None:
            return TrialState.RUNNING
        better_count, peer_count = self.schedule.rank_among_peers(self._state, trial, result)
        if better_count >= math.ceil((peer_count + 1) / _ASHA_REDUCTION_FACTOR):
            return TrialState.PRUNED
        return TrialState.RUNNING


class AutoPruner(Pruner):
    """Successive halving on averaged weights. It ignores the warm-up, and pauses a trial that has too few peers."""

    def __init__(self, space: Space, state: ExperimentState) -> None:
        self._space = space
        self._state = state
        self._warmup_ends: dict[TrialRecord, int] = {}
        epoch_count = space.max_epoch_count
        min_warmup_fraction = min(map(self._get_warmup_fraction, space.iter_boundary_params()))
        first_rung = max(1, epoch_count // _FIRST_RUNG_DIVISOR, math.ceil(min_warmup_fraction * epoch_count))
        self.schedule = RungSchedule(space, _list_geometric_rungs(first_rung, 2, epoch_count // 2))
        self.uses_averaged_weights = space.trials > _MIN_PEER_COUNT

    def decide_state(self, trial: TrialRecord, result: EpochCost, can_wait: bool) -> TrialState:
        index = self.schedule.find_rung_index(trial, result.epoch)
        if index is None or not self._is_past_warmup(trial, result.epoch):
            return TrialState.RUNNING
        better_count, peer_count = self.schedule.rank_among_peers(self._state, trial, result, self._is_past_warmup)
        missing_count = max(0, self._get_min_trial_count(index) - peer_count - 1) if can_wait else 0
        was_compared = any(self._is_past_warmup(trial, rung) for rung in self.schedule.get_scaled_epochs(trial)[:index])
        factor = _LATER_REDUCTION_FACTOR if was_compared else _FIRST_REDUCTION_FACTOR
        promotion_count = 1 + (peer_count + missing_count + 1 + factor // 2) // factor
        if better_count >= promotion_count and peer_count >= _MIN_PEER_COUNT:
            return TrialState.PRUNED
        if missing_count and better_count + missing_count >= promotion_count:
            return TrialState.PENDING
        return TrialState.RUNNING

    def _get_min_trial_count(self, rung_index: int) -> int:
        if rung_index >= 2 and rung_index == len(self.schedule.epochs) - 1:
            return _MIN_TRIALS_AT_LAST_RUNG
        return _MIN_TRIALS_PER_RUNG

    def _is_past_warmup(self, trial: TrialRecord, epoch: int) -> bool:
        if trial not in self._warmup_ends:
            warmup_epochs = self._get_warmup_fraction(trial.params) * self.schedule.get_epoch_count(trial)
            self._warmup_ends[trial] = math.ceil(warmup_epochs)
        return self._warmup_ends[trial] <= epoch

    def _get_warmup_fraction(self, params: Params) -> Fraction:
        config = self._space.get_config(params)
        return config.warmup_epochs / config.epochs


PRUNERS: Mapping[str, Callable[[Space, ExperimentState], Pruner]] = {
    "auto": AutoPruner,
    "asha": AshaPruner,
    "none": NoPruner,
}
"""By the value of `search.stop`."""


def create_pruner(space: Space, state: ExperimentState) -> Pruner:
    """Return the pruner that the space's `search.stop` names."""
    return PRUNERS[space.base.search.stop](space, state)


def _list_geometric_rungs(first: int, factor: int, last: int) -> list[int]:
    rungs = []
    rung = first
    while rung <= last:
        rungs.append(rung)
        rung *= factor
    return rungs
