"""Whole launches of training functions, with the examples among them."""

import runpy

import pytest
import torch

from tests.support import ONE_WORKER, ROOT, run_cli
from tune_harness import Experiment

pytestmark = pytest.mark.slow


def run_example(name, directory, trial_count):
    """Return the best trial, its exported weights, and the example's globals."""
    space = ROOT / "examples" / name / "space.yaml"
    run_cli("--space", space, "--out", "out", "--trials", trial_count, cwd=directory, env=ONE_WORKER)
    assert [path.name for path in directory.iterdir()] == ["out"]
    experiment = Experiment.open(directory / "out")
    assert {trial.state for trial in experiment.trials} == {"completed", "pruned"}
    weights = torch.load(experiment.export(directory / "best.pt"))
    return experiment.best, weights, runpy.run_path(str(space.with_name("train.py")))


def test_own_loop_example_exports_the_best_weights(tmp_path):
    best, weights, module = run_example("own_loop", tmp_path, 8)
    hidden = torch.relu(module["images"][1400:] @ weights["0.weight"].T + weights["0.bias"])
    loss = torch.nn.functional.cross_entropy(
        hidden @ weights["2.weight"].T + weights["2.bias"], module["labels"][1400:]
    )
    assert loss.item() == pytest.approx(best.score, rel=1e-4)
    assert best.score < 0.5


def test_lightning_example_exports_the_module_state(tmp_path):
    best, weights, module = run_example("lightning", tmp_path, 6)
    classifier = module["Classifier"](lr=0, dropout=0)
    classifier.load_state_dict(weights)
    images, labels = module["val_set"].dataset.tensors
    assert (classifier.layers(images).argmax(1) == labels).float().mean() > 0.9
    assert best.score > 0.9


def write_project(directory, source):
    (directory / "train.py").write_text(source)
    (directory / "space.yaml").write_text(
        "objective: train.py:train\nparams: {x: {uniform: [0, 1]}}\nsearch: {metric: count, mode: max, trials: 2}"
    )
    return "--space", directory / "space.yaml", "--out", directory / "out"


def test_wrong_signature_exits_before_any_trial(tmp_path):
    process = run_cli(*write_project(tmp_path, "def train(config, data): pass"), code=2, env=ONE_WORKER)
    assert "must take one argument" in process.stderr
    assert not (tmp_path / "out" / "experiment.json").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_count", [0, 1])
def test_function_sees_only_its_own_gpu(tmp_path, gpu_count):
    source = """
import torch

def train(trial):
    return {"count": torch.cuda.device_count(), "is_cuda": torch.zeros(1, device=trial.device).is_cuda}
"""
    run_cli(*write_project(tmp_path, source), "--gpus-per-trial", gpu_count, env=ONE_WORKER)
    rows = [row for trial in Experiment.open(tmp_path / "out").trials for row in trial.history]
    assert [(row["count"], row["is_cuda"]) for row in rows] == [(gpu_count, gpu_count)] * 2
