"""The state of an experiment: the result of applying its journal's events in order."""

import copy
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from tune_harness.experiment import events
from tune_harness.experiment.checkpoints import Checkpoint
from tune_harness.experiment.events import Event, TrialPlaced, TrialState
from tune_harness.experiment.ranking import EpochMetrics, Objective
from tune_harness.space import Params

REPLICATED_TRIAL_COUNT = 3
"""The number of top trials that `search.confirm` trains again."""


@dataclass(eq=False)
class TrialRecord:
    """All that the journal says about one trial."""

    id: str
    params: Params
    rerun_of: str | None = None
    """For a replicate, the trial that it trains again on `seed`. A replicate does not count as a trial."""
    seed: int | None = None
    is_enqueued: bool = False
    state: TrialState = TrialState.PENDING
    history: list[EpochMetrics] = field(default_factory=list)
    best: EpochMetrics | None = None
    """The best row of `history`."""
    measurements: dict[str, float] = field(default_factory=dict)
    """The `parameter_count` and `latency_ms` of the built-in loop's model. Empty for other trials."""
    pruning_scores: dict[int, float] = field(default_factory=dict)
    """By epoch, the score that the pruner compares, if it is not the row's own."""
    seconds: list[float] = field(default_factory=list)
    """The training time of each epoch."""
    partial_epoch_seconds: float = 0.0
    """The training time of the current epoch, up to its latest checkpoint."""
    last_promoted_epoch: int = 0
    """The last epoch after which the pruner let the trial continue. A rollback does not reopen that decision."""
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    placement: TrialPlaced = field(default_factory=lambda: TrialPlaced(trial=""))
    worker_failure_count: int = 0
    """The workers that exited under the trial in this launch, since its last checkpoint."""
    error: str | None = None
    traceback: str | None = None

    @property
    def ended(self) -> bool:
        return self.state.is_final

    @property
    def is_paused(self) -> bool:
        """Whether the trial waits at a rung, without a worker, until it has enough peers to be compared with."""
        return self.state == TrialState.PENDING and bool(self.history)

    @property
    def ranked(self) -> bool:
        """Whether the trial has a score, and can be the best if it satisfies `search.constraints`."""
        return self.best is not None and self.state not in (TrialState.DIVERGED, TrialState.FAILED)

    @property
    def latest_checkpoint(self) -> Checkpoint | None:
        return max(self.checkpoints.values(), key=lambda saved: (saved.epoch, saved.step), default=None)

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        if self.best is None:
            return None
        return self.get_checkpoint(self.best["epoch"])

    def get_best_saved_epoch(self, objective: Objective) -> int | None:
        """Return the best of the epochs that have a checkpoint. A user's function need not save every epoch."""
        rows = [self.history[saved.epoch - 1] for saved in self.checkpoints.values() if not saved.step]
        row = objective.select_best(sorted(rows, key=lambda row: row["epoch"]), self.measurements)
        return row["epoch"] if row else None

    def get_checkpoint(self, epoch: int) -> Checkpoint | None:
        """Return the checkpoint of the end of `epoch`, if it is kept."""
        return next((saved for saved in self.checkpoints.values() if (saved.epoch, saved.step) == (epoch, 0)), None)

    def copy(self) -> TrialRecord:
        """Return a record that later events change independently. Rows are immutable by convention, and shared."""
        return replace(
            self,
            history=list(self.history),
            pruning_scores=dict(self.pruning_scores),
            seconds=list(self.seconds),
            checkpoints=dict(self.checkpoints),
        )


class ExperimentState:
    """The trials of an experiment, with indexes over them. Only `apply` changes it.

    Args:
        objective: What ranks the trials.
        replicate_count: The space's `search.confirm`.
        initial_events: The events to apply first.
    """

    def __init__(self, objective: Objective, replicate_count: int = 0, initial_events: Iterable[Event] = ()) -> None:
        self.objective = objective
        self.replicate_count = replicate_count
        self.launch = events.LaunchStarted()
        """The last launch."""
        self.launch_count = 0
        self.outcome: events.LaunchEnded | None = None
        """How the last launch ended; None while it runs, and after a kill."""
        self.test_metrics: dict[tuple[str, int], dict[str, float | None]] = {}
        """By trial id and epoch."""
        self.first_placement: TrialPlaced | None = None
        """Later launches keep its precision and thread count, so that the numbers stay the same."""
        self.file_digests: dict[str, str] = {}
        """Of the files that the user's code first used in a trial, as they were then."""
        self.elapsed = 0.0
        self._clear_trials()
        for event in initial_events:
            self.apply(event)

    def copy(self) -> ExperimentState:
        """Return a state that later events change independently."""
        duplicate = copy.copy(self)
        duplicate.test_metrics = dict(self.test_metrics)
        duplicate._clear_trials()
        for trial in self.all_trials.values():
            duplicate._add_trial(trial.copy())
        return duplicate

    def count_sampled_trials(self) -> int:
        """Count the trials that `search.trials` limits, which are all but the enqueued ones."""
        return sum(not trial.is_enqueued for trial in self.trials)

    def has_trials_left(self, requested_count: int) -> bool:
        """Return whether a trial is unfinished, or fewer than `requested_count` have been sampled."""
        return bool(self.unfinished) or self.count_sampled_trials() < requested_count

    def compute_violation(self, trial: TrialRecord) -> float:
        """Return the violation of `search.constraints` at the trial's best epoch; 0 if it is feasible."""
        return self.objective.compute_violation(trial.best or {}, trial.measurements)

    def rank_trials(self, among: Iterable[TrialRecord] | None = None) -> list[TrialRecord]:
        """Return the feasible trials that have a score, or such trials of `among`, best first by their best epoch."""
        return sorted(self._select_ranked(among), key=self._get_sort_key)

    def get_top_trials(self) -> list[TrialRecord]:
        """Return the trials that `search.confirm` trains again."""
        if not self.replicate_count:
            return []
        completed = (trial for trial in self.trials if trial.state == TrialState.COMPLETED)
        return self.rank_trials(completed)[:REPLICATED_TRIAL_COUNT]

    def get_replicate_statistics(self, trial: TrialRecord) -> dict[str, Any] | None:
        """Return the `mean`, `spread` and `scores` of a trial's replicates, or None until all have completed."""
        completed = [run for run in self.replicates.get(trial.id, []) if run.state == TrialState.COMPLETED]
        scores = [run.best[self.objective.metric] for run in completed if run.best]
        if not scores or len(scores) < self.replicate_count:
            return None
        spread = statistics.stdev(scores) if len(scores) > 1 else None
        return {"mean": statistics.fmean(scores), "spread": spread, "scores": scores}

    def get_best_trial(self) -> TrialRecord | None:
        """Return the top trial with the best mean once all replicates have ended, else the one with the best score."""
        top_trials = self.get_top_trials()
        ended_count = sum(run.ended for trial in top_trials for run in self.replicates.get(trial.id, []))
        means = {trial: found["mean"] for trial in top_trials if (found := self.get_replicate_statistics(trial))}
        if means and ended_count == len(top_trials) * self.replicate_count:
            return min(means, key=lambda trial: self.objective.to_cost(means[trial]))
        return min(self._select_ranked(None), key=self._get_sort_key, default=None)

    def apply(self, event: Event) -> None:
        """Update the state with the next event of the journal."""
        self.elapsed = max(self.elapsed, event.elapsed)
        match event:
            case events.TrialCreated():
                self._add_trial(TrialRecord(event.trial, event.params, event.rerun_of, event.seed, event.is_enqueued))
            case events.TrialEvent():
                trial = self.all_trials[event.trial]
                self._update_trial(trial, event)
                self._index_trial(trial)
            case events.LaunchStarted():
                self.launch = event
                self.launch_count += 1
                self.outcome = None
                self.mark_interrupted()
            case events.LaunchEnded():
                self.outcome = event
                self.mark_interrupted()

    def mark_interrupted(self) -> None:
        """Record that no driver runs the unfinished trials."""
        for trial in self.unfinished.values():
            trial.worker_failure_count = 0
            if trial.state == TrialState.RUNNING:
                trial.state = TrialState.INTERRUPTED

    def _select_ranked(self, among: Iterable[TrialRecord] | None) -> Iterable[TrialRecord]:
        trials = self.trials if among is None else among
        return (trial for trial in trials if trial.ranked and not self.compute_violation(trial))

    def _get_sort_key(self, trial: TrialRecord) -> tuple[Any, ...]:
        return self.objective.get_sort_key(trial.best or {}, trial.measurements), trial.id

    def _clear_trials(self) -> None:
        self.all_trials: dict[str, TrialRecord] = {}
        """Trials and replicates, by id."""
        self.trials: list[TrialRecord] = []
        """Without replicates, in the order of their creation."""
        self.replicates: dict[str, list[TrialRecord]] = {}
        """By the id of the trial that they train again."""
        self.unfinished: dict[str, TrialRecord] = {}
        self.trials_with_checkpoints: dict[str, TrialRecord] = {}

    def _add_trial(self, trial: TrialRecord) -> None:
        self.all_trials[trial.id] = trial
        if trial.rerun_of:
            self.replicates.setdefault(trial.rerun_of, []).append(trial)
        else:
            self.trials.append(trial)
        self._index_trial(trial)

    def _index_trial(self, trial: TrialRecord) -> None:
        for index, is_member in ((self.unfinished, not trial.ended), (self.trials_with_checkpoints, trial.checkpoints)):
            if is_member:
                index[trial.id] = trial
            else:
                index.pop(trial.id, None)

    def _update_trial(self, trial: TrialRecord, event: events.TrialEvent) -> None:
        if isinstance(event, events.StateChange):
            trial.state = event.state
        if isinstance(event, events.EpochEnded | events.PartialEpochSaved) and event.checkpoint:
            trial.checkpoints[event.checkpoint.name] = event.checkpoint
            trial.worker_failure_count = 0
        match event:
            case events.EpochEnded():
                self._add_epoch(trial, event)
            case events.CheckpointsDropped():
                for name in event.names:
                    del trial.checkpoints[name]
            case events.TrialPlaced():
                trial.placement = event
                if self.first_placement is None or self.first_placement.precision is None:
                    self.first_placement = event
            case events.TrialMeasured():
                trial.measurements = event.measurements
            case events.PartialEpochSaved():
                trial.partial_epoch_seconds = event.seconds
            case events.WorkerLost(counts_toward_retry_limit=True):
                trial.worker_failure_count += 1
            case events.TrialEnded():
                trial.error = event.error
                trial.traceback = event.traceback
            case events.TrialRolledBack():
                self._roll_back(trial, event)
            case events.FilesUsed():
                self.file_digests = event.digests | self.file_digests
            case events.TrialTested():
                self.test_metrics[trial.id, event.epoch] = event.metrics

    def _add_epoch(self, trial: TrialRecord, event: events.EpochEnded) -> None:
        epoch = event.row["epoch"]
        row = {"epoch": epoch, "elapsed": event.elapsed, **event.row}
        trial.history.append(row)
        trial.seconds.append(event.seconds)
        trial.partial_epoch_seconds = 0.0
        trial.best = self.objective.select_best([trial.best or {}, row], trial.measurements)
        if event.pruning_score is not None:
            trial.pruning_scores[epoch] = event.pruning_score
        if trial.state not in (TrialState.PRUNED, TrialState.PENDING):
            trial.last_promoted_epoch = max(trial.last_promoted_epoch, epoch)

    def _roll_back(self, trial: TrialRecord, event: events.TrialRolledBack) -> None:
        del trial.history[event.epoch :]
        del trial.seconds[event.epoch :]
        trial.partial_epoch_seconds = 0.0
        trial.pruning_scores = {epoch: score for epoch, score in trial.pruning_scores.items() if epoch <= event.epoch}
        trial.best = self.objective.select_best(trial.history, trial.measurements)
        trial.error = None
        trial.traceback = None
        # Part of this event, so that a partial record cannot leave a checkpoint ahead of the history.
        trial.checkpoints = {name: trial.checkpoints[name] for name in event.keep}
        self.test_metrics = {key: metrics for key, metrics in self.test_metrics.items() if key[0] != trial.id}
