"""Comparing a model's numbers on one batch with those that it computes in plain float32.

Rounding errors grow gradually from layer to layer in an ordinary network, by more in a deep one. Where a model
subtracts nearly equal values, as a high-pass filter does, or reads another memory layout, the error jumps. The probe
rejects such a jump at the input or output of any convolution, matrix product or norm, in either mode.
"""

import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tune_harness.models.probing import disable_compiler, preserve_state, set_mode, unfreeze_parameters
from tune_harness.seeds import seed_globals
from tune_harness.training.float32 import force_float32
from tune_harness.training.protocols import Batch

_RECORDED_FUNCTIONS = re.compile(r"conv(_transpose)?\dd|linear|_*r?matmul_*|(batch|layer|group|instance|rms)_norm")
_DROPOUT_FUNCTIONS = re.compile(r"(feature_)?(alpha_)?dropout(\dd)?")
_MAX_SAMPLE_SIZE = 8192
_MAX_ERROR_GROWTH = 4
"""The factor by which a tensor's relative error may exceed the largest one before it."""
_MIN_GRADIENT_COSINE = 0.9


@dataclass(frozen=True)
class _Trace:
    activations: list[Tensor]
    gradients: list[Tensor]
    is_random: bool


class NumericProbe:
    """Runs a model that is used for nothing else. The first comparison needs `record_reference` before it."""

    def __init__(self, model: nn.Module, compute_loss: Callable[[Any, Batch], Tensor], batch: Batch) -> None:
        self.model = model
        self.batch = batch
        self._compute_loss = compute_loss
        self._references: dict[bool, _Trace] = {}

    @cached_property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def record_reference(self) -> None:
        """Run the unmodified model. A mode in which it raises is not compared, and training reports the error."""
        for training in (False, True):
            with suppress(Exception):
                self._references[training] = self._trace(training, None, skip_randomness=False)

    def matches_reference(self, tolerance: float, autocast: torch.autocast | None = None) -> bool:
        """Return whether the model in its current state runs, and computes the reference's numbers.

        Args:
            tolerance: The relative error that any activation may have.
            autocast: The context of the forward pass, if any. Without one, random draws must match too.
        """
        try:
            for training, reference in self._references.items():
                # The values that a generator gives may depend on the dtype.
                skip_randomness = autocast is not None and reference.is_random
                expected = self._trace(training, None, skip_randomness) if skip_randomness else reference
                actual = self._trace(training, autocast, skip_randomness)
                if _has_error_jump(actual, expected, tolerance) or not _has_similar_gradients(actual, expected):
                    return False
        except Exception:
            return False
        return bool(self._references)

    def _trace(self, training: bool, autocast: torch.autocast | None, skip_randomness: bool) -> _Trace:
        """Record the activations, and in evaluation mode the gradients, whose rounding batch statistics amplify."""
        model = self.model
        model.zero_grad()
        seed_globals(0, self.device)
        batch = [item.clone() if isinstance(item, Tensor) else item for item in self.batch]
        recorder = _ActivationRecorder(self.device, skip_randomness)
        with set_mode(model, training=training), preserve_state(model), force_float32(self.device), disable_compiler():
            if training:
                with autocast or nullcontext(), recorder:
                    loss = self._compute_loss(model, batch)
            else:
                # The layers that evaluation uses may be frozen copies.
                with unfreeze_parameters(model):
                    for layer in model.modules():
                        if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode.
                            layer.training = True
                            layer.dropout = 0.0
                    with autocast or nullcontext(), recorder:
                        loss = self._compute_loss(model, batch)
                    if loss.requires_grad:
                        loss.backward()
            recorder.record(loss)
        gradients = [_sample_values(item.grad.to_dense()) for item in model.parameters() if item.grad is not None]
        return _Trace(recorder.activations, gradients, recorder.has_drawn_random_numbers())


class _ActivationRecorder(TorchFunctionMode):
    """Records activations. With `skip_randomness` it disables dropout, and stops at the first other random draw."""

    def __init__(self, device: torch.device, skip_randomness: bool) -> None:
        self.activations: list[Tensor] = []
        self._skip_randomness = skip_randomness
        self._get_random_state = torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state
        self._initial_random_state = self._get_random_state()

    def has_drawn_random_numbers(self) -> bool:
        return not torch.equal(self._get_random_state(), self._initial_random_state)

    def record(self, value: object) -> None:
        if isinstance(value, Tensor) and not (self._skip_randomness and self.has_drawn_random_numbers()):
            self.activations.append(_sample_values(value.to_dense()))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if self._skip_randomness and args and _DROPOUT_FUNCTIONS.fullmatch(name):
            return args[0]
        result = func(*args, **(kwargs or {}))
        if args and _RECORDED_FUNCTIONS.fullmatch(name):
            self.record(args[0])
            self.record(result)
        return result


def _sample_values(tensor: Tensor) -> Tensor:
    """Return a copy of at most `_MAX_SAMPLE_SIZE` values, from positions that do not depend on the layout."""
    count = tensor.numel()
    indices = torch.arange(min(count, _MAX_SAMPLE_SIZE), device=tensor.device)
    if count > _MAX_SAMPLE_SIZE:
        indices = indices * (2**31 - 1) % count  # The factor is prime, so the positions are distinct.
    return tensor.detach().take(indices).double()


def _has_error_jump(trace: _Trace, reference: _Trace, tolerance: float) -> bool:
    limit = tolerance
    for actual, expected in zip(trace.activations, reference.activations, strict=True):
        if torch.equal(actual, expected):
            continue
        error = ((actual - expected).norm() / expected.norm()).item()
        if not error <= limit:
            return True
        limit = max(limit, error * _MAX_ERROR_GROWTH)
    return False


def _has_similar_gradients(trace: _Trace, reference: _Trace) -> bool:
    cosines = [
        torch.cosine_similarity(actual, expected, dim=0, eps=1e-300)
        for actual, expected in zip(trace.gradients, reference.gradients, strict=True)
        if expected.any()
    ]
    return not cosines or bool(torch.stack(cosines).mean() > _MIN_GRADIENT_COSINE)
