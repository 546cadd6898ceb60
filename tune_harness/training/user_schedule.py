"""The schedule that `schedule.name` refers to: a function that returns a factor, or the factory of a scheduler."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch

from tune_harness.errors import InputError
from tune_harness.space import Config
from tune_harness.training.arguments import bind_arguments
from tune_harness.usercode import get_signature

_STEP_COUNT_NAMES = frozenset({"total_steps", "steps_per_epoch", "T_max"})


class UserSchedule:
    """Binds the user's callable to the length of a trial, and determines its form by calling it.

    Attributes:
        is_factor_function: Whether the callable returns a number for the time 0.
        steps_per_update: The number of training steps for each step of a scheduler.
    """

    def __init__(self, target: Callable[..., Any], config: Config, steps_per_epoch: int) -> None:
        self._target = target
        self._args = config.schedule.args
        names = list(get_signature(target).parameters)
        if not names:
            raise InputError("it has no parameter for the progress or for the optimizer")
        self._time_name = names[0].lower()
        self._units_per_epoch = steps_per_epoch if config.schedule.per == "step" else 1
        self._total = config.epochs * self._units_per_epoch
        self._hints = {"total_steps": self._total, "epochs": config.epochs, "steps_per_epoch": self._units_per_epoch}
        self._function = bind_arguments(target, self._args, self._hints)
        try:
            self.is_factor_function = isinstance(self._function(self._convert_time(0)), Real | torch.Tensor)
        except TypeError, AttributeError:
            if "opt" not in self._time_name:
                raise
            self.is_factor_function = False
        has_known_unit = any(word in self._time_name for word in ("progress", "fraction", "step", "iter", "epoch"))
        if self.is_factor_function and not has_known_unit and self._hints.keys() & names:
            raise InputError(f"the unit of its parameter '{names[0]}' is ambiguous. Name it progress, step or epoch")
        # A factory that gets no step count can't count steps. PyTorch defines such schedulers, as StepLR, in epochs.
        counts_epochs = _STEP_COUNT_NAMES.isdisjoint(names)
        self.steps_per_update = steps_per_epoch if counts_epochs else steps_per_epoch // self._units_per_epoch

    def get_factor(self, t: int) -> float:
        """Return the factor at the time `t`, which is counted in the unit of `schedule.per`."""
        time = self._convert_time(t)
        factor = float(self._function(time))
        if not 0 <= factor < math.inf:
            raise InputError(f"schedule.name: the factor at {time} is {factor}, but must be finite and at least 0")
        return factor

    def create_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        """Return the user's scheduler of `optimizer`."""
        hints = self._hints | {"T_max": self._total, "max_lr": [group["lr"] for group in optimizer.param_groups]}
        scheduler = bind_arguments(self._target, self._args, hints)(optimizer)
        if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
            raise InputError(
                f"it returns a {type(scheduler).__name__}, but must return a number for the progress, or a "
                "torch.optim.lr_scheduler object for the optimizer"
            )
        return scheduler

    def _convert_time(self, t: int) -> float:
        if "step" in self._time_name or "iter" in self._time_name:
            return t
        if "epoch" in self._time_name:
            return t // self._units_per_epoch
        return t / self._total


def select_plateau_metric(mode: str, config: Config, task_modes: Mapping[str, str]) -> str:
    """Return the metric for a `ReduceLROnPlateau` with `mode`: the searched one if it fits, or else the task's first.

    Raises:
        InputError: No metric has that mode.
    """
    modes = {f"val_{name}": task_mode for name, task_mode in task_modes.items()} | {"train_loss": "min"}
    searched = config.search.metric or next(iter(modes))
    name = next((name for name in (searched, *modes) if modes.get(name) == mode), None)
    if name is None:
        raise InputError(f"its mode is '{mode}', but no metric of the task has that mode")
    return name
