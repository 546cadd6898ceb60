"""One training step: forward, backward, clipping and the update."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tune_harness.space import Config
from tune_harness.training.clipping import clip_global_norm
from tune_harness.training.layout import set_layout
from tune_harness.training.optimizations import Optimizations
from tune_harness.training.optimizer import Optimizer
from tune_harness.training.protocols import Batch


class TrainStep:
    """Trains a model, to which `optimizations` have been applied, on one batch for each call."""

    def __init__(
        self,
        model: nn.Module,
        compute_loss: Callable[[Any, Batch], Tensor],
        optimizer: Optimizer,
        config: Config,
        optimizations: Optimizations,
        device: torch.device,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.optimizations = optimizations
        self.device = device
        # In the model's order, which fixes the rounding of the gradient norm.
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._compute_loss = compute_loss
        self._config = config
        self._forward = torch.compile(model, dynamic=False) if config.compile else model
        self._autocast = optimizations.create_autocast(device)
        self._has_sparse_gradients = any(getattr(layer, "sparse", False) is True for layer in model.modules())

    def __call__(self, batch: Batch, learning_rates: Sequence[Any]) -> Tensor:
        """Train on `batch`, and return its loss on the device."""
        if not self.parameters:  # A frozen model cannot be trained, but its score is a valid baseline.
            return self._compute_loss(self.model, batch)
        self.optimizer.zero_grad()
        loss = self._compute_gradients(batch)
        if self._has_sparse_gradients:
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to_dense()
        if self._config.clip_norm:
            clip_global_norm(self.parameters, self._config.clip_norm)
        self.optimizer.step(learning_rates)
        return loss

    def set_optimizations(self, optimizations: Optimizations) -> None:
        """Switch to the precision and the layout of `optimizations`."""
        self.optimizations = optimizations
        self._autocast = optimizations.create_autocast(self.device)
        set_layout(self.model, optimizations.layout)
        self.optimizer.set_layout(optimizations.layout)

    def _compute_gradients(self, batch: Batch) -> Tensor:
        max_size = self._config.micro_batch_size
        if max_size is None or max_size >= len(batch[0]):
            return self._accumulate_gradients(batch, 1.0)
        # The sizes differ by at most one, so that batch norm gets no remainder of a single sample.
        micro_batches = zip(*(tensor.tensor_split(math.ceil(len(tensor) / max_size)) for tensor in batch), strict=True)
        losses = [self._accumulate_gradients(part, len(part[0]) / len(batch[0])) for part in micro_batches]
        return torch.stack(losses).sum()

    def _accumulate_gradients(self, batch: Batch, weight: float) -> Tensor:
        with self._autocast:
            loss = self._compute_loss(self._forward, batch)
        if weight != 1:
            loss = loss * weight
        loss.backward()
        return loss.detach()
