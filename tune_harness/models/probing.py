"""Running a model to inspect it, without changing its state."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn


@contextmanager
def set_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Put `model` in training or evaluation mode, and restore the mode of each layer afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training


@contextmanager
def preserve_state(model: nn.Module, parameters: Iterable[Tensor] = ()) -> Iterator[None]:
    """Restore the buffers and the number attributes of `model`, and the values of `parameters`, afterwards."""
    attributes: list[tuple[nn.Module, str, Tensor | float]] = []
    for module in model.modules():
        attributes += [(module, name, buffer) for name, buffer in module.named_buffers(recurse=False)]
        attributes += [(module, name, value) for name, value in vars(module).items() if isinstance(value, int | float)]
    contents = [(tensor, tensor.detach().clone()) for tensor in (*model.buffers(), *parameters)]
    try:
        yield
    finally:
        for tensor, content in contents:
            if not torch.equal(tensor, content):  # An expanded buffer cannot be written to.
                tensor.detach().copy_(content)
        for module, name, value in attributes:
            if getattr(module, name, None) is not value:
                setattr(module, name, value)


@contextmanager
def unfreeze_parameters(model: nn.Module) -> Iterator[None]:
    """Make the frozen floating-point parameters of `model` part of the autograd graph, temporarily."""
    frozen = [item for item in model.parameters() if item.is_floating_point() and not item.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def disable_compiler() -> AbstractContextManager[object]:
    """Run compiled models eagerly, because a compiled model is one opaque operation. This imports no compiler."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def run_blank_image(model: nn.Module, channels: int, size: tuple[int, int]) -> None:
    """Call `model` in evaluation mode on a batch of all-zero images with `channels` channels and the given `size`."""
    with set_mode(model, training=False), torch.no_grad():
        model(torch.zeros(2, channels, *size))
