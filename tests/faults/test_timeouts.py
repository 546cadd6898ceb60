import pytest

import tune_harness as th
from tests.faults.fault_injection import MODEL_NAME, FaultInjectionFixture
from tests.support import get_histories, get_status

pytestmark = pytest.mark.slow

TIME_BUDGET_SECONDS = 25
"""Enough for the launch and one trial on a loaded machine."""
MAX_OVERRUN_SECONDS = 60
"""For detecting the hang, starting another worker and scoring the test split."""


def create_fixture(directory, fault_types, **search):
    """Return a search with one trial for each of `fault_types`, which one worker at a time runs in order."""
    model = {"name": MODEL_NAME, "args": {"fault_type": {"grid": fault_types}, "delay_seconds": 1}}
    fixture = FaultInjectionFixture(directory, model=model, lr=0.05, search={"stop": "none", **search})
    fixture.set_flag("fault")
    return fixture


def test_time_budget_ends_hung_trial_and_tests_best_trial(tmp_path):
    fixture = create_fixture(tmp_path, ["none", "hang"])
    with fixture.start(*fixture.command, "--time-budget", f"{TIME_BUDGET_SECONDS}s") as search:
        assert search.process.wait(TIME_BUDGET_SECONDS + MAX_OVERRUN_SECONDS) == 0, search.output
        assert not search.list_processes()
    assert "Trial 0001 must end but does not respond" in search.output
    status = get_status(fixture.out)
    assert status["elapsed"] >= TIME_BUDGET_SECONDS
    assert [trial["state"] for trial in status["trials"]] == ["completed", "interrupted"]
    assert (status["state"], status["best"]["trial"]) == ("finished", "0000")
    assert status["best"]["test"] == pytest.approx(th.evaluate(fixture.out))


def test_trial_timeout_fails_only_slow_and_hung_trials(tmp_path):
    fixture = create_fixture(tmp_path, ["delay", "none", "hang", "other"], trial_timeout="8s")
    with fixture.start() as search:
        assert search.process.wait(150) == 0, search.output
    experiment = th.Experiment.open(fixture.out)
    assert [trial.state for trial in experiment.trials] == ["failed", "completed", "failed", "completed"]
    assert all("search.trial_timeout=8s" in trial.error for trial in experiment.trials[::2])
    # The slow trial returned its worker. The hung trial's was killed.
    assert len(fixture.read_worker_steps()) == 2
    actual = get_histories(fixture.out)
    expected = fixture.compute_expected_histories()
    assert (actual["0001"], actual["0003"]) == (expected["0001"], expected["0003"])
    assert experiment.best.test
