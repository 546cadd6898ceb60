"""Scoring a model in float32. Validation, the test score and the `evaluate` command share this code."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from tune_harness.experiment.ranking import EpochMetrics
from tune_harness.seeds import seed_globals
from tune_harness.training.float32 import force_float32
from tune_harness.training.protocols import TaskProtocol


@contextmanager
def prepare_inference(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Put `model` in evaluation mode, seed the global generators, and compute in float32 without gradients."""
    model.eval()
    seed_globals(0, device)
    with torch.no_grad(), force_float32(device):
        yield


def evaluate_model(task: TaskProtocol, model: nn.Module, split: str, device: torch.device) -> dict[str, float | None]:
    """Score `model`, and leave it in evaluation mode.

    Args:
        task: Computes the metrics.
        model: The model to score.
        split: "val" or "test".
        device: The device that `model` is on.

    Returns:
        The task's metrics, with None for a value that is not finite.
    """
    with prepare_inference(model, device):
        metrics = task.evaluate(model, split)
    return {name: float(value) if math.isfinite(value) else None for name, value in metrics.items()}


def validate_model(task: TaskProtocol, model: nn.Module, device: torch.device) -> EpochMetrics:
    """Return the metrics of `model` on the validation split, each with the prefix `val_`."""
    return {f"val_{name}": value for name, value in evaluate_model(task, model, "val", device).items()}
