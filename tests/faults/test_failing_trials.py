import pytest

import tune_harness as th
from tests.faults.fault_injection import MODEL_NAME, FaultInjectionFixture
from tests.support import get_histories

pytestmark = pytest.mark.slow


def test_failed_trials_affect_no_other_and_can_be_retried(tmp_path):
    model = {"name": MODEL_NAME, "args": {"fault_type": {"grid": ["memory", "error", "none", "crash"]}}}
    fixture = FaultInjectionFixture(tmp_path, model=model, lr=0.05, search={"stop": "none"})
    fixture.set_flag("fault")
    with fixture.start() as search:
        assert search.process.wait() == 0, search.output
    memory, error, healthy, crash = th.Experiment.open(fixture.out).trials
    assert [trial.state for trial in (memory, error, healthy, crash)] == ["failed", "failed", "completed", "failed"]
    assert "allocate" in memory.error
    assert "injected error" in error.error
    assert "worker exited 3 times" in crash.error
    # The first worker survived both errors, and the crash ended it and two more.
    assert len(fixture.read_worker_steps()) == 3

    fixture.clear_flag("fault")
    with fixture.start("resume", fixture.out, "--retry-failed") as search:
        assert search.process.wait() == 0, search.output
    trials = th.Experiment.open(fixture.out).trials
    assert {(trial.state, trial.error) for trial in trials} == {("completed", None)}
    assert trials[2].history == healthy.history
    assert get_histories(fixture.out) == fixture.compute_expected_histories()


def test_systematic_failure_stops_search_with_one_message(tmp_path):
    fixture = FaultInjectionFixture(
        tmp_path, model={"name": MODEL_NAME, "args": {"fault_type": "error"}}, search={"trials": 50}
    )
    fixture.set_flag("fault")
    with fixture.start() as search:
        assert search.process.wait() == 1, search.output
    assert search.output.count("injected error") == 1
    assert "Traceback" not in search.output
    failed = th.Experiment.open(fixture.out)
    assert (failed.state, len(failed.trials)) == ("failed", 4)
