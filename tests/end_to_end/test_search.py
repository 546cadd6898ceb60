import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import h5py
import psutil
import pytest
import torch
from safetensors.torch import load_file

import tune_harness as th
from tests.kills import assert_resumes_after_kills
from tests.support import BackgroundProcess, count_epochs, get_histories, get_status, run_cli
from tune_harness.models import convnet

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """The README's search, inspected while it runs."""
    home = tmp_path_factory.mktemp("home")
    addresses = set()
    command_lines = ""
    # No address is given, and RAY_TMPDIR hides the clusters of the developer and of other tests.
    env = {"HOME": str(home), "RAY_ADDRESS": "", "RAY_TMPDIR": str(home)}
    with BackgroundProcess("--space", "lr_sweep", log=home / "log", cwd=home, env=env) as search:
        directory = search.wait_until(lambda: next(home.glob("runs/*/journal.jsonl"), None)).parent
        search.wait_until(lambda: count_epochs(directory) > 12)
        # Suspended, so that it can't end before the second_driver driver has tried.
        search.process.send_signal(signal.SIGSTOP)
        for process in search.list_processes():
            with suppress(psutil.NoSuchProcess):
                command_lines += " ".join(process.cmdline())
                for connection in process.net_connections("inet"):
                    addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
        while_running = th.Experiment.open(directory)
        while_running.export(home / "early.pt")
        second_driver = run_cli("resume", directory, code=2)
        search.process.send_signal(signal.SIGCONT)
        assert search.process.wait() == 0, search.output
        assert not search.list_processes()
    return {
        "directory": directory,
        "output": search.output,
        "addresses": addresses,
        "command_lines": command_lines,
        "while_running": while_running,
        "second_driver": second_driver,
    }


def load_best_optimizations(directory):
    """Return the optimizations that the trainer stored in the best checkpoint."""
    return torch.load(directory / th.Experiment.open(directory).best.checkpoint / "state.pt", weights_only=True)[
        "paths"
    ]


def test_search_finds_accurate_model_and_prints_export_command(searched):
    status = get_status(searched["directory"])
    output = searched["output"]
    assert re.fullmatch(r"lr_sweep-[0-9a-f]{8}", searched["directory"].name)
    assert (status["state"], status["metric"], status["mode"], len(status["trials"])) == (
        "finished",
        "val_accuracy",
        "max",
        24,
    )
    assert status["data"] == {"train": 1257, "val": 270, "test": 270, "classes": list("0123456789"), "shape": [1, 8, 8]}
    assert status["best"]["test"]["accuracy"] >= 0.97
    rows = [
        (row["val_accuracy"], -row["val_loss"], trial["id"], row["epoch"])
        for trial in status["trials"]
        for row in trial["history"]
    ]
    assert max(rows)[2:] == (status["best"]["trial"], status["best"]["epoch"])
    assert {trial["state"] for trial in status["trials"]} >= {"completed", "pruned"}
    assert "demo data" in output
    assert f"export runs/{searched['directory'].name} --to best.pt" in output
    assert not re.search(r"INFO|WARNING|\.cc:|\x1b", output)


def test_launch_prints_classes_and_precision(searched):
    lines = searched["output"].splitlines()
    assert lines.count("Classes: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9") == 1
    precision = "bf16" if load_best_optimizations(searched["directory"])["bfloat16"] else "fp32"
    assert re.findall(r"^Trains: +in precision (\w+)", searched["output"], re.MULTILINE) == [precision]


def test_status_trial_shows_optimizations(searched):
    directory = searched["directory"]
    output = run_cli("status", directory, "--trial", th.Experiment.open(directory).best.trial).stdout
    shown = re.search(r"^Trains: .* optimizations: (.*)\.$", output, re.MULTILINE)[1].split(", ")
    expected = {name for name, is_enabled in load_best_optimizations(directory).items() if is_enabled}
    assert expected
    assert set(shown) - {"cuda_graph"} == expected


def test_local_search_uses_only_loopback(searched):
    assert searched["addresses"]
    assert searched["addresses"] <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    # This is the process that queries cloud metadata addresses.
    assert "dashboard/dashboard.py" not in searched["command_lines"]


def test_running_search_allows_export_and_rejects_second_driver(searched):
    assert searched["while_running"].state == "running"
    assert (searched["directory"].parent.parent / "early.pt.json").exists()
    assert "in use by a running search" in searched["second_driver"].stderr


def test_status_lists_exactly_the_stored_checkpoints(searched):
    from ray import tune

    status = get_status(searched["directory"])
    named = {saved["path"] for trial in status["trials"] for saved in trial["checkpoints"]}
    assert {str(path.relative_to(searched["directory"])) for path in searched["directory"].glob("trials/*/*")} == named
    assert sum(bool(trial["checkpoints"]) for trial in status["trials"]) == 3
    with tune.Checkpoint.from_directory(
        searched["directory"] / status["best"]["checkpoint"]
    ).as_directory() as directory:
        assert torch.load(f"{directory}/weights.pt", weights_only=True)


@pytest.mark.parametrize("suffix", [".pt", ".h5", ".safetensors"])
def test_export_reproduces_reported_score(searched, tmp_path, suffix):
    experiment = th.Experiment.open(searched["directory"])
    path = experiment.export(tmp_path / f"best{suffix}")
    best = experiment.best
    assert th.evaluate(path, split="val")["accuracy"] == best.score
    assert th.evaluate(path) == pytest.approx(best.test)
    if suffix == ".h5":
        with h5py.File(path) as file:
            weights = {key: torch.tensor(file[key][()]) for key in file}
    else:
        weights = torch.load(path, weights_only=True) if suffix == ".pt" else load_file(path)
    convnet(num_classes=10, in_channels=1, image_size=8).load_state_dict(weights)
    with pytest.raises(th.InputError, match="force=True"):
        experiment.export(path)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_exported_graph_includes_preprocessing(searched, tmp_path, suffix):
    import onnxruntime
    from sklearn.datasets import load_digits

    path = tmp_path / f"best{suffix}"
    digits = load_digits()
    assert run_cli("export", searched["directory"], "--to", path).stderr == ""
    images = torch.tensor(digits.images[:300, None] / 16, dtype=torch.float32)
    if suffix == ".pt2":
        logits = torch.export.load(path).module()(images).detach().numpy()
    else:
        (logits,) = onnxruntime.InferenceSession(path).run(None, {"input": images.numpy()})
    assert (logits.argmax(1) == digits.target[:300]).mean() > 0.98


def test_export_command_selects_epoch_and_renames_keys(searched, tmp_path):
    trial = next(trial for trial in get_status(searched["directory"])["trials"] if trial["checkpoints"])
    epoch = trial["checkpoints"][-1]["epoch"]
    choice = ["--trial", trial["id"], "--epoch", epoch, "--rename", "head=classifier"]
    run_cli("export", searched["directory"], "--to", tmp_path / "last.pt", *choice)
    assert "classifier.weight" in torch.load(tmp_path / "last.pt", weights_only=True)
    scores = json.loads(run_cli("evaluate", tmp_path / "last.pt", "--split", "val", "--json").stdout)
    assert scores["loss"] == pytest.approx(trial["history"][epoch - 1]["val_loss"], rel=1e-5)
    with pytest.raises(th.InputError, match="has checkpoints only of epochs"):
        th.evaluate(searched["directory"], trial=trial["id"], epoch=99)


def test_moved_experiment_shows_result_and_extends(searched, tmp_path):
    moved = shutil.copytree(searched["directory"], tmp_path / "déplacé ici" / ("deep" * 30))
    before = get_histories(moved)
    assert "Best:" in run_cli("--space", "lr_sweep", "--out", moved, "--trials", 3).stdout
    assert "epochs was 12 and is now 5" in run_cli("--space", "lr_sweep", "--out", moved, "--epochs", 5, code=2).stderr
    assert get_histories(moved) == before
    extended = th.resume(moved, trials=27)
    assert get_histories(moved).items() > before.items()
    assert len({json.dumps(trial.config["lr"]) for trial in extended.trials}) == len(extended.dataframe()) == 27


def test_inspect_commands_import_neither_torch_nor_ray(searched):
    for arguments in (
        ["--help"],
        ["spaces"],
        ["status", searched["directory"]],
        ["status", searched["directory"], "--json"],
    ):
        command = [sys.executable, "-X", "importtime", "-m", "tune_harness", *arguments]
        imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert "tune_harness.cli" in imported
        assert not re.search(r"\| +(torch|ray|numpy)$", imported, re.MULTILINE)


def test_search_resumes_exactly_after_three_kills(tmp_path):
    overrides = ["--set", "model.args.dropout=0.2", "--set", "data.augment.crop=1", "--set", "checkpoints.every=0.03s"]
    assert_resumes_after_kills(
        ["--space", "recipe", "--set", "model.args.width=8", "--trials", 4, "--epochs", 7, *overrides], tmp_path
    )
