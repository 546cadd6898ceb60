"""Checks on the driver that find in seconds what would otherwise fail every trial, or go unnoticed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError, InputError, format_suggestion
from tune_harness.experiment.metrics import LATENCY_MS, MEASUREMENT_NAMES, list_epoch_metrics
from tune_harness.experiment.ranking import Objective
from tune_harness.formats import FORMAT_VERSION
from tune_harness.models import BUILT_IN
from tune_harness.models.head import check_logits
from tune_harness.space import Config, Space
from tune_harness.space.schema import InitSpec
from tune_harness.tasks.base import Task
from tune_harness.training import checkpoint
from tune_harness.training.layout import set_layout
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.model_builder import ModelBuilder, get_parameter_groups
from tune_harness.trial.unused_keys import describe_unused_keys, describe_unused_rates
from tune_harness.usercode import describe_failure
from tune_harness.weights import trace_calls

CPU = torch.device("cpu")
_MAX_VARIANT_COUNT = 8
_CLASSIFICATION_TASKS = ("classify", "few_shot")


@dataclass(frozen=True)
class PreflightResult:
    objective: Objective
    hints: dict[str, Any]
    """The task's model hints."""
    parameters: dict[str, int]
    """The number of parameter values in each group."""
    notices: tuple[str, ...]
    """Messages for the user: what the initial weights do not cover, and what the search ignores."""


def run_preflight(
    space: Space, components: TrialComponents, cache: Cache, format_version: int = FORMAT_VERSION
) -> PreflightResult:
    """Create the task at the boundaries of `space`, and run one batch through the model on the CPU.

    Args:
        space: The space to check.
        components: Its data, model and task.
        cache: Holds their entries.
        format_version: The experiment's format. One of format 1 continues with a model that returns probabilities.

    Raises:
        InputError: No trial could train, or the model would train to a wrong result.
    """
    builder = ModelBuilder(components, cache, CPU)
    with torch.random.fork_rng([]):
        objective, variants = _check_tasks(space, components, cache)
        # Some values of a domain may break the user's model. Those trials fail, and the others continue.
        errors = []
        for config in variants[:_MAX_VARIANT_COUNT]:
            try:
                with _convert_errors():
                    result = _check_model(space, config, objective, builder, format_version)
                break
            except InputError as error:
                errors.append(error)
        else:
            raise errors[0]
        notices = (*result.notices, *describe_unused_keys(space, builder))
    builder.free_models()
    return replace(result, notices=notices)


def get_objective(config: Config, task: Task) -> Objective:
    """Return the metric and the mode that rank the trials.

    Raises:
        InputError: `search.metric` is not a metric of `task`.
    """
    metrics = {metric.name: metric for metric in list_epoch_metrics(task.get_metric_modes())}
    name = config.search.metric or next(iter(metrics))
    if name not in metrics:
        suggestion = format_suggestion(name, metrics)
        raise InputError(f"search.metric is '{name}', but the task has no such metric. {suggestion}")
    return Objective(name, config.search.mode or metrics[name].mode)


def _check_tasks(space: Space, components: TrialComponents, cache: Cache) -> tuple[Objective, list[Config]]:
    """Return the objective, and one config for each set of model arguments at the boundaries of `space`."""
    configs = [space.get_config(params) for params in space.iter_boundary_params()]
    with _convert_errors():
        tasks = [components.create_task(config, cache, CPU) for config in configs]
    objective = get_objective(space.base, tasks[0])
    _check_constraint_names(space.base, tasks[0])
    if space.base.compile and not tasks[0].fast_paths:
        raise InputError(
            "compile would have no effect: it requires a task with fast_paths=True, "
            f"but {type(tasks[0]).__name__}.fast_paths is False."
        )
    variants = {json.dumps(config.model.args): (config, task) for config, task in zip(configs, tasks, strict=True)}
    if components.model.label in BUILT_IN:
        for config, task in list(variants.values())[1:]:
            with torch.device("meta"):
                components.model.build(cache, config.model.args, task.model_hints())
    return objective, [config for config, _ in variants.values()]


def _check_constraint_names(config: Config, task: Task) -> None:
    names = [*(metric.name for metric in list_epoch_metrics(task.get_metric_modes())), *MEASUREMENT_NAMES]
    for name in config.search.constraints:
        if name not in names:
            suggestion = format_suggestion(name, names)
            raise InputError(f"search.constraints has '{name}', but the task has no such metric. {suggestion}")


def _check_model(
    space: Space, config: Config, objective: Objective, builder: ModelBuilder, format_version: int
) -> PreflightResult:
    task, model, load_report = builder.build(config.model_copy(update={"init": InitSpec()}))
    set_layout(model, torch.contiguous_format)
    checkpoint.check_serializable(model)
    groups = get_parameter_groups(model, task, config)
    if config.task.name in _CLASSIFICATION_TASKS and format_version > 1:
        check_logits(model, lambda: task.probe(model))
    loss = task.loss(model.eval(), task.get_example_batch())
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        raise InputError("task: loss() must return a tensor with one value, the mean over the batch.")
    if LATENCY_MS in config.search.constraints and not trace_calls(model, lambda: task.probe(model)):
        raise InputError(
            f"search.constraints has '{LATENCY_MS}', but it can't be measured: that needs a call of the model whose "
            "arguments are tensors or numbers, and whose output is repeatable."
        )
    parameters = {group: [model.get_parameter(name) for name in names] for group, names in groups.items()}
    counts = {group: sum(parameter.numel() for parameter in members) for group, members in parameters.items()}
    notices = [load_report.message, _describe_ignored_methods(model, task), *describe_unused_rates(space, parameters)]
    return PreflightResult(objective, dict(task.model_hints()), counts, tuple(filter(None, notices)))


def _describe_ignored_methods(model: nn.Module, task: Task) -> str | None:
    """Return a notice if `model` has a LightningModule's training methods, which the loop never calls."""
    names = ["configure_optimizers"]
    if type(task).loss.__module__.startswith("tune_harness."):  # The user's own loss may call training_step.
        names.insert(0, "training_step")
    methods = [f"{name}()" for name in names if callable(getattr(model, name, None))]
    if not methods:
        return None
    return (
        f"model: {' and '.join(methods)} of {type(model).__name__} will be ignored. Trials use the task's loss, and "
        "the space's optimizer, lr and schedule."
    )


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise an exception from the user's code as an `InputError`."""
    try:
        yield
    except HarnessError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"The first batch did not get through the model: {describe_failure(error)}") from error
