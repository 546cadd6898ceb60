"""The protocol that every task implements."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tune_harness.cache import Cache
from tune_harness.data import ImageData
from tune_harness.errors import InputError
from tune_harness.seeds import EpochSeeds
from tune_harness.space import Config
from tune_harness.tasks.request import Data, DataRequest
from tune_harness.training.protocols import Batch

Card = Mapping[str, Any]
"""The metadata that is stored as JSON beside an export: its config, metrics, classes and preprocessing."""

MODEL_HINTS_FILE = "model_hints.json"


@dataclass(frozen=True)
class Context:
    """The settings and resources of the trial that a task serves."""

    config: Config
    data: Any
    """The result of the task's `open_data`."""
    device: torch.device
    cache: Cache

    def split(self, name: str) -> Any:
        """Return the split with the `name` "train", "val" or "test", on the trial's device."""
        if name == "train" and isinstance(self.data, ImageData):
            return self.data.open_training_split(self.config.data.args, self.cache, self.device)
        return self.data.split(name, self.cache, self.device)


class Task(ABC):
    """Defines the data, the loss and the metrics of a search.

    One instance serves one trial. The keyword arguments of `__init__` are the task's keys in a space file.
    """

    metrics: ClassVar[Mapping[str, str]]
    """Whether each metric of `evaluate` is better at its "max" or its "min". The first is searched by default."""

    fast_paths: ClassVar[bool] = False
    """Whether `loss` only calls the model on a tuple of tensors, and may do so in bfloat16 and in a CUDA graph."""

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def steps_per_epoch(self) -> int:
        """Return the number of batches that `batches` yields."""

    @abstractmethod
    def batches(self, seeds: EpochSeeds) -> Iterable[Batch]:
        """Return one epoch's batches, on the trial's device.

        Args:
            seeds: The epoch's seeds. The same seeds must give the same batches.
        """

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> Tensor:
        """Return the mean training loss over a batch, as a tensor with one value.

        Args:
            model: The trial's model.
            batch: An item of `batches`.
        """

    @abstractmethod
    def evaluate(self, model: Any, split: str) -> Mapping[str, float]:
        """Return the value of each of `metrics`.

        Args:
            model: The trial's model, in evaluation mode and with gradients disabled.
            split: "val" or "test".
        """

    @classmethod
    def open_data(cls, request: DataRequest) -> Data:
        """Open the data that becomes `context.data`. This is called once for a search, on the driver.

        Args:
            request: The space's `data` section, with methods that read images or arrays.
        """
        return request.images()

    def compute_loss_inputs(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the outputs and the targets for the space's `loss`, which only a task with this method accepts.

        Args:
            model: The trial's model.
            batch: An item of `batches`.
        """
        raise NotImplementedError

    def get_metric_modes(self) -> Mapping[str, str]:
        """Return `metrics`, together with any metrics that depend on the data."""
        return self.metrics

    def model_hints(self) -> Mapping[str, Any]:
        """Return JSON values that the model's factory receives if its signature names them."""
        return {}

    def get_example_batch(self) -> Batch:
        """Return a small batch for the checks before training."""
        return next(iter(self.batches(EpochSeeds(0, 0))))

    def probe(self, model: Any) -> Tensor:
        """Run `model` once and return the result. The last layer that the result depends on is the `head`."""
        return self.loss(model, self.get_example_batch())

    def artifacts(self, model: Any) -> Mapping[str, bytes]:
        """Return files to store in each checkpoint, by name. The default is the hints, which may vary by trial."""
        return {MODEL_HINTS_FILE: json.dumps(dict(self.model_hints())).encode()}

    @classmethod
    def deploy(cls, model: nn.Module, card: Card) -> nn.Module:
        """Return the module that `tune_harness.load` gives for the trained `model` with the metadata `card`."""
        return model

    @classmethod
    def traceable(cls, model: nn.Module, card: Card) -> tuple[nn.Module, Tensor]:
        """Prepare the export to `.onnx` or `.pt2`.

        Args:
            model: The trained model.
            card: Its metadata.

        Returns:
            The model with its preprocessing, and an example input.

        Raises:
            InputError: The task does not support these formats.
        """
        raise InputError(f"The task {cls.__name__} has no traceable(), so it exports only .pt, .h5 and .safetensors.")
