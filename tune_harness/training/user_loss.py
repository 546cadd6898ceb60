"""The training loss that `loss.name` refers to. Validation never uses it, so that trials stay comparable."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tune_harness.training.arguments import bind_arguments
from tune_harness.usercode import get_signature
from tune_harness.weights import TaskStateTracker


class UserLoss:
    """Computes the loss in float32 or wider, and exposes its state.

    Args:
        target: A function or an object that takes `(outputs, targets)`, or a class or a function that returns one.
        args: The values of `loss.args`.
        hints: The task's model hints, which `target` gets if its signature names them.
        device: The device of the outputs.
    """

    def __init__(
        self, target: Callable[..., Any], args: Mapping[str, Any], hints: Mapping[str, Any], device: torch.device
    ) -> None:
        if isinstance(target, nn.Module):
            target = copy.deepcopy(target)
        self._function: Callable[..., Any] = bind_arguments(target, args, hints)
        if isinstance(target, type) or not _has_unbound_parameter(self._function):
            target = self._function = self._function()
        self._module = target.to(device).train() if isinstance(target, nn.Module) else nn.Module()
        self._attributes = TaskStateTracker(target)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(outputs.device.type, enabled=False):
            loss: Tensor = self._function(outputs.to(torch.promote_types(outputs.dtype, torch.float32)), targets)
        return loss

    def get_parameters(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters, under names that no parameter of a model has."""
        return {f".loss.{name}": value for name, value in self._module.named_parameters() if value.requires_grad}

    def state_dict(self) -> dict[str, Any]:
        return {"module": self._module.state_dict(), "attributes": self._attributes.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._module.load_state_dict(state["module"])
        self._attributes.load_state_dict(state["attributes"])


def _has_unbound_parameter(function: Callable[..., Any]) -> bool:
    """Return whether `function` has a parameter that is still unbound. Otherwise it is a factory."""
    parameters = get_signature(function).parameters.values()
    return any(item.default is item.empty and item.kind is not item.VAR_KEYWORD for item in parameters)
