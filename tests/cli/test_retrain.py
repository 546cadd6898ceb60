"""One real search with callbacks, and `retrain` on it."""

import csv
import json
import math
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from ray import tune
from ray.tune.logger import CSVLoggerCallback
from sklearn.datasets import load_digits

import tune_harness as th
from tests.forked import ForkedProcess, run_forked_cli
from tests.support import count_epochs, get_status, run_cli, wait_until
from tune_harness.api.retrain import scale_schedule
from tune_harness.space import Space
from tune_harness.training.schedules import schedule_by_step

SCHEDULE = {"name": "multistep", "warmup_epochs": 1, "milestones": [2, "75%"], "per": "epoch"}


class RecordingCallback(tune.Callback):
    def __init__(self):
        self.trials = {}
        self.ended = False

    def on_trial_start(self, iteration, trials, trial, **info):
        self.trials[str(trial)] = {"config": trial.config, "results": []}

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.trials[str(trial)]["results"].append(result)

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.trials[str(trial)]["state"] = "completed"

    def on_trial_error(self, iteration, trials, trial, **info):
        self.trials[str(trial)]["state"] = "diverged"

    def on_experiment_end(self, trials, **info):
        self.ended = True


class FailingCallback(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        raise ConnectionError("no server")


def write_digits(path, count):
    digits = load_digits()
    np.savez(path, images=(digits.images[:count] * 15).astype("uint8"), labels=digits.target[:count])


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    root = tmp_path_factory.mktemp("retrain")
    callback = RecordingCallback()
    write_digits(root / "digits.npz", 600)
    space = {"model": "mlp", "epochs": 4, "batch_size": 32, "lr": {"grid": [0.002, 0.05, 1e30]}, "schedule": SCHEDULE}
    callbacks = [FailingCallback(), callback, CSVLoggerCallback()]
    options = {"callbacks": callbacks, "tensorboard": True, "set": {"search.stop": "none", "search.metric": "val_loss"}}
    return root, th.run(space, data=root / "digits.npz", out=root / "search", **options), callback


@pytest.mark.slow
def test_callbacks_receive_each_trial_config_and_epoch(searched):
    root, experiment, callback = searched
    assert callback.ended
    assert sorted(trial.state for trial in experiment.trials) == ["completed", "completed", "diverged"]
    for trial in experiment.trials:
        recorded = callback.trials[f"search_{trial.id}"]
        assert (recorded["config"], recorded["state"]) == (trial.config, trial.state)
        for result, row in zip(recorded["results"], trial.history, strict=True):
            assert all(isinstance(value, int | float) for value in result.values())
            assert (result["training_iteration"], result["lr/head"]) == (row["epoch"], row["lr"][1])
            assert result["val_accuracy"] == row["val_accuracy"]
    logs = root / "search/logs/trials" / experiment.best.trial
    rows = csv.DictReader((logs / "progress.csv").read_text().splitlines())
    assert min(float(row["val_loss"]) for row in rows) == experiment.best.score
    assert next(logs.glob("events.out.tfevents.*")).read_bytes().count(b"ray/tune/val_accuracy") >= 4


@pytest.mark.slow
def test_retrain_unchanged_reproduces_history(searched):
    root, experiment, _ = searched
    process = run_cli("retrain", root / "search", cwd=root)
    retrained = th.Experiment.open(next(root.glob("runs/space-retrain-*")))
    losses = [[row["val_loss"] for row in run.trials[int(run.best.trial)].history] for run in (experiment, retrained)]
    assert losses[0] == losses[1]
    assert retrained.best.test == experiment.best.test
    assert "Report:" in process.stdout


@pytest.mark.slow
def test_retrain_with_val_trains_on_both_splits_and_shows_search_metric(searched):
    root, experiment, _ = searched
    out = root / "final"
    epochs = 40
    with ForkedProcess(
        "retrain", root / "search", "--epochs", epochs, "--with-val", "--out", out, log=root / "log"
    ) as run:
        wait_until(lambda: count_epochs(out) or run.process.poll() is not None, seconds=300)
        assert count_epochs(out), run.output
    output = run_forked_cli("resume", out)
    final = get_status(out)
    assert final["data"]["train"] == experiment.data["train"] + experiment.data["val"]
    assert final["data"]["test"] == experiment.data["test"]
    assert (final["metric"], final["best"]["epoch"]) == ("train_loss", epochs)
    # The search ranked by the loss, which is not the task's first metric.
    shown_score = re.search(rf"^Last: .* epoch {epochs}: train_loss \S+, test_loss (\S+)$", output, re.MULTILINE)
    assert float(shown_score[1]) == pytest.approx(final["best"]["test"]["loss"], abs=1e-4)
    rates = [row["lr"][0] / experiment.best.config["lr"] for row in final["trials"][0]["history"]]
    assert rates == pytest.approx([(e + 1) / 10 for e in range(10)] + [1] * 10 + [0.1] * 10 + [0.01] * 10)

    experiment = th.Experiment.open(out)
    weights = torch.load(experiment.export(root / "final.pt"), weights_only=True)
    assert weights.keys() == th.load(out).state_dict().keys()
    assert th.evaluate(root / "final.pt") == pytest.approx(final["best"]["test"])
    experiment.report()
    for shown in (
        output,
        json.dumps(final),
        *(path.read_text() for path in (root / "final.pt.json", out / "report.html")),
    ):
        assert not any(word in shown for word in ("val_accuracy", "val_loss", "Validation", "Confusion"))
    with pytest.raises(th.InputError, match="trained on its validation split"):
        th.evaluate(out, split="val")


@pytest.mark.slow
def test_retrain_rejects_invalid_input_before_writing(searched, tmp_path):
    write_digits(tmp_path / "other.npz", 500)
    with pytest.raises(th.InputError, match=r"other\.npz is different"):
        th.retrain(searched[0] / "search", data=tmp_path / "other.npz", out=tmp_path / "out")
    with pytest.raises(th.InputError, match="epochs is 0"):
        th.retrain(searched[0] / "search", epochs=0, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("epochs", [5, 9, 30])
def test_scale_schedule_preserves_milestone_fractions(epochs):
    schedule = {"name": "multistep", "warmup_epochs": 0.75, "milestones": [3, "75%"]}
    config = Space.load({"data": "digits", "epochs": 6, "lr": 1, "schedule": schedule}).base
    scaled = Space.load(config.to_json_dict() | scale_schedule(config, epochs)).base
    rates = [schedule_by_step(scaled, 8)(step)[0] for step in range(8 * epochs)]
    boundaries = (
        rates.index(1) + 1,
        *(next(i for i, r in enumerate(rates) if math.isclose(r, g) and i > epochs) for g in (0.1, 0.01)),
    )
    assert [Fraction(boundary, len(rates)) for boundary in boundaries] == [
        Fraction(1, 8),
        Fraction(1, 2),
        Fraction(3, 4),
    ]
