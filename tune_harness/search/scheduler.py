"""Which trial a free worker gets: a paused or interrupted one, a new one, or a replicate."""

import math
import random
import statistics
from collections.abc import Collection

from tune_harness.experiment.events import TrialCreated, TrialState
from tune_harness.experiment.metrics import MEASUREMENT_NAMES
from tune_harness.experiment.ranking import EpochMetrics
from tune_harness.experiment.state import ExperimentState, TrialRecord
from tune_harness.search.pruners import create_pruner
from tune_harness.search.rungs import EpochCost, get_epoch_cost
from tune_harness.search.suggestion import ParamsSuggester
from tune_harness.space import Space

_TIMED_TRIAL_COUNT = 20


class TrialScheduler:
    """Combines the sampler, the pruner and the time budget. It only reads `state`.

    In its methods, `seconds_left` is the rest of the time budget or None, and `slot_count` is the number of trials
    that can run at once.
    """

    def __init__(self, space: Space, state: ExperimentState) -> None:
        self._space = space
        self._state = state
        self.pruner = create_pruner(space, state)
        self._suggester = ParamsSuggester(space, state, self.pruner.schedule)

    def decide_state(
        self,
        trial: TrialRecord,
        row: EpochMetrics,
        pruning_score: float | None,
        seconds_left: float | None = None,
        slot_count: int = 1,
        *,
        can_pause: bool = True,
    ) -> TrialState:
        """Return the trial's state after the epoch in `row`, which its history does not have yet.

        It is never PENDING if `can_pause` is false, as for a trial without a checkpoint.
        """
        if row["epoch"] == self._get_epoch_count(trial):
            return TrialState.COMPLETED
        # The user's own code may report these. Training does not change them, so a violation is permanent.
        constant_values = {name: row[name] for name in MEASUREMENT_NAMES if name in row}
        if not trial.rerun_of and self._space.base.search.find_violated_constraints(constant_values):
            return TrialState.PRUNED
        objective = self._state.objective
        score = row.get(objective.metric) if pruning_score is None else pruning_score
        cost = None if score is None else objective.to_cost(score)
        result = EpochCost(row["epoch"], cost, objective.compute_violation(row, trial.measurements))
        return self._apply_pruner(trial, result, can_pause and self._can_start_trial(seconds_left, slot_count))

    def select_trial_to_resume(
        self, active_ids: Collection[str], seconds_left: float | None = None, slot_count: int = 1
    ) -> tuple[TrialRecord | None, list[TrialRecord]]:
        """Evaluate the unfinished trials that are not in `active_ids`.

        Returns:
            The trial to resume or None, and the trials to prune. Trials that can complete within the time budget come
            first, then the furthest through their epochs, then those with the lowest violation and cost.
        """
        has_unstarted_trials = self._can_start_trial(seconds_left, slot_count)
        priorities = {}
        trials_to_prune = []
        for trial in self._state.unfinished.values():
            if trial.id in active_ids:
                continue
            result = EpochCost(0, None)
            if trial.history:
                result = get_epoch_cost(self._state, trial, len(trial.history))
            decision = TrialState.RUNNING
            if trial.is_paused:
                decision = self._apply_pruner(trial, result, has_unstarted_trials)
            if decision == TrialState.RUNNING:
                epoch_count = self._get_epoch_count(trial)
                exceeds_budget = not self._has_time_for(epoch_count - result.epoch, seconds_left)
                cost = math.inf if result.cost is None else result.cost
                priorities[trial] = exceeds_budget, -result.epoch / epoch_count, result.violation, cost
            elif decision == TrialState.PRUNED:
                trials_to_prune.append(trial)
        return min(priorities, key=priorities.__getitem__, default=None), trials_to_prune

    def create_trial(self, seconds_left: float | None = None, slot_count: int = 1) -> TrialCreated | None:
        """Return the event that creates the next trial or replicate, or None if none can start now."""
        if self._can_start_trial(seconds_left, slot_count):
            return TrialCreated(trial=f"{len(self._state.trials):04d}", params=self._suggester.suggest_params())
        return next(iter(self._list_missing_replicates(seconds_left)), None)

    def count_new_trials(self, seconds_left: float | None = None, slot_count: int = 1) -> int:
        """Return how many times in a row `create_trial` would return an event now."""
        if self._can_start_trial(seconds_left, slot_count):
            return self._suggester.count_remaining()
        return len(self._list_missing_replicates(seconds_left))

    def estimate_remaining_work(self) -> tuple[int, float]:
        """Return the number of trials that have not ended, and the seconds that they would take on one worker."""
        state = self._state
        lengths = [len(trial.history) for trial in state.trials[-_TIMED_TRIAL_COUNT:] if trial.ended]
        unstarted_count = self._suggester.count_remaining()
        remaining_epochs = unstarted_count * statistics.fmean(lengths or [self._space.max_epoch_count])
        remaining_epochs += sum(
            self._get_epoch_count(trial) - len(trial.history) for trial in state.unfinished.values()
        )
        return unstarted_count + len(state.unfinished), remaining_epochs * self._estimate_epoch_seconds()

    def _apply_pruner(self, trial: TrialRecord, result: EpochCost, can_wait: bool) -> TrialState:
        if trial.rerun_of or result.epoch <= trial.last_promoted_epoch:
            return TrialState.RUNNING
        return self.pruner.decide_state(trial, result, can_wait)

    def _can_start_trial(self, seconds_left: float | None, slot_count: int) -> bool:
        """A trial starts only if there is time to train it to the end, and to run the replicates after it."""
        if not self._suggester.count_remaining():
            return False
        if seconds_left is None:
            return True
        epoch_count = self._count_reserved_epochs()
        top_trials = self._state.get_top_trials()
        replicate_round_count = math.ceil(len(top_trials) * self._state.replicate_count / slot_count)
        epoch_count += replicate_round_count * max(map(self._get_epoch_count, top_trials), default=0)
        return self._has_time_for(epoch_count, seconds_left)

    def _list_missing_replicates(self, seconds_left: float | None) -> list[TrialCreated]:
        state = self._state
        if any(not trial.rerun_of for trial in state.unfinished.values()):
            return []
        missing = []
        for trial in state.get_top_trials():
            if not self._has_time_for(self._get_epoch_count(trial), seconds_left):
                continue
            for index in range(len(state.replicates.get(trial.id, [])), state.replicate_count):
                seed = random.Random(f"confirm {self._space.base.seed} {index}").getrandbits(32)
                missing.append(
                    TrialCreated(trial=f"{trial.id}-{index + 1}", params=trial.params, rerun_of=trial.id, seed=seed)
                )
        return missing

    def _get_epoch_count(self, trial: TrialRecord) -> int:
        return self._space.get_epoch_count(trial.params)

    def _count_reserved_epochs(self) -> int:
        """Return the epochs that the time budget must still allow for a new trial to start.

        They are those of the longest recent trial, plus those of a typical shorter one, which may complete before it.
        """
        counts = [self._get_epoch_count(trial) for trial in self._state.trials[-_TIMED_TRIAL_COUNT:]]
        longest = max(counts, default=0)
        return longest + statistics.median_low([count for count in counts if count < longest] or [0])

    def _estimate_epoch_seconds(self) -> float:
        recent = self._state.trials[-_TIMED_TRIAL_COUNT:]
        return statistics.median([statistics.median(trial.seconds) for trial in recent if trial.seconds] or [0])

    def _has_time_for(self, epoch_count: int, seconds_left: float | None) -> bool:
        if seconds_left is None:
            return True
        return seconds_left > epoch_count * self._estimate_epoch_seconds()
