"""A model's parameter count, and the norms of its weights and gradients."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Norms:
    layers: dict[str, float]
    """The L2 norm of each parameter, by its name."""

    @property
    def sum(self) -> float:
        return math.fsum(self.layers.values())

    @property
    def total(self) -> float:
        """The one L2 norm over all of them, which is what clipping limits."""
        return math.hypot(*self.layers.values())


def count_parameters(model: nn.Module, *, trainable_only: bool = False) -> int:
    """Return the number of values in the parameters of `model`, or with `trainable_only` in those not frozen."""
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad or not trainable_only)


def weight_norms(model: nn.Module) -> Norms:
    """Return the L2 norm of each parameter of `model`."""
    return _compute_norms(model.named_parameters())


def gradient_norms(model: nn.Module) -> Norms:
    """Return the L2 norm of the gradient of each parameter of `model` that has one."""
    return _compute_norms((name, item.grad) for name, item in model.named_parameters() if item.grad is not None)


def _compute_norms(named_tensors: Iterable[tuple[str, Tensor]]) -> Norms:
    norms = {name: torch.linalg.vector_norm(tensor.detach().to_dense()).float() for name, tensor in named_tensors}
    if not norms:
        return Norms({})
    # One transfer from the device for all of them.
    return Norms(dict(zip(norms, torch.stack(list(norms.values())).tolist(), strict=True)))
