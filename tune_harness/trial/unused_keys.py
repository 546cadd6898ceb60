"""Finding the searched keys that change no number.

A key is reported only if, for each of its boundary values and at each boundary of the other keys, the model and the
task keep no readable trace of it, and a batch gives the same loss and gradients. In doubt it counts as used.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tune_harness.seeds import EpochSeeds, seed_globals
from tune_harness.space import Config, Space
from tune_harness.space.domains import Choice, Domain, Params
from tune_harness.space.schema import InitSpec
from tune_harness.tasks.source import BUILT_IN as BUILT_IN_TASKS
from tune_harness.training.layout import set_layout
from tune_harness.trial.model_builder import ModelBuilder
from tune_harness.trial.object_state import find_referenced_names, select_attributes, summarize_state, summarize_tensor

_TIME_LIMIT_SECONDS = 3.0
"""Of CPU time, after which no further model is built."""

_TASK_KEYS = {"label_smoothing": "label_smoothing", "batch_size": "batch_size", "data": "augment", "task": "settings"}
"""The top-level keys that only the task reads, each with the attribute through which it would read them."""


def describe_unused_rates(space: Space, parameters: Mapping[str, Sequence[Tensor]]) -> list[str]:
    """Return a notice for each searched learning rate whose group in `parameters` has nothing to train."""
    paths = {domain.path for domain in space.domains.values()}
    if any(path.startswith(("model.", "task.")) for path in paths):  # Another variant may have such parameters.
        return []
    return [
        f"lr.{index} is searched but unused: the group '{group}' has no trainable parameter."
        for index, (group, members) in enumerate(parameters.items())
        if f"lr.{index}" in paths and not any(parameter.requires_grad for parameter in members)
    ]


def describe_unused_keys(space: Space, builder: ModelBuilder) -> list[str]:
    """Return a notice for each searched key that neither the model nor the task uses."""
    sections = ["model"]
    if space.base.model.weights or builder.may_load_weights:
        sections.append("init")
    if space.base.task.name not in list(BUILT_IN_TASKS):
        sections += _TASK_KEYS
    comparison = _ConfigComparison(space, builder, sections)
    is_unused_by_path: dict[str, bool] = {}
    for domain in space.domains.values():
        if domain.path.partition(".")[0] in sections and is_unused_by_path.get(domain.path, True):
            is_unused_by_path[domain.path] = comparison.is_unused(domain)
    return [
        f"{path} is searched but unused: its values give the same model, loss and gradients."
        for path, is_unused in is_unused_by_path.items()
        if is_unused
    ]


class _ConfigComparison:
    """Builds the configs of `space` that differ in `sections`, and caches a summary of each."""

    def __init__(self, space: Space, builder: ModelBuilder, sections: Sequence[str]) -> None:
        self._space = space
        self._builder = builder
        self._sections = sections
        self._deadline = time.process_time() + _TIME_LIMIT_SECONDS
        self._states: dict[str, list[Any]] = {}
        self._step_results: dict[str, list[Any]] = {}
        self._task_names: set[str] = set()

    def is_unused(self, domain: Domain) -> bool:
        """Return whether the value of `domain` verifiably changes nothing."""
        attribute = _TASK_KEYS.get(domain.path.partition(".")[0])
        variations = list(self._iter_variations(domain))
        try:
            # Comparing the states needs no forward pass, and settles nearly every key that is used.
            for configs in variations:
                expected = self._get_state(configs[0])
                if attribute in self._task_names or any(self._get_state(other) != expected for other in configs[1:]):
                    return False
            for configs in variations:
                expected = self._get_step_result(configs[0])
                if any(self._get_step_result(other) != expected for other in configs[1:]):
                    return False
        except Exception, SystemExit:  # A value that breaks the model is used. Its trials report the error.
            return False
        return bool(variations)

    def _iter_variations(self, domain: Domain) -> Iterator[list[Config]]:
        """Yield lists of configs that differ only in the value of `domain`."""
        if isinstance(domain, Choice):
            values: Sequence[float] = range(len(domain.options))
        else:
            values = [domain.from_quantile(quantile) for quantile in (0, 1, 0.5)]
        seen = set()
        for params in self._space.iter_boundary_params():
            key = repr([item for item in params.items() if self._is_compared(item[0]) and item[0] != domain.key])
            if domain.key in params and key not in seen and len(values) > 1:
                seen.add(key)
                yield [self._get_config({**params, domain.key: value}) for value in values]

    def _is_compared(self, key: str) -> bool:
        return self._space.domains[key].path.partition(".")[0] in (*self._sections, "task")

    def _get_config(self, params: Params) -> Config:
        # Another option of a choice may contain domains that `params` lacks.
        config = self._space.get_config(
            self._space.sample_params(lambda domain: params.get(domain.key, domain.from_quantile(0.5)))
        )
        sections = {name: getattr(config, name) for name in (*self._sections, "task")}
        return self._space.base.model_copy(update={"init": InitSpec(), **sections})

    def _build(self, config: Config) -> tuple[Any, torch.nn.Module]:
        if time.process_time() > self._deadline:
            raise TimeoutError
        task, model, _ = self._builder.build(config)
        return task, model

    def _get_state(self, config: Config) -> list[Any]:
        key = repr(config)
        if key not in self._states:
            task, model = self._build(config)
            names = find_referenced_names(model.modules())
            roots: list[object] = [model]
            if "task" in self._sections:
                self._task_names = find_referenced_names([task])
                names |= self._task_names
                attributes = select_attributes(vars(task), names)
                roots.append([value for value in attributes.values() if value is not task.context])
            self._states[key] = summarize_state(roots, names)
        return self._states[key]

    def _get_step_result(self, config: Config) -> list[Any]:
        """Return the step count, and the losses and gradients for the example batch in both modes."""
        key = repr(config)
        if key not in self._step_results:
            task, model = self._build(config)
            set_layout(model, torch.contiguous_format)
            seed_globals(0, task.context.device)
            tensors = [item for item in next(iter(task.batches(EpochSeeds(0, 0)))) if isinstance(item, Tensor)]
            tensors.append(task.loss(model.train(), task.get_example_batch()))
            tensors[-1].backward()
            tensors.append(task.loss(model.eval(), task.get_example_batch()))
            tensors += [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
            self._step_results[key] = [task.steps_per_epoch(), *map(summarize_tensor, tensors)]
        return self._step_results[key]
