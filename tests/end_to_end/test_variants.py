"""One search over two models and two image sizes, under a constraint."""

import json

import pytest
import torch

import tune_harness as th
from tests.support import ONE_WORKER, run_cli
from tune_harness.search.warm_start import load_warm_start_params
from tune_harness.space import Space

pytestmark = pytest.mark.slow

MODELS = """
from torch import nn

def create_linear(num_classes, image_size):
    return nn.Sequential(nn.Flatten(), nn.Linear(image_size**2, num_classes))

def create_hidden(num_classes, image_size, width):
    return nn.Sequential(nn.Flatten(), nn.Linear(image_size**2, width), nn.ReLU(), nn.Linear(width, num_classes))
"""
SPACE = """
data: {source: digits, size: {grid: [8, 16]}}
model: {grid: [linear.py:create_linear, {name: hidden.py:create_hidden, args: {width: 20}}]}
epochs: 2
checkpoints: {keep_trials: all}
search: {stop: none, constraints: {parameter_count: {max: 3000}}}
"""
PARAMETER_COUNTS = {("linear", 8): 650, ("linear", 16): 2570, ("hidden", 8): 1510, ("hidden", 16): 5350}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("variants")
    (directory / "linear.py").write_text(MODELS)
    (directory / "hidden.py").write_text(MODELS.replace("ReLU", "Tanh"))
    (directory / "space.yaml").write_text(SPACE)
    run_cli("--space", "space.yaml", "--out", "search", cwd=directory, env=ONE_WORKER)
    return directory


def get_trial(experiment, name, size):
    return next(
        trial
        for trial in experiment.trials
        if trial.config["model"]["name"].endswith(name) and trial.config["data"]["size"] == size
    )


def test_search_measures_each_trial_and_prunes_the_infeasible_one(directory):
    experiment = th.Experiment.open(directory / "search")
    for (name, size), expected in PARAMETER_COUNTS.items():
        trial = get_trial(experiment, name, size)
        assert trial.measurements["parameter_count"] == expected
        assert trial.measurements["latency_ms"] > 0
        assert (trial.state, len(trial.history)) == (("completed", 2) if expected <= 3000 else ("pruned", 0))
    assert "parameter_count is 5,350" in get_trial(experiment, "hidden", 16).error
    assert sorted(experiment.dataframe()["parameter_count"]) == sorted(PARAMETER_COUNTS.values())
    assert experiment.best.test["accuracy"] == pytest.approx(th.evaluate(directory / "search")["accuracy"])


@pytest.mark.parametrize(("name", "size"), [("linear", 8), ("linear", 16), ("hidden", 8)])
def test_export_uses_the_trials_variant(directory, tmp_path, name, size):
    experiment = th.Experiment.open(directory / "search")
    trial = get_trial(experiment, name, size)
    path = experiment.export(tmp_path / "model.pt", trial=trial.id, epoch=2)
    card = json.loads((tmp_path / "model.pt.json").read_text())
    assert card["input_shape"] == card["preprocessing"]["shape"] == [1, size, size]
    model = trial.config["model"]["name"]
    assert th.load(path, model=model)(torch.zeros(3, 1, size, size)).shape == (3, 10)
    expected = pytest.approx(trial.history[1]["val_loss"], rel=1e-5)
    assert th.evaluate(path, split="val", model=model)["loss"] == expected
    assert th.evaluate(directory / "search", split="val", trial=trial.id, epoch=2)["loss"] == expected
    config = Space.load(experiment.export(tmp_path / "best.yaml", trial=trial.id)).base
    assert (config.model.name, config.data.size) == (model, size)


def test_warm_start_matches_models_in_another_order(directory):
    hidden = {"name": "hidden.py:create_hidden", "args": {"width": {"int": [1, 99]}}}
    space = Space.load(
        {"data": "digits", "model": {"choice": [hidden, {"name": "linear.py:create_linear"}]}}, (), directory
    )
    params_list = load_warm_start_params(str(directory / "search"), space)
    assert sorted(params_list, key=len) == [{"model": 1}] * 2 + [{"model": 0, "model[0].args.width": 20}] * 2
