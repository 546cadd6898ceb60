"""The weight and gradient norms of past epochs, thinned so that a checkpoint does not grow with the epoch count."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tune_harness.experiment.checkpoints import Files
from tune_harness.training import checkpoint
from tune_harness.training.norms import gradient_norms, weight_norms

MAX_EPOCH_COUNT = 64


@dataclass(frozen=True)
class EpochNorms:
    """The L2 norm of each parameter and of its gradient at the end of one epoch, by parameter name."""

    epoch: int
    """Counted from 1."""
    weights: dict[str, float]
    gradients: dict[str, float]
    """Of the parameters that had a gradient in the epoch's last step."""


class NormHistory:
    """Keeps the first epoch, the latest, and the multiples of a power of two: at most `MAX_EPOCH_COUNT` in all."""

    def __init__(self) -> None:
        self.entries: list[EpochNorms] = []

    def record(self, epoch: int, model: nn.Module) -> None:
        """Append the current norms of `model` as those of `epoch`, and thin the history."""
        stride = 1
        while epoch // stride + 2 > MAX_EPOCH_COUNT:
            stride *= 2
        self.entries = [entry for entry in self.entries if entry.epoch == 1 or entry.epoch % stride == 0]
        self.entries.append(EpochNorms(epoch, weight_norms(model).layers, gradient_norms(model).layers))

    def state_dict(self) -> dict[str, Any]:
        """Return the names once, and the norms as an (epochs, 2, names) tensor with NaN for a missing norm."""
        names = list(dict.fromkeys(name for entry in self.entries for name in entry.weights))
        values = [
            [[norms.get(name, math.nan) for name in names] for norms in (entry.weights, entry.gradients)]
            for entry in self.entries
        ]
        epochs = [entry.epoch for entry in self.entries]
        return {"names": names, "epochs": epochs, "values": torch.tensor(values, dtype=torch.float32)}

    def load_state_dict(self, state: dict[str, Any] | str) -> None:
        """Restore the result of `state_dict`, or the JSON list with one item for each epoch that format 1 stores."""
        if isinstance(state, str):
            self.entries = [EpochNorms(epoch, **norms) for epoch, norms in enumerate(json.loads(state), 1)]
            return
        self.entries = [
            EpochNorms(epoch, _map_names(state["names"], weights), _map_names(state["names"], gradients))
            for epoch, (weights, gradients) in zip(state["epochs"], state["values"].tolist(), strict=True)
        ]


def read_norm_history(files: Files) -> list[EpochNorms]:
    """Read the norms that a checkpoint of any format holds.

    Args:
        files: The checkpoint's files, by name.

    Returns:
        The norms in the order of their epochs. A long training has gaps between them.
    """
    history = NormHistory()
    history.load_state_dict(checkpoint.deserialize_file(files, checkpoint.STATE_FILE)["norms"])
    return history.entries


def _map_names(names: list[str], norms: list[float]) -> dict[str, float]:
    return {name: norm for name, norm in zip(names, norms, strict=True) if not math.isnan(norm)}
