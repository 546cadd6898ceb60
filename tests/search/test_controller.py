import logging

import pytest

from tests.search.simulated_search import create_journal, load_space
from tune_harness.experiment import events
from tune_harness.experiment.checkpoints import STATE_FILE, CorruptCheckpointError
from tune_harness.experiment.events import TrialState
from tune_harness.search import jobs
from tune_harness.search.controller import GRACE_SECONDS, MAX_WORKER_FAILURES, SearchController
from tune_harness.search.jobs import WorkerInfo
from tune_harness.search.plan import LaunchPlan


class ManualSearch:
    """A controller over a grid of trials of three epochs, whose workers and clock the test plays."""

    def __init__(self, trial_count=2, trial_timeout=None, **plan):
        grid = {"grid": list(range(1, trial_count + 1))}
        space = load_space(lr=grid, epochs=3, search={"stop": "none", "trial_timeout": trial_timeout})
        self.journal = create_journal(space)
        self.trials = self.journal.state.all_trials
        self.controller = SearchController(LaunchPlan(space, **plan), self.journal)

    def start_job(self):
        return self.controller.start_job(WorkerInfo())

    def run_epoch(self, trial_id, seconds=1):
        """Each epoch and each trial is better than the one before."""
        self.journal.elapsed += seconds
        epoch = len(self.trials[trial_id].history) + 1
        checkpoint = jobs.CheckpointData(epoch, 0, {STATE_FILE: f"{trial_id}/{epoch}".encode()})
        row = {"epoch": epoch, "val_accuracy": int(trial_id) + epoch / 10}
        self.controller.record_result(trial_id, jobs.EpochResult(row, seconds, checkpoint=checkpoint))

    def complete_next_trial(self):
        job = self.start_job()
        while not self.controller.is_job_over(job.trial_id):
            self.run_epoch(job.trial_id)
        self.controller.finish_job(job.trial_id)

    def advance_clock(self, seconds):
        """Return the trials whose workers must be killed."""
        self.journal.elapsed += seconds
        return self.controller.enforce_deadlines()

    def corrupt_checkpoints(self, trial_id, epochs):
        corrupt = [self.trials[trial_id].get_checkpoint(epoch) for epoch in epochs]
        read_intact = self.journal.read_checkpoint

        def read_checkpoint(checkpoint):
            if any(checkpoint is other for other in corrupt):
                raise CorruptCheckpointError(f"{checkpoint.path} has a wrong checksum")
            return read_intact(checkpoint)

        self.journal.read_checkpoint = read_checkpoint


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tune_harness"), "handlers", [caplog.handler])
    return caplog


def test_worker_loss_resumes_from_the_last_checkpoint():
    search = ManualSearch()
    assert search.start_job().files is None
    search.run_epoch("0000")
    search.controller.record_worker_loss("0000", "killed")
    job = search.start_job()
    assert (job.trial_id, job.files) == ("0000", {STATE_FILE: b"0000/1"})


def test_worker_loss_fails_the_trial_at_the_retry_limit():
    search = ManualSearch()
    for _ in range(MAX_WORKER_FAILURES):
        assert search.start_job().trial_id == "0000"
        search.controller.record_worker_loss("0000", "SIGSEGV")
    assert search.trials["0000"].state == "failed"
    assert "SIGSEGV" in search.trials["0000"].error
    assert search.start_job().trial_id == "0001"


def test_retry_count_resets_at_a_checkpoint_and_skips_exempt_losses():
    search = ManualSearch()
    for _ in range(2):
        for counts in [True] * (MAX_WORKER_FAILURES - 1) + [False] * MAX_WORKER_FAILURES:
            assert search.start_job().trial_id == "0000"
            search.controller.record_worker_loss("0000", "killed", counts_toward_retry_limit=counts)
        search.start_job()
        search.run_epoch("0000")
        search.controller.finish_job("0000")
    assert not search.trials["0000"].ended


def test_trial_timeout_counts_training_time_over_all_jobs():
    search = ManualSearch(trial_timeout="10s")
    search.start_job()
    search.run_epoch("0000", seconds=4)
    search.journal.elapsed += 3
    search.controller.record_result("0000", jobs.ProgressResult(0.5, jobs.CheckpointData(1, 7, {STATE_FILE: b""})))
    search.controller.record_worker_loss("0000", "killed")
    search.advance_clock(100)
    search.start_job()
    search.advance_clock(2.9)
    assert search.trials["0000"].state == "running"
    assert search.advance_clock(0.2) == []
    assert search.trials["0000"].state == "failed"
    assert "search.trial_timeout=10s" in search.trials["0000"].error
    assert search.controller.is_job_over("0000")


def test_trial_timeout_ignores_a_late_result_and_kills_a_silent_worker():
    search = ManualSearch(trial_timeout=2)
    search.start_job()
    assert search.advance_clock(3) == []
    search.run_epoch("0000")
    assert search.trials["0000"].history == []
    assert search.advance_clock(7) == ["0000"]
    assert search.start_job().trial_id == "0001"


def test_time_budget_kills_a_job_that_never_responds():
    search = ManualSearch(time_budget=30)
    search.start_job()
    search.run_epoch("0000")
    assert search.advance_clock(28) == []
    assert search.advance_clock(1) == ["0000"]
    assert search.start_job() is None
    assert search.controller.count_waiting_jobs() == 0
    assert search.trials["0000"].latest_checkpoint.epoch == 1
    assert not search.trials["0000"].ended


def test_time_budget_waits_for_a_slow_job():
    search = ManualSearch(time_budget=30)
    search.start_job()
    search.run_epoch("0000", seconds=25)
    assert search.advance_clock(49) == []
    assert search.advance_clock(2) == ["0000"]


def test_stalled_job_is_logged_once_and_not_killed(log):
    search = ManualSearch()
    search.start_job()
    search.run_epoch("0000", seconds=20)
    search.advance_clock(199)
    assert log.messages == []
    assert search.advance_clock(2) == search.advance_clock(1000) == []
    assert len(log.messages) == 1
    assert "Trial 0000" in log.text
    assert "search.trial_timeout" in log.text


def test_halt_starts_no_job_and_records_results_in_the_grace_period():
    search = ManualSearch(has_test_split=True)
    search.start_job()
    search.controller.halt()
    search.run_epoch("0000", seconds=GRACE_SECONDS)
    assert not search.controller.is_grace_period_expired
    search.controller.halt()
    search.advance_clock(0.1)
    assert search.controller.is_grace_period_expired
    search.controller.record_worker_loss("0000", "terminated")
    assert isinstance(search.journal.events[-1], events.EpochEnded)
    assert search.start_job() is None
    assert search.controller.count_waiting_jobs() == 0


@pytest.mark.parametrize(("errors", "expected"), [("aaaa", "a"), ("aaba", None)])
def test_identical_failures_halt_the_search(errors, expected):
    search = ManualSearch(trial_count=6)
    for error in errors:
        trial_id = search.start_job().trial_id
        search.controller.record_result(trial_id, jobs.EndResult(TrialState.FAILED, error))
        search.controller.finish_job(trial_id)
    assert search.controller.fatal_error == expected
    assert search.controller.is_halted == bool(expected)


def test_test_job_scores_the_best_checkpoint_once_after_all_training():
    search = ManualSearch(has_test_split=True)
    search.start_job()
    search.complete_next_trial()
    assert search.start_job() is None
    search.controller.finish_job("0000")
    search.complete_next_trial()
    assert search.controller.count_waiting_jobs() == 1
    job = search.start_job()
    assert (job.is_test, job.files) == (True, {STATE_FILE: b"0001/3"})
    search.controller.record_result("0001", jobs.TestResult({"test_accuracy": 0.5}))
    assert search.controller.is_job_over("0001")
    search.controller.finish_job("0001")
    assert search.journal.state.test_metrics == {("0001", 3): {"test_accuracy": 0.5}}
    assert SearchController(search.controller.plan, search.journal).start_job(WorkerInfo()) is None


def test_test_job_runs_after_the_time_budget_until_it_stalls():
    search = ManualSearch(time_budget=3, has_test_split=True)
    search.complete_next_trial()
    assert search.start_job().is_test
    assert search.advance_clock(119) == []
    assert search.advance_clock(2) == ["0000"]
    assert search.start_job() is None
    assert search.trials["0000"].state == "completed"


def test_test_job_stops_at_the_retry_limit_and_keeps_the_trial():
    search = ManualSearch(trial_count=1, has_test_split=True)
    search.complete_next_trial()
    for _ in range(MAX_WORKER_FAILURES):
        assert search.start_job().is_test
        search.controller.record_worker_loss("0000", "killed")
    assert search.start_job() is None
    assert search.trials["0000"].state == "completed"


@pytest.mark.parametrize(("corrupt_epochs", "epoch", "files"), [([2], 1, {STATE_FILE: b"0000/1"}), ([1, 2], 0, None)])
def test_corrupt_checkpoint_rolls_back_to_an_intact_one(corrupt_epochs, epoch, files):
    search = ManualSearch()
    search.start_job()
    search.run_epoch("0000")
    search.run_epoch("0000")
    search.controller.finish_job("0000")
    search.corrupt_checkpoints("0000", corrupt_epochs)
    job = search.start_job()
    assert (job.trial_id, job.files) == ("0000", files)
    assert len(search.trials["0000"].history) == epoch


def test_corrupt_best_checkpoint_is_trained_again_before_the_test():
    search = ManualSearch(trial_count=1, has_test_split=True)
    search.complete_next_trial()
    search.corrupt_checkpoints("0000", [3])
    search.complete_next_trial()
    job = search.start_job()
    assert (job.is_test, job.files) == (True, {STATE_FILE: b"0000/3"})


def test_dropped_best_checkpoint_is_trained_again():
    search = ManualSearch(trial_count=1, saves_every_epoch=True)
    search.complete_next_trial()
    search.journal.append(events.CheckpointsDropped(trial="0000", names=list(search.trials["0000"].checkpoints)))
    assert search.controller.count_waiting_jobs() == 1
    search.complete_next_trial()
    assert search.trials["0000"].best_checkpoint.epoch == 3
    assert search.start_job() is None
