"""Optimizations that make a model faster and change nothing beyond rounding, each with a probe for whether it does."""

from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tune_harness.training.layout import preserve_dropout_masks, set_layout
from tune_harness.training.numeric_probe import NumericProbe
from tune_harness.training.pooling import find_relu_pool_blocks, pool_before_relu, unpool_gradients

_ONEDNN_BLOCK_SIZE = 16
_LAYOUT_TOLERANCE = 0.01
_BFLOAT16_TOLERANCE = 0.08
_MAX_DETAIL_ERROR = 0.75


@dataclass(frozen=True)
class Optimizations:
    """Which optimizations are enabled. Checkpoints store the field names."""

    channels_last: bool = False
    bfloat16: bool = False
    pool_first: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name, is_enabled in asdict(self).items() if is_enabled]

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def apply(self, model: nn.Module) -> None:
        """Prepare a newly built `model` for the enabled optimizations."""
        if not self.channels_last:
            set_layout(model, torch.contiguous_format)  # Batches arrive in the channels-last layout.
        for name in self.names:
            OPTIMIZATIONS[name].apply(model)

    def create_autocast(self, device: torch.device) -> torch.autocast:
        """Return the context of a training step's forward pass."""
        # A CUDA graph would capture a cached cast as a constant.
        return torch.autocast(device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False)


class Optimization(Protocol):
    """One way to run a model faster."""

    def probe(self, probe: NumericProbe) -> bool:
        """Return whether the optimization is valid for `probe.model`, which may be left with it applied if it is."""

    def apply(self, model: nn.Module) -> None:
        """Prepare a newly built `model` of the kind that was probed."""


class ChannelsLast:
    """Stores images and convolution weights with the channels as the innermost dimension."""

    def probe(self, probe: NumericProbe) -> bool:
        if probe.device.type == "cpu" and any(map(_has_onednn_overflow, probe.model.modules())):
            return False
        self.apply(probe.model)
        if probe.matches_reference(_LAYOUT_TOLERANCE):
            return True
        set_layout(probe.model, torch.contiguous_format)
        return False

    def apply(self, model: nn.Module) -> None:
        set_layout(model, torch.channels_last)
        preserve_dropout_masks(model)


class Bfloat16:
    """Runs the training step's forward pass under autocast."""

    def probe(self, probe: NumericProbe) -> bool:
        if any(map(_has_detail_below_bfloat16, probe.batch)):
            return False
        autocast = Optimizations(bfloat16=True).create_autocast(probe.device)
        self.apply(probe.model)
        return probe.matches_reference(_BFLOAT16_TOLERANCE, autocast)

    def apply(self, model: nn.Module) -> None:
        if all(parameter.is_cpu for parameter in model.parameters()):
            unpool_gradients(model)


class PoolFirst:
    """Pools before the ReLU. The data flow of `nn.Sequential` proves this exact, so no numbers are compared."""

    def probe(self, probe: NumericProbe) -> bool:
        return bool(find_relu_pool_blocks(probe.model))

    def apply(self, model: nn.Module) -> None:
        pool_before_relu(model)


OPTIMIZATIONS: dict[str, Optimization] = {
    "channels_last": ChannelsLast(),
    "bfloat16": Bfloat16(),
    "pool_first": PoolFirst(),
}
"""By the field names of `Optimizations`. Each is probed together with those accepted before it."""


def probe_optimizations(probe: NumericProbe, candidates: Optimizations) -> Optimizations:
    """Return the `candidates` that are valid for the model of `probe`, which is unfit for training afterwards."""
    probe.record_reference()
    return Optimizations(**{name: OPTIMIZATIONS[name].probe(probe) for name in candidates.names})


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _has_onednn_overflow(layer: nn.Module) -> bool:
    """Return whether `layer` writes past its buffer in the channels-last layout (oneDNN's issue 6035)."""
    if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        return False
    return max(layer.kernel_size) == 1 and max(layer.stride) > 1 and layer.weight.shape[1] < _ONEDNN_BLOCK_SIZE


def _has_detail_below_bfloat16(images: Any) -> bool:
    """Return whether rounding `images` masks their finest detail, which a model may only later learn to read."""
    if not isinstance(images, Tensor) or images.ndim != 4 or not images.is_floating_point():
        return False
    rounding_error = images.bfloat16().to(images.dtype) - images
    return bool(rounding_error.diff(n=2).norm() > _MAX_DETAIL_ERROR * images.diff(n=2).norm())
