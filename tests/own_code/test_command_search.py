"""Whole searches over a user's script."""

import json
import signal

import psutil
import pytest
import torch
from sklearn.datasets import load_digits

from tests.forked import ForkedProcess, run_forked_cli
from tests.own_code.scripts import START_TREE, TREE_SIZE, list_live_pids, read_pids, write_script_space
from tests.support import ONE_WORKER, ROOT, count_epochs, get_histories, wait_until
from tune_harness import Experiment

pytestmark = pytest.mark.slow


def test_example_script_exports_best_weights(tmp_path):
    out = tmp_path / "run"
    output = run_forked_cli("--space", ROOT / "examples/script/space.yaml", "--trials", 1, "--out", out, env=ONE_WORKER)
    assert "--to best/" in output
    experiment = Experiment.open(out)
    assert len(experiment.trials[0].history) == 8
    run_forked_cli("export", out, "--to", "best/", cwd=tmp_path)
    weights = torch.load(tmp_path / "best/model.pt")
    images, labels = (torch.tensor(array[1400:]) for array in load_digits(return_X_y=True))
    hidden = (images.float() / 16 @ weights["0.weight"].T + weights["0.bias"]).relu()
    accuracy = ((hidden @ weights["2.weight"].T + weights["2.bias"]).argmax(1) == labels).float().mean().item()
    assert accuracy == pytest.approx(experiment.best.score, abs=1e-4)
    assert accuracy > 0.85
    assert "--force" in run_forked_cli("export", out, "--to", "best/", cwd=tmp_path, code=2)
    run_forked_cli("export", out, "--to", "best/", "--force", cwd=tmp_path)


def test_pruning_and_timeout_end_process_tree(tmp_path):
    source = """
trial = int(sys.argv[2])
previous_pids = open("pids").read().split()[:-4]
print("bell\\a \\x1b]0;title\\a", os.environ["USER_SETTING"])
print(f"score={[0.5, 0.1, 0.9, 0.95][trial]} survivors={sum(os.path.exists(f'/proc/{pid}') for pid in previous_pids)}")
if trial in (1, 2):
    time.sleep(600)
print("score=0.99")
"""
    search = {"trials": 4, "stop": "asha", "trial_timeout": "5s"}
    space = write_script_space(tmp_path, START_TREE + source, ["{x}", "{trial_id}"], search, epochs=2)
    out = tmp_path / "run"
    output = run_forked_cli("--space", space, "--out", out, env=ONE_WORKER | {"USER_SETTING": "inherited"})
    assert "does not respond" not in output
    trials = Experiment.open(out).trials
    assert [trial.state for trial in trials] == ["completed", "pruned", "failed", "completed"]
    assert "search.trial_timeout=5s" in trials[2].error
    assert [trial.history[0]["survivors"] for trial in trials] == [0, 0, 0, 0]
    assert not list_live_pids(read_pids(tmp_path))
    assert "Output:\nbell\\x07 \\x1b]0;title\\x07 inherited\nscore=0.1" in run_forked_cli("status", out, "--trial", 1)
    assert json.loads(run_forked_cli("status", out, "--trial", 1, "--json"))["output"].endswith("survivors=0")


def test_kills_end_process_tree_and_double_no_row(tmp_path):
    source = """
print("score=0.1")
while not os.path.exists("gate"):
    time.sleep(0.05)
print("score=0.2")
"""
    out = tmp_path / "run"
    arguments = ["--space", write_script_space(tmp_path, START_TREE + source, epochs=2), "--trials", 1, "--out", out]

    def wait_for_tree(search, start_count):
        search.wait_until(lambda: len(read_pids(tmp_path)) == start_count * TREE_SIZE and count_epochs(out))
        pids = read_pids(tmp_path)[-TREE_SIZE:]
        assert list_live_pids(pids) == pids
        return pids

    with ForkedProcess(*arguments, log=tmp_path / "log", env=ONE_WORKER) as search:
        pids = wait_for_tree(search, 1)
        ancestors = psutil.Process(pids[0]).parents()
        worker = next(process for process in ancestors if "tune_harness.supervisor" not in process.cmdline())
        assert worker.pid != search.process.pid
        assert worker in search.list_processes()
        worker.kill()
        wait_until(lambda: not list_live_pids(pids), 30)
        wait_for_tree(search, 2)
        search.process.kill()
        wait_until(lambda: not list_live_pids(read_pids(tmp_path)), 30)
    with ForkedProcess(*arguments, log=tmp_path / "log", env=ONE_WORKER) as search:
        wait_for_tree(search, 3)
        search.process.terminate()
        assert search.process.wait() == 128 + signal.SIGTERM
        wait_until(lambda: not list_live_pids(read_pids(tmp_path)), 30)
    (tmp_path / "gate").touch()
    run_forked_cli("resume", out, env=ONE_WORKER)
    assert get_histories(out) == {"0000": [{"epoch": 1, "score": 0.1}, {"epoch": 2, "score": 0.2}]}


def test_missing_metric_gives_one_message_with_output(tmp_path):
    space = write_script_space(tmp_path, "print('accuracy is 0.5')")
    output = run_forked_cli("--space", space, "--out", tmp_path / "run", env=ONE_WORKER, code=1)
    assert output.count("never printed search.metric as 'score=0.9'") == 1, output
    assert output.count("accuracy is 0.5") == 1
    assert len(Experiment.open(tmp_path / "run").trials) == 1


def test_edit_stops_search_and_changes_identity(tmp_path):
    (tmp_path / "helper.py").write_text("")
    source = "import helper; open('helper.py', 'a').write('# edited'); print('score=1')"
    arguments = ["--space", write_script_space(tmp_path, source), "--out", tmp_path / "run"]
    assert "has changed since the launch" in run_forked_cli(*arguments, env=ONE_WORKER, code=1)
    assert [trial.state for trial in Experiment.open(tmp_path / "run").trials] == ["completed", "interrupted"]
    assert "holds another experiment" in run_forked_cli("resume", tmp_path / "run", env=ONE_WORKER, code=2)


@pytest.mark.parametrize("command", [["python", "train.py", "{y}"], ["pythn", "{x}"], ["python", "trian.py", "{x}"]])
def test_invalid_command_exits_before_any_trial(tmp_path, command):
    space = write_script_space(tmp_path, "", command=command)
    assert "command: " in run_forked_cli("--space", space, "--out", tmp_path / "run", env=ONE_WORKER, code=2)
    assert not (tmp_path / "run").exists()
