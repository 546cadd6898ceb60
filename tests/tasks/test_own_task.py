import numpy as np
import pytest
import torch

from tests.tasks.spaces import REGRESSION
from tune_harness.tasks import EpochSeeds

MINIMAL_TASK_SOURCE = """
import torch
from torch.nn.functional import cross_entropy

class Bare:
    metrics = {"error": "min"}

    def __init__(self, context, size: int = 100):
        self.context, self.size = context, size

    def steps_per_epoch(self):
        return self.context.split("train").steps(self.size)

    def batches(self, seeds):
        augment = self.context.config.data.augment
        return self.context.split("train").train_batches(self.size, augment, order_seed=seeds.order, augment_seed=0)

    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    def evaluate(self, model, split):
        images, labels = next(self.context.split(split).parts["digits"].batches(1000))
        return {"error": (model(images).argmax(1) != labels).float().mean()}

def linear():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
"""


def write_table(path, rows):
    np.savetxt(path, rows, delimiter=",", header="a,b,target")
    return str(path)


def test_task_requires_only_metrics_and_four_methods(tmp_path, create_trainer, run_launch_checks):
    (file := tmp_path / "bare.py").write_text(MINIMAL_TASK_SOURCE)
    space = {"task": {"name": f"{file}:Bare", "size": 50}, "data": "digits", "model": f"{file}:linear"}
    objective, trainer = run_launch_checks(space).objective, create_trainer(space)
    assert (objective.metric, objective.mode, trainer.steps) == ("val_error", "min", 1257 // 50)
    assert trainer.train_until().row["val_error"] < 0.2


def test_arrays_split_duplicates_together_and_standardize_by_training_rows(tmp_path, create_trainer):
    rows = np.random.default_rng(0).normal(50, 10, size=(100, 3))
    task = create_trainer(REGRESSION | {"data": write_table(tmp_path / "twice.csv", np.vstack([rows, rows]))}).task
    targets = [task.context.split(split)["target"] for split in ("train", "val", "test")]
    assert list(map(len, targets)) == [140, 30, 30]
    assert sum(len(values.unique()) for values in targets) == 100
    assert (targets[0].mean().item(), targets[0].std(correction=0).item()) == pytest.approx((0, 1), abs=1e-6)
    scale = task.context.data.get_preprocessing()["standardise"]["target"]
    restored = torch.cat(targets).unique() * scale["std"] + scale["mean"]
    np.testing.assert_allclose(restored, np.sort(rows[:, 2]), rtol=1e-5)


def test_epoch_has_unique_rows_in_seeded_order(create_trainer):
    task = create_trainer(REGRESSION).task
    first, again, other = (torch.cat([batch[1] for batch in task.batches(EpochSeeds(seed, 0))]) for seed in (1, 1, 2))
    assert len(first.unique()) == len(first) == 1400 // 64 * 64
    assert torch.equal(first, again) and not torch.equal(first, other)
