"""Trials that share one of Ray's logical GPUs, and train on the CPU."""

import pytest

import tune_harness as th
from tests.forked import run_forked_cli

pytestmark = pytest.mark.slow

FUNCTION = """
import ray, torch

def train(trial):
    fraction = ray.util.get_current_placement_group().bundle_specs[0]["GPU"]
    if fraction < trial.params["required_fraction"]:
        raise torch.OutOfMemoryError("out of memory")
    return {"fraction": fraction}
"""
SPACE = """
objective: train.py:train
params: {required_fraction: {grid: [0.5, 1, 2, 0.25]}}
device: cpu
search: {metric: fraction, mode: max}
"""


def test_out_of_memory_increases_only_that_trials_gpu_fraction(tmp_path):
    (tmp_path / "train.py").write_text(FUNCTION)
    (tmp_path / "space.yaml").write_text(SPACE)
    env = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 1}'}
    run_forked_cli("--space", "space.yaml", "--gpus-per-trial", 0.5, "--out", "run", cwd=tmp_path, env=env)
    trials = th.Experiment.open(tmp_path / "run").trials
    assert [trial.state for trial in trials] == ["completed", "completed", "failed", "completed"]
    assert [[row["fraction"] for row in trial.history] for trial in trials] == [[0.5], [1], [], [0.5]]
    assert "OutOfMemoryError" in trials[2].error
