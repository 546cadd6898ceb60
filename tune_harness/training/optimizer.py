"""The registry of optimizers, and SGD, Adam and AdamW on PyTorch's fused kernels.

The built-in ones call the functions of `torch.optim` and not its classes, which import the compiler (a second for each
worker) and add a fifth to a small model's step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from tune_harness.space.schema import OptimizerSpec
from tune_harness.training.layout import convert_layout
from tune_harness.training.weight_decay import find_decayed_names

ParameterState = dict[str, Tensor]


@dataclass(frozen=True)
class ParameterGroup:
    """Trainable parameters that share a learning rate and a weight decay."""

    parameters: dict[str, nn.Parameter]
    rate_index: int
    """The index of the group's learning rate in the argument of `Optimizer.step`."""
    weight_decay: float


class Optimizer(Protocol):
    """What the training step requires of an optimizer."""

    is_capturable: bool
    """Whether a CUDA graph can replay `step`, with the learning rates as tensors on the GPU."""

    def zero_grad(self) -> None:
        """Set the gradient of each parameter to None."""

    def step(self, learning_rates: Sequence[Any]) -> None:
        """Update the parameters that have a gradient, with one of `learning_rates` for each `rate_index`."""

    def set_layout(self, layout: torch.memory_format) -> None:
        """Convert the state to `layout`, to which the parameters have been converted."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state. A trial with other hyperparameters that restores it trains with its own."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the part of `state` that fits. It may be that of another optimizer or other frozen groups."""


class FusedOptimizer(ABC):
    """An `Optimizer` that keeps its state by parameter name and updates each group in one call."""

    is_capturable = True

    def __init__(self, groups: Sequence[ParameterGroup], spec: OptimizerSpec) -> None:
        self._groups = groups
        self._spec = spec
        named_parameters = {name: parameter for group in groups for name, parameter in group.parameters.items()}
        self._parameters = list(named_parameters.values())
        self._is_fused = all(parameter.dtype == torch.float32 for parameter in self._parameters)
        self._states = {name: self._create_state(parameter) for name, parameter in named_parameters.items()}

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self, learning_rates: Sequence[Any]) -> None:
        with torch.no_grad():
            for group in self._groups:
                names = [name for name, parameter in group.parameters.items() if parameter.grad is not None]
                if not names:
                    continue
                parameters = [group.parameters[name] for name in names]
                self._update(
                    parameters,
                    [parameter.grad for parameter in parameters],
                    [self._states[name] for name in names],
                    lr=learning_rates[group.rate_index],
                    weight_decay=group.weight_decay,
                    fused=self._is_fused,
                    maximize=False,
                )

    def set_layout(self, layout: torch.memory_format) -> None:
        # Fused kernels read a parameter and its state in the same order.
        for state in self._states.values():
            state.update({key: convert_layout(tensor, layout) for key, tensor in state.items()})

    def state_dict(self) -> dict[str, Any]:
        return self._states

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter_state in self._states.items():
            for key in parameter_state.keys() & state.get(name, {}).keys():
                parameter_state[key].copy_(state[name][key])

    @abstractmethod
    def _create_state(self, parameter: Tensor) -> ParameterState:
        """Return the initial state of `parameter`. Checkpoints store its keys."""

    @abstractmethod
    def _update(
        self, parameters: list[Any], gradients: list[Any], states: list[ParameterState], **options: Any
    ) -> None:
        """Call the update function of `torch.optim` with `options`."""


class Sgd(FusedOptimizer):
    def _create_state(self, parameter: Tensor) -> ParameterState:
        return {"momentum": torch.zeros_like(parameter)}

    def _update(
        self, parameters: list[Any], gradients: list[Any], states: list[ParameterState], **options: Any
    ) -> None:
        momentum = self._spec.momentum
        nesterov = self._spec.nesterov and momentum > 0
        buffers: list[Any] = [state["momentum"] for state in states]
        sgd(parameters, gradients, buffers, momentum=momentum, dampening=0.0, nesterov=nesterov, **options)


class Adam(FusedOptimizer):
    def __init__(self, groups: Sequence[ParameterGroup], spec: OptimizerSpec, *, is_decoupled: bool) -> None:
        """With `is_decoupled`, weight decay is that of AdamW."""
        super().__init__(groups, spec)
        self._is_decoupled = is_decoupled

    def _create_state(self, parameter: Tensor) -> ParameterState:
        step = torch.zeros((), device=parameter.device)
        return {"mean": torch.zeros_like(parameter), "square": torch.zeros_like(parameter), "step": step}

    def _update(
        self, parameters: list[Any], gradients: list[Any], states: list[ParameterState], **options: Any
    ) -> None:
        adam(
            parameters,
            gradients,
            exp_avgs=[state["mean"] for state in states],
            exp_avg_sqs=[state["square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            beta1=self._spec.betas[0],
            beta2=self._spec.betas[1],
            eps=1e-8,
            amsgrad=False,
            decoupled_weight_decay=self._is_decoupled,
            capturable=parameters[0].is_cuda,
            **options,
        )


OPTIMIZERS: Mapping[str, Callable[[Sequence[ParameterGroup], OptimizerSpec], Optimizer]] = {
    "sgd": Sgd,
    "adam": partial(Adam, is_decoupled=False),
    "adamw": partial(Adam, is_decoupled=True),
}
"""The factory of each `optimizer.name` that has a fused implementation."""


def list_parameter_groups(
    model: nn.Module, groups: Sequence[Sequence[str]], spec: OptimizerSpec
) -> list[ParameterGroup]:
    """Group the trainable parameters of `model` by their learning rate and their weight decay.

    Args:
        model: The model to train.
        groups: The parameter names for each learning rate.
        spec: The optimizer's name and hyperparameters.
    """
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    decayed_names = find_decayed_names(model)
    members: dict[tuple[int, float], dict[str, nn.Parameter]] = {}
    for rate_index, names in enumerate(groups):
        for name in names:
            if name in trainable:
                weight_decay = spec.weight_decay if name in decayed_names else 0.0
                members.setdefault((rate_index, weight_decay), {})[name] = trainable[name]
    return [ParameterGroup(parameters, *key) for key, parameters in members.items()]
