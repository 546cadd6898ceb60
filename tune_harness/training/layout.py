"""The memory layout of a model's weights and of its input images."""

from typing import Any

import torch
from torch import Tensor, nn

from tune_harness.training.forward_replacement import find_plain_modules, replace_forward


def convert_layout(value: Any, layout: torch.memory_format) -> Any:
    """Return `value` in `layout` if it is a 4-dimensional tensor, and unchanged otherwise."""
    if isinstance(value, Tensor) and value.ndim == 4:
        # Not `contiguous`, which leaves the strides of one-channel images unchanged.
        return value.to(memory_format=layout)
    return value


def set_layout(model: nn.Module, layout: torch.memory_format) -> None:
    """Convert the weights of `model` to `layout`, and from now on the images that it is called with."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = convert_layout(tensor.data, layout)
    if not hasattr(model, "_input_layout") and not isinstance(model, torch.jit.ScriptModule):
        model.register_forward_pre_hook(_convert_inputs)
    vars(model)["_input_layout"] = layout


def preserve_dropout_masks(model: nn.Module) -> None:
    """Make the `Dropout` layers of `model` draw the masks of the contiguous layout. PyTorch fills in memory order."""
    replace_forward(find_plain_modules(model, nn.Dropout), _run_dropout)


def _run_dropout(layer: nn.Dropout, features: Tensor) -> Tensor:
    is_active = layer.training and layer.p and not layer.inplace
    if is_active and not features.is_contiguous() and features.is_contiguous(memory_format=torch.channels_last):
        return convert_layout(nn.Dropout.forward(layer, features.contiguous()), torch.channels_last)
    return nn.Dropout.forward(layer, features)


def _convert_inputs(model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(convert_layout(value, vars(model)["_input_layout"]) for value in inputs)
