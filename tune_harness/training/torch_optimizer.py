"""Any `torch.optim.Optimizer` as the loop's `Optimizer`, with or without a `torch.optim.lr_scheduler` object."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tune_harness.errors import InputError
from tune_harness.space import Config
from tune_harness.space.names import TORCH_OPTIMIZERS
from tune_harness.space.schema import OptimizerSpec
from tune_harness.training.arguments import bind_arguments
from tune_harness.training.layout import convert_layout
from tune_harness.training.optimizer import OPTIMIZERS, Optimizer, ParameterGroup, Sgd
from tune_harness.training.user_schedule import UserSchedule, select_plateau_metric
from tune_harness.usercode import get_signature
from tune_harness.weights import TaskStateTracker

_CLASS_NAMES = {name.lower(): name for name in TORCH_OPTIMIZERS}


class TorchOptimizer:
    """Sets the rates of an instance of a class of `torch.optim`, or of the user's `factory`, before each step."""

    is_capturable = False

    def __init__(self, groups: Sequence[ParameterGroup], config: Config, factory: Callable[..., Any] | None) -> None:
        self._optimizer = _build_optimizer(groups, config, factory)
        self._attributes = TaskStateTracker(self._optimizer)
        self._parameters = [parameter for group in groups for parameter in group.parameters.values()]
        self._structure = [type(self._optimizer).__name__, [list(group.parameters) for group in groups]]
        # Without the names, whose paths change when the project is moved.
        settings = [spec.model_dump(mode="json", exclude={"name"}) for spec in (config.optimizer, config.schedule)]
        self._settings = json.dumps([config.rates, *settings], sort_keys=True)

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self, learning_rates: Sequence[Any]) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rates[group["rate_index"]]
        self._optimizer.step()

    def set_layout(self, layout: torch.memory_format) -> None:
        for state in self._optimizer.state.values():
            if isinstance(state, dict):
                state.update({key: convert_layout(value, layout) for key, value in state.items()})

    def state_dict(self) -> dict[str, Any]:
        return {
            "structure": self._structure,
            "settings": self._settings,
            "optimizer": self._optimizer.state_dict(),
            "attributes": self._attributes.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("structure") != self._structure:
            return
        saved = state["optimizer"]
        if state["settings"] != self._settings:
            saved = saved | {"param_groups": self._optimizer.state_dict()["param_groups"]}
        self._optimizer.load_state_dict(saved)
        self._attributes.load_state_dict(state["attributes"])


class ScheduledOptimizer(TorchOptimizer):
    """A `TorchOptimizer` whose rates a scheduler object sets. The rates that `step` gets contribute the warm-up."""

    def __init__(
        self,
        groups: Sequence[ParameterGroup],
        config: Config,
        factory: Callable[..., Any] | None,
        schedule: UserSchedule,
        metric_modes: Mapping[str, str],
    ) -> None:
        super().__init__(groups, config, factory)
        self._base_rates = config.rates
        self._scheduler = schedule.create_scheduler(self._optimizer)
        self._steps_per_update = schedule.steps_per_update
        self._step_count = 0
        self._metric: str | None = None
        if isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self._metric = select_plateau_metric(self._scheduler.mode, config, metric_modes)

    def get_rates(self, learning_rates: Sequence[float]) -> list[float]:
        """Return the rates that `step(learning_rates)` would apply, for each `rate_index`."""
        rates = list(learning_rates)
        for group in self._optimizer.param_groups:
            rates[group["rate_index"]] = self._get_group_rate(group, learning_rates)
        return rates

    def step(self, learning_rates: Sequence[Any]) -> None:
        groups = self._optimizer.param_groups
        scheduled_rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = self._get_group_rate(group, learning_rates)
        self._optimizer.step()
        # Most schedulers compute the next rate from the current one.
        for group, rate in zip(groups, scheduled_rates, strict=True):
            group["lr"] = rate
        self._step_count += 1
        if self._metric is None and self._step_count % self._steps_per_update == 0:
            self._scheduler.step()

    def on_validation_end(self, metrics: Mapping[str, Any]) -> None:
        """Step a `ReduceLROnPlateau` on its metric."""
        if self._metric is not None:
            value = metrics[self._metric]
            self._scheduler.step(math.nan if value is None else value)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scheduler": self._scheduler.state_dict(), "step_count": self._step_count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._step_count = state.get("step_count", 0)
        if "scheduler" in state and state["settings"] == self._settings:
            self._scheduler.load_state_dict(state["scheduler"])
        elif self._metric is None:
            for _ in range(self._step_count // self._steps_per_update):
                self._scheduler.step()

    def _get_group_rate(self, group: Mapping[str, Any], learning_rates: Sequence[float]) -> float:
        index = group["rate_index"]
        return float(group["lr"] * (learning_rates[index] / self._base_rates[index]))


def create_optimizer(
    groups: Sequence[ParameterGroup],
    config: Config,
    factory: Callable[..., Any] | None,
    schedule: UserSchedule | None,
    metric_modes: Mapping[str, str],
) -> Optimizer:
    """Create a trial's optimizer. It is a fused one unless the settings require an instance of a PyTorch class.

    Args:
        groups: The trainable parameters.
        config: The trial's settings.
        factory: What `optimizer.name` refers to, or None for a built-in name.
        schedule: The user's schedule, if any.
        metric_modes: The task's metrics, of which a `ReduceLROnPlateau` observes one.
    """
    spec = config.optimizer
    if not groups:  # PyTorch's classes reject an empty list.
        return Sgd(groups, spec)
    if schedule and not schedule.is_factor_function:
        return ScheduledOptimizer(groups, config, factory, schedule, metric_modes)
    if is_fused(spec):
        return OPTIMIZERS[spec.name](groups, spec)
    return TorchOptimizer(groups, config, factory)


def is_fused(spec: OptimizerSpec) -> bool:
    """Return whether one of `OPTIMIZERS` implements `spec`."""
    return spec.name in OPTIMIZERS and not spec.args


def _build_optimizer(
    groups: Sequence[ParameterGroup], config: Config, factory: Callable[..., Any] | None
) -> torch.optim.Optimizer:
    spec = config.optimizer
    args = dict(spec.args)
    if spec.name == "sgd":
        args |= {"momentum": spec.momentum, "nesterov": spec.nesterov and spec.momentum > 0}
    elif spec.name in OPTIMIZERS:
        args["betas"] = tuple(spec.betas)
    factory = factory or getattr(torch.optim, _CLASS_NAMES[spec.name])
    if isinstance(factory, type) and issubclass(factory, torch.optim.Optimizer):
        _check_optimizer_class(factory)
    param_groups = [
        {
            "params": list(group.parameters.values()),
            "lr": config.rates[group.rate_index],
            "weight_decay": group.weight_decay,
            "rate_index": group.rate_index,
        }
        for group in groups
    ]
    hints = {"lr": max(config.rates), "weight_decay": spec.weight_decay}
    optimizer = bind_arguments(factory, args, hints)(param_groups)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"it returns a {type(optimizer).__name__}, but must return a torch.optim.Optimizer")
    _check_optimizer_class(type(optimizer))
    if not all("rate_index" in group for group in optimizer.param_groups):
        raise InputError("it must pass the list of parameter groups that it gets to the optimizer, with all their keys")
    if "weight_decay" not in optimizer.defaults and spec.weight_decay not in (0, OptimizerSpec().weight_decay):
        raise InputError(f"it has no weight_decay, so optimizer.weight_decay={spec.weight_decay} would have no effect")
    return optimizer


def _check_optimizer_class(optimizer_class: type[torch.optim.Optimizer]) -> None:
    closure = get_signature(optimizer_class.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError("its step() requires a closure, which the built-in loop does not pass. Use `objective`")
    if hasattr(optimizer_class, "train") and hasattr(optimizer_class, "eval"):
        raise InputError("it has train() and eval(), which the built-in loop does not call. Use `objective`")
