"""Checks before any trial that each optimizer, schedule and loss accepts its arguments, and resumes exactly.

Optimizers run on small tensors and losses on one batch's outputs, so that a check takes milliseconds for any model.
"""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tune_harness.cache import Cache
from tune_harness.errors import InputError
from tune_harness.models import assign_parameter_groups, find_head
from tune_harness.space import Config
from tune_harness.space.names import is_reference
from tune_harness.tasks.base import Task
from tune_harness.training.optimizer import ParameterGroup, list_parameter_groups
from tune_harness.training.schedules import schedule_by_step
from tune_harness.training.torch_optimizer import ScheduledOptimizer, create_optimizer, is_fused
from tune_harness.training.user_loss import UserLoss
from tune_harness.training.user_schedule import UserSchedule
from tune_harness.trial.training_code import TrainingCode
from tune_harness.usercode import describe_failure, fork_seeded_rng
from tune_harness.weights.files import serialize_torch
from tune_harness.weights.pickles import load_plain_values

_STEP_COUNT = 6
_SAMPLED_TIME_COUNT = 50
_MAX_SIDE = 4

Run = tuple[Any, list[Tensor], Callable[[], Tensor]]
"""An object with a `state_dict`, the tensors that it updates, and a function that runs a step and returns a result."""


def has_custom_component(config: Config) -> bool:
    """Return whether `config` has an optimizer, a schedule or a loss that the schema can't validate."""
    return not is_fused(config.optimizer) or is_reference(config.schedule.name) or config.loss.name is not None


def check_loss_settings(configs: Sequence[Config], task_class: type[Task]) -> None:
    """Raise an `InputError` if the task can't use the `loss` of one of `configs`, or another key conflicts with it."""
    name = next(filter(None, (config.loss.name for config in configs)), None)
    if name is None:
        return
    # A subclass that overrides only loss() computes something that the inherited compute_loss_inputs() omits.
    owner = next(cls for cls in task_class.__mro__ if vars(cls).keys() & {"loss", "compute_loss_inputs"})
    if owner is Task or "compute_loss_inputs" not in vars(owner):
        raise InputError(
            f"loss.name: '{name}' would have no effect, since the task {task_class.__name__} defines loss() without "
            "compute_loss_inputs()."
        )
    smoothed = [config for config in configs if config.label_smoothing]
    if smoothed and all(config.loss.name for config in smoothed):
        raise InputError(f"label_smoothing would have no effect with loss.name: {name}. Pass it in loss.args.")
    if configs[0].search.metric == "train_loss" and any(config.loss != configs[0].loss for config in configs):
        raise InputError("search.metric is train_loss, which is not comparable between the values of loss.")


class TrainingChecker:
    """Checks configs against one `task` and its `model`, which is on the CPU and in evaluation mode."""

    def __init__(self, code: TrainingCode, cache: Cache, task: Task, model: nn.Module) -> None:
        self._code = code
        self._cache = cache
        self._task = task
        self._model = model
        self._groups = assign_parameter_groups(
            model, task.context.config.groups, find_head(model, lambda: task.probe(model))
        )

    def check_configs(self, configs: Sequence[Config]) -> None:
        """Raise an `InputError` for the first optimizer, schedule or loss of `configs` that fails."""
        updates = {repr((item.optimizer, item.schedule, item.lr, item.epochs)): item for item in configs}
        for config in updates.values():
            if not is_fused(config.optimizer):
                with _convert_errors("optimizer", config):
                    _check_resume(lambda config=config: self._start_optimizer(config, uses_schedule=False))  # type: ignore[misc]
            if is_reference(config.schedule.name):
                with _convert_errors("schedule", config):
                    self._check_schedule(config)
        if losses := {repr(config.loss): config for config in configs if config.loss.name}:
            with torch.no_grad():
                outputs, targets = self._task.compute_loss_inputs(self._model, self._task.get_example_batch())
            for config in losses.values():
                with _convert_errors("loss", config):
                    _check_resume(lambda config=config: self._start_loss(config, outputs, targets))  # type: ignore[misc]

    def _create_schedule(self, config: Config) -> UserSchedule:
        target = self._code.load(config, self._cache).schedule
        assert target is not None
        return UserSchedule(target, config, self._task.steps_per_epoch())

    def _check_schedule(self, config: Config) -> None:
        schedule = self._create_schedule(config)
        step_count = config.epochs * self._task.steps_per_epoch()
        if not schedule.is_factor_function:
            _check_resume(lambda: self._start_optimizer(config, uses_schedule=True), min(_STEP_COUNT, step_count))
            return
        get_rates = schedule_by_step(config, self._task.steps_per_epoch(), schedule.get_factor)
        steps = [*range(0, step_count, 1 + step_count // _SAMPLED_TIME_COUNT), step_count - 1]
        if list(map(get_rates, steps)) != list(map(get_rates, steps[::-1]))[::-1]:
            raise InputError("it returns different factors for the same progress, but must be a pure function")

    def _start_optimizer(self, config: Config, uses_schedule: bool) -> Run:
        groups = [
            _create_small_group(group)
            for group in list_parameter_groups(self._model, list(self._groups.values()), config.optimizer)
            if config.rates[group.rate_index]
        ]
        parameters: list[Tensor] = [parameter for group in groups for parameter in group.parameters.values()]
        schedule = self._create_schedule(config) if uses_schedule else None
        if schedule:
            schedule.steps_per_update = min(schedule.steps_per_update, max(1, _STEP_COUNT // config.epochs))
        modes = self._task.get_metric_modes()
        optimizer = create_optimizer(groups, config, self._code.load(config, self._cache).optimizer, schedule, modes)

        def run_step() -> Tensor:
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            optimizer.step(config.rates)
            if isinstance(optimizer, ScheduledOptimizer):
                optimizer.on_validation_end({"train_loss": 1.0} | {f"val_{name}": 1.0 for name in modes})
            return torch.cat([torch.zeros(0), *(parameter.detach().flatten() for parameter in parameters)])

        return optimizer, parameters, run_step

    def _start_loss(self, config: Config, outputs: Tensor, targets: Tensor) -> Run:
        target = self._code.load(config, self._cache).loss
        assert target is not None
        loss = UserLoss(target, config.loss.args, self._task.model_hints(), outputs.device)

        def run_step() -> Tensor:
            inputs = outputs.clone().requires_grad_()
            value = loss(inputs.clone(), targets.clone())
            if not isinstance(value, Tensor) or value.ndim or not value.requires_grad:
                raise InputError("it must return a differentiable tensor with one value, the mean over the batch")
            return torch.autograd.grad(value, inputs)[0]

        return loss, [], run_step


def _create_small_group(group: ParameterGroup) -> ParameterGroup:
    """Return `group` with one small tensor for each number of dimensions that its parameters have."""
    shapes = {parameter.ndim: parameter.shape for parameter in group.parameters.values()}
    tensors = {str(ndim): torch.randn([min(side, _MAX_SIDE) for side in shape]) for ndim, shape in shapes.items()}
    return replace(group, parameters={name: nn.Parameter(tensor) for name, tensor in tensors.items()})


def _check_resume(start_run: Callable[[], Run], step_count: int = _STEP_COUNT) -> None:
    """Compare `step_count` steps with the same steps when the state passes through a checkpoint halfway."""

    def run_steps(run_step: Callable[[], Tensor], steps: range) -> list[Tensor]:
        results = []
        for step in steps:
            with fork_seeded_rng(step):
                results.append(run_step())
        return results

    with fork_seeded_rng(0):
        owner, tensors, run_step = start_run()
    run_steps(run_step, range(step_count // 2))
    try:
        saved: Mapping[str, Any] = load_plain_values(
            io.BytesIO(serialize_torch({"state": owner.state_dict(), "tensors": tensors}))
        )
    except Exception as error:
        raise InputError("its state_dict() must hold only tensors, numbers, strings, lists and dicts") from error
    expected = run_steps(run_step, range(step_count // 2, step_count))
    with fork_seeded_rng(0):
        owner, tensors, run_step = start_run()
    for tensor, value in zip(tensors, saved["tensors"], strict=True):
        tensor.detach().copy_(value)
    owner.load_state_dict(saved["state"])
    actual = run_steps(run_step, range(step_count // 2, step_count))
    if not torch.stack(actual).allclose(torch.stack(expected), rtol=0, atol=0, equal_nan=True):
        raise InputError("it has state that its state_dict() omits, so a paused trial would resume with other numbers")


@contextmanager
def _convert_errors(section: str, config: Config) -> Iterator[None]:
    """Raise any failure as an `InputError` that names the `section` of `config` and its arguments."""
    spec = getattr(config, section)
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, InputError) else describe_failure(error)
        args = f" with {section}.args {spec.args}" if spec.args else ""
        cause = cause.removeprefix(f"{section}.name: ").removesuffix(".")
        raise InputError(f"{section}.name: '{spec.name}'{args} can't be used: {cause}.") from error
