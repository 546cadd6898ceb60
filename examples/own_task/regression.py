"""A task of your own, on data that is not images: predict the last column of a table from the others.

python -m tune_harness --space examples/own_task/space.yaml
python -m tune_harness --space examples/own_task/space.yaml --data houses.csv
"""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field
from sklearn.datasets import make_friedman1
from torch import Tensor, nn
from torch.nn import functional

import tune_harness as th
from tune_harness.tasks import ArrayData, Batch, Context, DataRequest, EpochSeeds


def read_table(source: str) -> dict[str, np.ndarray]:
    if source == "friedman":
        features, target = make_friedman1(2000, noise=0.5, random_state=0)
        return {"features": features, "target": target}
    table = np.loadtxt(source, delimiter=",", skiprows=1, ndmin=2)
    return {"features": table[:, :-1], "target": table[:, -1]}


def make_model(features: int, width: int = 64) -> nn.Module:
    return nn.Sequential(
        nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1), nn.Flatten(0)
    )


class Regression(th.Task):
    metrics: ClassVar = {"rmse": "min", "mae": "min"}

    def __init__(self, context: Context, huber_delta: Annotated[float, Field(gt=0)] = 1.0) -> None:
        super().__init__(context)
        self.huber_delta = huber_delta

    @classmethod
    def open_data(cls, request: DataRequest) -> ArrayData:
        return request.arrays(read_table, standardise=["features", "target"])

    def model_hints(self) -> dict[str, int]:
        return {"features": self.context.data.shapes["features"][0]}

    def steps_per_epoch(self) -> int:
        return self.context.split("train").steps(self.context.config.batch_size)

    def batches(self, seeds: EpochSeeds) -> Iterable[Batch]:
        return self.context.split("train").shuffled(self.context.config.batch_size, seeds.order)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        features, target = batch
        return functional.huber_loss(model(features), target, delta=self.huber_delta)

    def evaluate(self, model: Any, split: str) -> dict[str, float]:
        """Return errors in the target's unit. They don't depend on `huber_delta`, so trials are comparable."""
        rows = self.context.split(split)
        errors = (model(rows["features"]) - rows["target"]) * self.context.data.standardisation["target"]["std"]
        return {"rmse": errors.square().mean().sqrt().item(), "mae": errors.abs().mean().item()}
