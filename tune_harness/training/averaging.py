"""A trainer hook that scores the mean of the weights over the second half of an epoch.

At a high learning rate the weights oscillate around the point to which they converge once it decays. Their mean lies
near that point, so its score predicts a trial's final score, which the pruner uses.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from tune_harness.experiment.ranking import EpochMetrics
from tune_harness.models.probing import preserve_state
from tune_harness.seeds import EpochSeeds
from tune_harness.training.evaluation import validate_model
from tune_harness.training.loop import Trainer

_SAMPLE_COUNT = 16
REFRESH_BATCH_COUNT = 4
"""The number of batches from which the batch norm statistics of the averaged weights are estimated."""


class WeightAveragingHook:
    """A `TrainerHook` that returns the validation metrics of the averaged weights in `epochs`, counted from 1."""

    def __init__(self, epochs: Collection[int]) -> None:
        self._epochs = epochs
        self._sampled_steps = range(0)
        self._means: list[Tensor] = []
        self._sample_count = 0

    def on_epoch_start(self, trainer: Trainer, state: Mapping[str, Any] | None) -> None:
        if trainer.epoch + 1 not in self._epochs:
            self._sampled_steps = range(0)
            return
        stride = max(1, trainer.steps // (2 * _SAMPLE_COUNT))
        self._sampled_steps = range(trainer.steps, trainer.steps // 2, -stride)
        state = state or {"mean": [], "count": 0}
        self._means = [tensor.to(trainer.device) for tensor in state["mean"]]
        self._sample_count = state["count"]

    def on_step_end(self, trainer: Trainer) -> None:
        if trainer.steps_done not in self._sampled_steps:
            return
        self._sample_count += 1
        weights = [parameter.detach() for parameter in trainer.step.parameters]
        if self._means:
            torch._foreach_lerp_(self._means, weights, 1 / self._sample_count)
        else:
            self._means = [tensor.clone() for tensor in weights]

    def on_epoch_end(self, trainer: Trainer) -> EpochMetrics | None:
        if not self._sampled_steps:
            return None
        with _swap_weights(trainer.model, trainer.step.parameters, self._means):
            self._means = []
            _refresh_batch_norms(trainer)
            return validate_model(trainer.task, trainer.model, trainer.device)

    def state_dict(self) -> dict[str, Any] | None:
        if not self._sampled_steps:
            return None
        return {"mean": self._means, "count": self._sample_count}


def find_training_batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    """Return the batch norm layers of `model` that currently update their running statistics."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm))
    return [layer for layer in layers if layer.training and layer.track_running_stats]


@contextmanager
def _swap_weights(model: nn.Module, parameters: list[nn.Parameter], values: list[Tensor]) -> Iterator[None]:
    """Give `parameters` the `values` temporarily. In place, because a CUDA graph refers to them by their addresses."""
    # Frozen parameters are restored too: a forward pass in training mode may update a moving average.
    with preserve_state(model, model.parameters()):
        for parameter, value in zip(parameters, values, strict=True):
            parameter.detach().copy_(value)
        yield


def _refresh_batch_norms(trainer: Trainer) -> None:
    """Estimate the running statistics anew for the current weights."""
    trainer.set_training_mode()
    layers = find_training_batch_norms(trainer.model)
    if not layers:
        return
    momentums = [layer.momentum for layer in layers]
    batches = trainer.task.batches(EpochSeeds.for_epoch(trainer.config.seed, -1))
    for batch_count, batch in enumerate(islice(batches, REFRESH_BATCH_COUNT), 1):
        for layer in layers:
            layer.momentum = 1 / batch_count
        with torch.no_grad(), trainer.step.optimizations.create_autocast(trainer.device):
            trainer.task.loss(trainer.model, batch)
    for layer, momentum in zip(layers, momentums, strict=True):
        layer.momentum = momentum
