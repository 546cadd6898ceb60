"""The features that the built-in loop, `objective` and `command` share, with three launches for each kind."""

import csv
import io
import json
import shlex
import struct
from pathlib import Path

import pytest
import yaml
from tensorboardX.proto.event_pb2 import Event

from tests.forked import run_forked_cli
from tests.steering.clock import SearchWithClockJump
from tests.support import ONE_WORKER
from tune_harness import Experiment
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.space import Space

pytestmark = pytest.mark.slow

TRIAL_COUNT = 5
EPOCHS = 2
LEARNING_RATE = {"loguniform": [1e-3, 0.3]}
SPACES = {
    "data": {"data": "digits", "model": "mlp", "lr": LEARNING_RATE, "batch_size": 256},
    "objective": {"objective": "train.py:train", "params": {"lr": LEARNING_RATE}},
    "command": {
        "command": ["python", "train.py", "{lr}", "{seed}", "{epochs}", "{output_directory}"],
        "params": {"lr": LEARNING_RATE},
    },
}
SOURCE = """
import math, pathlib, random, sys

def compute_loss(lr, seed, epoch):
    return (math.log10(lr) + 1.5) ** 2 + 1 / epoch + random.Random(seed).random() / 100

def train(trial):
    import torch

    trial.load_checkpoint()
    for epoch in range(trial.start_epoch + 1, trial.epochs + 1):
        checkpoint = {"model": {"lr": torch.tensor(trial.params["lr"])}}
        trial.report({"val_loss": compute_loss(trial.params["lr"], trial.seed, epoch)}, checkpoint=checkpoint)

if __name__ == "__main__":
    for epoch in range(1, int(sys.argv[3]) + 1):
        print(f"val_loss={compute_loss(float(sys.argv[1]), int(sys.argv[2]), epoch)}")
    pathlib.Path(sys.argv[4], "lr.txt").write_text(sys.argv[1])
"""


@pytest.fixture(scope="module", params=SPACES)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def experiment(kind, tmp_path_factory):
    directory = tmp_path_factory.mktemp(kind)
    search = {"metric": "val_loss", "mode": "min", "trials": TRIAL_COUNT, "stop": "none", "confirm": 2}
    (directory / "train.py").write_text(SOURCE)
    (directory / "space.yaml").write_text(yaml.safe_dump({**SPACES[kind], "epochs": EPOCHS, "search": search}))
    run_forked_cli("--space", "space.yaml", "--out", "run", "--tensorboard", cwd=directory, env=ONE_WORKER)
    return Experiment.open(directory / "run")


def get_learning_rate(config):
    return config.get("params", config)["lr"]


def list_losses(trial):
    return [row["val_loss"] for row in trial.history]


def get_best_trial(experiment):
    return next(trial for trial in experiment.trials if trial.id == experiment.best.trial)


def read_tensorboard_scalars(directory, tag):
    """Read TFRecords: a length, its checksum, an event, and its checksum."""
    (path,) = directory.glob("events.out.*")
    stream = io.BytesIO(path.read_bytes())
    scalars = {}
    while header := stream.read(12):
        event = Event.FromString(stream.read(struct.unpack("<QI", header)[0] + 4)[:-4])
        for value in event.summary.value:
            if value.tag == tag:
                scalars[event.step] = value.simple_value
    return scalars


def test_status_formats_agree(experiment):
    status = json.loads(run_forked_cli("status", experiment.path, "--json"))
    assert (status["state"], status["metric"], status["mode"]) == ("finished", "val_loss", "min")
    assert [(trial["state"], len(trial["history"])) for trial in status["trials"]] == [
        ("completed", EPOCHS)
    ] * TRIAL_COUNT
    rows = list(csv.DictReader(io.StringIO(run_forked_cli("status", experiment.path, "--csv"))))
    assert [float(row["val_loss"]) for row in rows] == [min(list_losses(trial)) for trial in experiment.trials]
    text = run_forked_cli("status", experiment.path)
    assert f"Best:    trial {status['best']['trial']}, epoch {status['best']['epoch']}" in text
    assert f"completed at epoch {EPOCHS}/{EPOCHS}" in run_forked_cli("status", experiment.path, "--trial", 0)


def test_confirm_trains_best_trials_on_other_seeds(experiment):
    confirmed = experiment.best.confirmed
    assert len({experiment.best.score, *confirmed["scores"]}) == 3
    assert confirmed["mean"] == pytest.approx(sum(confirmed["scores"]) / 2)


def test_tensorboard_callback_gets_every_epoch(experiment):
    for trial in experiment.trials:
        scalars = read_tensorboard_scalars(Path(experiment.path, "logs/trials", trial.id), "ray/tune/val_loss")
        assert scalars == pytest.approx(dict(enumerate(list_losses(trial), 1)), rel=1e-6)


def test_report_describes_best_trial(experiment, tmp_path):
    run_forked_cli("report", experiment.path, "--to", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert experiment.best.trial in page
    assert "val_loss" in page
    assert experiment.analysis()["best"]["trial"] == experiment.best.trial


def test_exported_space_has_best_config(experiment, tmp_path):
    space = Space.load(experiment.export(tmp_path / "best.yaml"))
    assert (space.trials, space.domains) == (1, {})
    config = space.get_config({}).to_json_dict()
    for key in config.keys() - {"description", "search"}:
        assert config[key] == experiment.best.config[key], key


def test_retrain_trains_best_config_for_longer(kind, experiment, tmp_path):
    run_forked_cli("retrain", experiment.path, "--epochs", EPOCHS + 1, "--out", "final", cwd=tmp_path, env=ONE_WORKER)
    (trial,) = Experiment.open(tmp_path / "final").trials
    assert (trial.state, len(trial.history)) == ("completed", EPOCHS + 1)
    assert get_learning_rate(trial.config) == get_learning_rate(experiment.best.config)
    if kind != "data":  # The built-in loop's schedule depends on the length.
        assert list_losses(trial)[:EPOCHS] == list_losses(get_best_trial(experiment))


def test_refined_space_warm_starts_on_s3_until_time_budget(kind, experiment, bucket, tmp_path):
    run_forked_cli("refine", experiment.path, "--to", "next.yaml", cwd=tmp_path)
    out = f"{bucket}/next"
    arguments = ["--space", "next.yaml", "--warm-start", experiment.path, "--trials", 50, "--time-budget", "1h"]
    with SearchWithClockJump(*arguments, "--out", out, log=tmp_path / "log", cwd=tmp_path, env=ONE_WORKER) as search:
        assert search.process.wait() == 0, search.output
    extension = shlex.split(search.output.splitlines()[-1])
    assert extension[:-1] == ["Extend:", "python", "-m", "tune_harness", "resume", out, "--time-budget"]
    assert extension[-1].startswith("2h")
    refined = Experiment.open(out)
    assert (refined.state, len(refined.trials)) == ("finished", 3)
    snapshot = ExperimentSnapshot.open(out)
    assert snapshot.state.launch.warm_start_params[0] in [trial.params for trial in snapshot.state.trials]
    assert snapshot.state.launch.warm_start_params[0] in [
        trial.params for trial in ExperimentSnapshot.open(experiment.path).state.trials
    ]
    if kind == "command":
        exported = refined.export(tmp_path / "best") / "lr.txt"
        assert float(exported.read_text()) == get_learning_rate(refined.best.config)
    else:
        refined.export(tmp_path / "best.pt")
        assert json.loads((tmp_path / "best.pt.json").read_text())["trial"] == refined.best.trial
