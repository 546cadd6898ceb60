"""`enqueue`, `stop` and the printed commands that continue a search, on real launches."""

import shlex

import pytest

from tests.forked import ForkedProcess, run_forked_cli
from tests.own_code.scripts import write_script_space
from tests.steering.clock import SearchWithClockJump
from tests.support import ONE_WORKER, count_epochs
from tune_harness import Experiment

pytestmark = pytest.mark.slow

SOURCE = """
import os, sys, time
print("score=0")
while os.path.exists("block"):
    time.sleep(0.05)
print(f"score={sys.argv[1]}")
"""


def run_printed_command(output):
    """Run the command at the end of `output`."""
    return run_forked_cli(*shlex.split(output.rpartition("python -m tune_harness ")[2]), env=ONE_WORKER)


def list_trials(out):
    return [(trial.state, len(trial.history)) for trial in Experiment.open(out).trials]


@pytest.mark.parametrize("storage_kind", ["directory", "s3"])
def test_steering_running_search(storage_kind, tmp_path, request):
    out = f"{request.getfixturevalue('bucket')}/run" if storage_kind == "s3" else tmp_path / "run"
    space = write_script_space(tmp_path, SOURCE, search={"trials": 2, "stop": "none"}, epochs=2)
    (tmp_path / "block").touch()
    with ForkedProcess("--space", space, "--out", out, log=tmp_path / "log", env=ONE_WORKER) as search:
        search.wait_until(lambda: count_epochs(out) == 1)
        assert run_forked_cli("enqueue", out, "--set", "x=2") == "Enqueued params.x=2\n"
        run_forked_cli("stop", out, "--trial", 0)
        search.wait_until(lambda: count_epochs(out) == 2)
        run_forked_cli("stop", out)
        assert search.process.wait() == 0, search.output
    assert Experiment.open(out).state == "interrupted"
    assert list_trials(out) == [("stopped", 1), ("interrupted", 1)]
    assert "is not running" in run_forked_cli("stop", out, code=2)
    (tmp_path / "block").unlink()
    run_printed_command(search.output)
    assert list_trials(out) == [("stopped", 1), ("completed", 2), ("completed", 2)]
    assert Experiment.open(out).best.config["params"] == {"x": 2}


def test_printed_commands_extend_time_budget_and_run_enqueued_trial(tmp_path):
    out = tmp_path / "run"
    space = write_script_space(tmp_path, SOURCE, search={"trials": 4, "stop": "none"}, epochs=2)
    arguments = ["--space", space, "--out", out, "--time-budget", "1h"]
    with SearchWithClockJump(*arguments, log=tmp_path / "log", env=ONE_WORKER) as search:
        assert search.process.wait() == 0, search.output
    assert len(list_trials(out)) == 3
    assert "--time-budget 2h" in run_forked_cli("enqueue", out, "--set", "x=2")
    assert "Extend:" not in run_printed_command(search.output)
    assert list_trials(out) == [("completed", 2)] * 5
    run_printed_command(run_forked_cli("enqueue", out, "--set", "x=3"))
    assert list_trials(out) == [("completed", 2)] * 6
    assert Experiment.open(out).best.score == 3
