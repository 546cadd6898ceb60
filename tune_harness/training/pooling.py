"""Two exact optimizations of max pooling, which is a quarter of a small convnet's step on a CPU.

Each replaces the `forward` of one built-in module with an equivalent function. The module tree stays as the user
built it, so code that iterates over, slices or indexes a `Sequential` sees the original layers in their order.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from tune_harness.training.forward_replacement import ReplacementForward, find_plain_modules, replace_forward

# These layers return a new tensor and keep no reference to it, so an in-place change of that tensor is invisible.
_ALLOCATING_LAYERS = (nn.Conv2d, nn.BatchNorm2d, nn.GroupNorm)


def find_relu_pool_blocks(model: nn.Module) -> list[nn.Sequential]:
    """Return the plain `Sequential` modules of `model` in which a ReLU's output goes only into max pooling."""
    return [block for block in find_plain_modules(model, nn.Sequential) if _find_relu_pool_indices(list(block))]


def pool_before_relu(model: nn.Module) -> None:
    """Compute `relu(max(x))` for `max(relu(x))`. Values and gradients are equal, and the ReLU has fewer inputs."""
    replace_forward(find_relu_pool_blocks(model), _run_block)


def unpool_gradients(model: nn.Module) -> None:
    """Scatter the gradients of non-overlapping windows. PyTorch adds them, which in bfloat16 is slow on a CPU."""
    layers = [layer for layer in find_plain_modules(model, nn.MaxPool2d) if _is_tiled(layer)]
    replace_forward(layers, _run_tiled_pool)


def _run_block(block: nn.Sequential, features: Any) -> Any:
    # The pairs are found at each call, because a model may add hooks or replace layers while it trains.
    layers = list(block)
    for index in _find_relu_pool_indices(layers):
        layers[index], layers[index + 1] = layers[index + 1], layers[index]
    for layer in layers:
        features = layer(features)
    return features


def _find_relu_pool_indices(layers: list[Any]) -> list[int]:
    """Return the index of each ReLU that precedes max pooling, where no other code can observe its input or output."""
    indices = []
    for index, relu in enumerate(layers[:-1]):
        if type(relu) is not nn.ReLU:
            continue
        pool = layers[index + 1]
        if type(pool) is not nn.MaxPool2d or pool.return_indices or _is_customized(relu) or _is_customized(pool):
            continue
        previous = layers[index - 1] if index else None
        if not relu.inplace or (type(previous) in _ALLOCATING_LAYERS and not _is_customized(previous)):
            indices.append(index)
    return indices


def _is_customized(layer: Any) -> bool:
    """Return whether calling `layer` runs a hook, or a `forward` that the user assigned."""
    if "forward" in vars(layer) and not isinstance(layer.forward, ReplacementForward):
        return True
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return bool(has_hooks or module_hooks._has_any_global_hook())


def _is_tiled(layer: nn.MaxPool2d) -> bool:
    if layer.padding or layer.ceil_mode or layer.return_indices:
        return False
    return layer.kernel_size == layer.stride and layer.dilation == 1


def _run_tiled_pool(layer: nn.MaxPool2d, images: Tensor) -> Tensor:
    is_faster = images.is_cpu and images.dtype == torch.bfloat16 and images.ndim == 4 and images.requires_grad
    is_supported = not (torch.compiler.is_compiling() or torch.are_deterministic_algorithms_enabled())
    if is_faster and is_supported and _is_tiled(layer):
        return _TiledMaxPool.apply(images, layer.kernel_size)
    return nn.MaxPool2d.forward(layer, images)


class _TiledMaxPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, window: Any) -> Tensor:
        pooled, indices = nn.functional.max_pool2d_with_indices(images, window)
        context.save_for_backward(indices)
        context.size = images.shape[2:]
        return pooled

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (indices,) = context.saved_tensors
        if not indices.is_contiguous():
            gradient = gradient.contiguous(memory_format=torch.channels_last)
        return torch.ops.aten.max_unpool2d(gradient, indices, context.size), None
