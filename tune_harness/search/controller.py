"""The driver's side of a search: it hands out jobs, and turns their results into journal events. It needs no Ray."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tune_harness.experiment import events, recovery
from tune_harness.experiment.checkpoints import Checkpoint, CorruptCheckpointError, get_output_log_path
from tune_harness.experiment.events import TrialPlaced, TrialState
from tune_harness.experiment.metrics import MEASUREMENT_NAMES
from tune_harness.experiment.reader import get_trial_config
from tune_harness.experiment.state import TrialRecord
from tune_harness.experiment.writer import Journal
from tune_harness.messages import get_logger
from tune_harness.search.failures import is_systematic_failure
from tune_harness.search.jobs import (
    CheckpointData,
    EndResult,
    EpochResult,
    FilesResult,
    Job,
    MeasurementResult,
    OutputResult,
    ProgressResult,
    SettingsResult,
    StepResult,
    TestResult,
    WorkerInfo,
)
from tune_harness.search.plan import LaunchPlan
from tune_harness.search.scheduler import TrialScheduler
from tune_harness.search.watchdog import Watchdog
from tune_harness.space import Params
from tune_harness.space.durations import format_duration, parse_duration

logger = get_logger(__name__)

MAX_WORKER_FAILURES = 3
GRACE_SECONDS = 4.0
"""After `halt`, the time that running trials get to return a checkpoint."""


@dataclass
class _ActiveJob:
    trial: TrialRecord
    worker: WorkerInfo
    is_test: bool
    epoch_start_time: float
    """The `Journal.elapsed` at which this job began to work on the current epoch."""
    restored_seconds: float
    """The time that earlier jobs spent on the current epoch."""
    fraction: float = 0.0


class SearchController:
    """Decides what each free worker does, and records what comes back.

    An executor calls `start_job` for a free worker, `record_result` for each of that job's results, and `finish_job`
    once `is_job_over` is true. It continues until `is_finished` is true.

    Args:
        plan: The settings of this launch.
        journal: The experiment. The controller reads its state, and changes it only by appending events.
    """

    def __init__(self, plan: LaunchPlan, journal: Journal) -> None:
        self.plan = plan
        self.scheduler = TrialScheduler(plan.space, journal.state)
        self.slot_count = 1
        """The number of trials that can run at once. The executor keeps it current."""
        self.fatal_error: str | None = None
        """The error with which all trials fail."""
        self.abort_error: str | None = None
        """Why the search cannot continue, through no fault of a trial."""
        self.is_stop_requested = False
        self.reserved_ids: set[str] = set()
        """The trials that are due, but that the last free worker could not run. They go before all others."""
        self._journal = journal
        self._state = journal.state
        self._jobs: dict[str, _ActiveJob] = {}
        self._watchdog = Watchdog()
        self._remaining_test_attempts = MAX_WORKER_FAILURES if plan.has_test_split else 0
        self._failed_trials: list[TrialRecord] = []
        self._changed_settings: set[str] = set()
        self._logged_notices: set[str] = set()
        self._halt_time: float | None = None
        self._measured_objective = journal.state.objective.select_constraints(MEASUREMENT_NAMES)
        timeout = plan.space.base.search.trial_timeout
        self._trial_timeout = None if timeout is None else parse_duration(timeout)

    @property
    def seconds_left(self) -> float | None:
        if self.plan.time_budget is None:
            return None
        return self.plan.time_budget - self._journal.elapsed

    @property
    def is_halted(self) -> bool:
        return self._halt_time is not None

    @property
    def is_stopping(self) -> bool:
        """Whether training must end, because of `halt`, `stop_search` or the time budget."""
        seconds_left = self.seconds_left
        return self.is_halted or self.is_stop_requested or (seconds_left is not None and seconds_left <= 0)

    @property
    def is_grace_period_expired(self) -> bool:
        return self._halt_time is not None and self._journal.elapsed > self._halt_time + GRACE_SECONDS

    @property
    def epoch_fractions(self) -> dict[str, float]:
        """For each active trial, the fraction of its current epoch that is done."""
        return {trial_id: job.fraction for trial_id, job in self._jobs.items()}

    def halt(self) -> None:
        """Start no further job, and begin the grace period of the active ones."""
        if self._halt_time is None:
            self._halt_time = self._journal.elapsed

    def stop_search(self) -> None:
        """End the training as the time budget does: active trials return a checkpoint, and the best is tested."""
        self.is_stop_requested = True

    def stop_trial(self, trial_id: str) -> None:
        """End a trial for good, unless it has ended. Its job, if any, is over at its next result."""
        if trial := self._state.unfinished.get(trial_id):
            self._end_trial(trial, TrialState.STOPPED)

    def enqueue_trial(self, params: Params) -> None:
        """Add a trial, which starts before any sampled one. Nothing happens if a trial has `params` already.

        Raises:
            InputError: `params` do not give a valid config.
        """
        self.plan.space.get_config(params)
        if all(trial.params != params for trial in self._state.trials):
            trial_id = f"{len(self._state.trials):04d}"
            self._journal.append(events.TrialCreated(trial=trial_id, params=params, is_enqueued=True))

    def is_finished(self) -> bool:
        """Return whether no job is active and none can start."""
        return not self._jobs and not self.count_waiting_jobs()

    def count_waiting_jobs(self) -> int:
        """Estimate how many jobs could start if workers were free. With no active job, 0 means that none ever will."""
        if self.is_halted:
            return 0
        count = 0
        if not self.is_stopping:
            count += sum(trial_id not in self._jobs for trial_id in self._state.unfinished)
            count += self.scheduler.count_new_trials(self.seconds_left, self.slot_count)
        if not count and not self._jobs:
            return int(bool(self._find_untested_best() or self._find_best_without_checkpoint()))
        return count

    def start_job(self, worker: WorkerInfo, can_run: Callable[[str], bool] = lambda trial_id: True) -> Job | None:
        """Return the next job for a free worker, or None if there is none for it at the moment.

        Args:
            worker: Where the job would run.
            can_run: Whether the worker has the resources for a trial. If not, the trial is added to `reserved_ids`.
        """
        if self.is_stopping:
            self.reserved_ids.clear()
        while not self.is_halted:
            trial = None if self.is_stopping else self._select_trial(can_run)
            is_test = trial is None
            if is_test and not self._jobs:
                trial = self._find_untested_best()
            if trial is None:
                return None
            if not can_run(trial.id):
                self.reserved_ids.add(trial.id)
                return None
            self.reserved_ids.discard(trial.id)
            checkpoint = trial.best_checkpoint if is_test else self._select_resume_point(trial)
            try:
                files = self._journal.read_checkpoint(checkpoint) if checkpoint else None
            except CorruptCheckpointError:
                recovery.verify_trial(self._journal, trial)
                continue
            return replace(self._activate_job(trial, worker, is_test), files=files, start_epoch=len(trial.history))
        return None

    def record_result(self, trial_id: str, result: StepResult) -> None:
        """Append the events for one result of the trial's active job. One that arrives after its end is ignored."""
        if self.is_job_over(trial_id):
            return
        job = self._jobs[trial_id]
        self._watchdog.record_activity(trial_id, self._journal.elapsed)
        match result:
            case SettingsResult():
                self._record_settings(job, result)
            case MeasurementResult():
                self._record_measurements(job.trial, result.measurements)
            case FilesResult():
                if result.digests.keys() - self._state.file_digests.keys():
                    self._journal.append(events.FilesUsed(trial=trial_id, digests=result.digests))
            case OutputResult():
                self._journal.write_log(get_output_log_path(trial_id), result.text.encode())
            case ProgressResult():
                self._record_progress(job, result)
            case EpochResult():
                self._record_epoch(job, result)
            case TestResult() | EndResult() if job.is_test:
                self._record_test(job.trial, result)
            case EndResult(state=TrialState.INTERRUPTED):
                self._journal.append(
                    events.WorkerLost(trial=trial_id, error=result.error or "", counts_toward_retry_limit=False)
                )
                self.abort_error = result.error
                self.halt()
            case EndResult():
                self._end_trial(job.trial, result.state, result.error, result.traceback)
                if result.is_fatal and not any(trial.ranked for trial in self._state.trials if trial.ended):
                    self.fatal_error = result.error
                    self.halt()

    def is_job_over(self, trial_id: str) -> bool:
        """Return whether the trial's active job has nothing more to do, apart from `is_stopping`."""
        job = self._jobs[trial_id]
        if job.is_test:
            return not self._remaining_test_attempts
        return job.trial.state != TrialState.RUNNING

    def finish_job(self, trial_id: str) -> None:
        """Forget the trial's active job. A trial that has not ended can get another."""
        del self._jobs[trial_id]
        self._watchdog.remove_job(trial_id)

    def record_worker_loss(self, trial_id: str, cause: str, *, counts_toward_retry_limit: bool = True) -> None:
        """Finish a job whose worker is gone. The trial continues on another, up to `MAX_WORKER_FAILURES` times."""
        job = self._jobs[trial_id]
        trial = job.trial
        self.finish_job(trial_id)
        if job.is_test:
            self._remaining_test_attempts = max(0, self._remaining_test_attempts - 1)
        elif self.is_halted or trial.ended:
            return
        elif counts_toward_retry_limit and trial.worker_failure_count + 1 >= MAX_WORKER_FAILURES:
            error = f"Its worker exited {MAX_WORKER_FAILURES} times with no new checkpoint. Last cause: {cause}"
            self._end_trial(trial, TrialState.FAILED, error)
        else:
            logger.warning(f"Trial {trial_id} continues from its last checkpoint, after: {cause}")
            self._journal.append(
                events.WorkerLost(trial=trial_id, error=cause, counts_toward_retry_limit=counts_toward_retry_limit)
            )

    def enforce_deadlines(self) -> list[str]:
        """Apply `search.trial_timeout` and the time budget to the active jobs, and log those that have stalled.

        Returns:
            The trials whose jobs were finished without their cooperation. The executor must kill their workers.
        """
        now = self._journal.elapsed
        hung_ids = []
        for trial_id, job in self._jobs.items():
            if self._has_timed_out(job):
                error = f"It trained for longer than search.trial_timeout={format_duration(self._trial_timeout or 0)}."
                self._end_trial(job.trial, TrialState.FAILED, error)
            if job.is_test:
                is_hung = self.is_stopping and self._watchdog.is_stalled(trial_id, now)
                if is_hung:
                    self._record_test(
                        job.trial, EndResult(TrialState.FAILED, "it stalled after the end of the search.")
                    )
            else:
                must_end = job.trial.ended or self.is_stopping
                is_hung = must_end and self._watchdog.is_unresponsive(trial_id, now)
                if is_hung:
                    logger.warning(f"Trial {trial_id} must end but does not respond, so its worker is killed.")
            if is_hung:
                hung_ids.append(trial_id)
        for trial_id in hung_ids:
            self.finish_job(trial_id)
        self._watchdog.log_stalled_jobs(now)
        return hung_ids

    def _select_trial(self, can_run: Callable[[str], bool]) -> TrialRecord | None:
        self.reserved_ids &= self._state.unfinished.keys()
        if self.reserved_ids:
            return self._state.all_trials[max(sorted(self.reserved_ids), key=can_run)]
        trial, trials_to_prune = self.scheduler.select_trial_to_resume(self._jobs, self.seconds_left, self.slot_count)
        for pruned in trials_to_prune:
            self._end_trial(pruned, TrialState.PRUNED)
        if trial:
            return trial
        if event := self.scheduler.create_trial(self.seconds_left, self.slot_count):
            self._journal.append(event)
            return self._state.all_trials[event.trial]
        if not self._jobs and (trial := self._find_best_without_checkpoint()):
            recovery.roll_back_trial(self._journal, trial, 0, "The best trial's checkpoint no longer exists")
        return trial

    def _select_resume_point(self, trial: TrialRecord) -> Checkpoint | None:
        """Return the checkpoint to continue from, after removing the rows that the trial will report again."""
        checkpoint = trial.latest_checkpoint
        if checkpoint and not checkpoint.is_resumable:
            checkpoint = None
        epoch = checkpoint.epoch if checkpoint else 0
        if epoch < len(trial.history):
            reason = f"Epoch {len(trial.history)} has no checkpoint to continue from"
            recovery.roll_back_trial(self._journal, trial, epoch, reason, trial.checkpoints if checkpoint else ())
        return checkpoint

    def _find_best_without_checkpoint(self) -> TrialRecord | None:
        trial = self._state.get_best_trial()
        if trial and trial.best_checkpoint is None and self.plan.saves_every_epoch and not self.is_stopping:
            return trial
        return None

    def _find_untested_best(self) -> TrialRecord | None:
        trial = self._state.get_best_trial() if self._remaining_test_attempts else None
        if trial is None or (checkpoint := trial.best_checkpoint) is None:
            return None
        return None if (trial.id, checkpoint.epoch) in self._state.test_metrics else trial

    def _activate_job(self, trial: TrialRecord, worker: WorkerInfo, is_test: bool) -> Job:
        now = self._journal.elapsed
        self._jobs[trial.id] = _ActiveJob(trial, worker, is_test, now, trial.partial_epoch_seconds)
        self._watchdog.add_job(trial.id, now)
        if not is_test:
            self._journal.append(events.TrialStarted(trial=trial.id))
        first_placement = self._state.first_placement
        job = Job(
            trial.id, get_trial_config(self.plan.space, trial), None, self._state.objective.metric, is_test=is_test
        )
        if first_placement:
            job = replace(job, recorded_precision=first_placement.precision)
        if trial.rerun_of:
            return job
        job = replace(job, must_measure_first=bool(self._measured_objective.constraints))
        pruner = self.scheduler.pruner
        return replace(job, averaged_epochs=pruner.get_averaged_epochs(trial), rungs=pruner.get_rungs(trial))

    def _record_settings(self, job: _ActiveJob, result: SettingsResult) -> None:
        placement = TrialPlaced(
            trial=job.trial.id,
            node=job.worker.node,
            gpus=list(job.worker.gpus),
            threads=job.worker.threads,
            precision=result.precision,
            optimizations=list(result.optimizations),
        )
        for name in ("precision", "threads"):
            recorded = getattr(self._state.first_placement or placement, name)
            actual = getattr(placement, name)
            if recorded and actual and actual != recorded and name not in self._changed_settings:
                self._changed_settings.add(name)
                logger.warning(
                    f"The first trial ran with {name}={recorded}, but trial {job.trial.id} runs with {name}={actual}. "
                    "Their numbers may differ by rounding."
                )
        for notice in set(result.notices) - self._logged_notices:
            self._logged_notices.add(notice)
            logger.warning(f"Trial {job.trial.id}: {notice}")
        self._journal.append(placement)

    def _record_measurements(self, trial: TrialRecord, measurements: dict[str, float]) -> None:
        """Store a trial's first measurements, and prune it if they violate `search.constraints`.

        A resumed trial keeps them and a replicate takes its trial's, so that timing noise reverses no decision.
        """
        if not trial.measurements:
            original = self._state.all_trials[trial.rerun_of or trial.id]
            self._journal.append(
                events.TrialMeasured(trial=trial.id, measurements=original.measurements or measurements)
            )
        if reason := self._measured_objective.describe_violations(trial.measurements):
            self._end_trial(trial, TrialState.PRUNED, reason)

    def _record_progress(self, job: _ActiveJob, result: ProgressResult) -> None:
        job.fraction = result.fraction or job.fraction
        if data := result.checkpoint:
            checkpoint = _create_checkpoint(job.trial, data)
            seconds = round(self._get_epoch_seconds(job), 4)
            event = events.PartialEpochSaved(trial=job.trial.id, checkpoint=checkpoint, seconds=seconds)
            self._journal.append(event, data.files)

    def _record_epoch(self, job: _ActiveJob, result: EpochResult) -> None:
        trial = job.trial
        pruning_score = (result.averaged_row or {}).get(self._state.objective.metric)
        state = self.scheduler.decide_state(
            trial, result.row, pruning_score, self.seconds_left, self.slot_count, can_pause=result.can_pause
        )
        if state == TrialState.COMPLETED and not result.can_complete:
            state = TrialState.RUNNING
        seconds = round(job.restored_seconds + result.seconds, 4)
        event = events.EpochEnded(
            trial=trial.id, state=state, row=result.row, pruning_score=pruning_score, seconds=seconds
        )
        if data := result.checkpoint:
            event.checkpoint = _create_checkpoint(trial, data)
        self._journal.append(event, data.files if data else None)
        job.epoch_start_time = self._journal.elapsed
        job.restored_seconds = 0.0
        job.fraction = 0.0

    def _record_test(self, trial: TrialRecord, result: TestResult | EndResult) -> None:
        self._remaining_test_attempts = 0
        if isinstance(result, EndResult):
            logger.warning(f"The test split could not be scored: {result.error}")
        elif trial.best:
            self._journal.append(events.TrialTested(trial=trial.id, epoch=trial.best["epoch"], metrics=result.metrics))

    def _get_epoch_seconds(self, job: _ActiveJob) -> float:
        return job.restored_seconds + self._journal.elapsed - job.epoch_start_time

    def _has_timed_out(self, job: _ActiveJob) -> bool:
        if self._trial_timeout is None or job.is_test or job.trial.state != TrialState.RUNNING:
            return False
        return sum(job.trial.seconds) + self._get_epoch_seconds(job) > self._trial_timeout

    def _end_trial(
        self, trial: TrialRecord, state: TrialState, error: str | None = None, traceback: str | None = None
    ) -> None:
        self._journal.append(events.TrialEnded(trial=trial.id, state=state, error=error, traceback=traceback))
        if state == TrialState.FAILED:
            self._failed_trials.append(trial)
            if is_systematic_failure(self._failed_trials, self.plan.space, self._state):
                self.fatal_error = error
                self.halt()


def _create_checkpoint(trial: TrialRecord, data: CheckpointData) -> Checkpoint:
    return Checkpoint.create(trial.id, data.epoch, data.step, data.files)
