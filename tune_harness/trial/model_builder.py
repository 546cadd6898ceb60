"""Building a trial's model, with its initial weights and parameter groups."""

import gc
import itertools
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tune_harness import seeds
from tune_harness.cache import Cache
from tune_harness.models import LoadReport, ModelSource, assign_parameter_groups, find_head
from tune_harness.models.factory import BuiltInFactory
from tune_harness.models.zoo import TimmFactory, TorchvisionFactory
from tune_harness.space import Config
from tune_harness.tasks.base import Task
from tune_harness.training.init import apply_init
from tune_harness.trial.components import TrialComponents

_MIN_LOADED_FRACTION = 0.05
"""Of a weight's values. A factory may load only some, such as three input channels of four."""


def create_model(
    source: ModelSource,
    config: Config,
    task: Task,
    cache: Cache,
    device: torch.device,
    loaded_names: Collection[str] = (),
) -> tuple[nn.Module, LoadReport]:
    """Build the model on the CPU and move it to `device`, so that a seed gives the same weights on every device.

    Args:
        source: Builds the model and loads `model.weights`.
        config: The trial's settings.
        task: Supplies the model hints. It must be the task that was created last.
        cache: Holds the model's code and weights.
        device: The device to move the model to.
        loaded_names: The parameters whose layers `config.init` must not overwrite.

    Returns:
        The model, and the report of what `model.weights` covered.
    """
    seeds.seed_globals(seeds.derive_seed(config.seed, "init"), device)
    model = source.build(cache, config.model.args, task.model_hints())
    apply_init(model, config.init, loaded_names)
    report = source.load_weights(model, cache)
    return model.to(device), report


def get_parameter_groups(model: nn.Module, task: Task, config: Config) -> dict[str, list[str]]:
    """Return the names of each group's parameters."""
    return assign_parameter_groups(model, config.groups, find_head(model, lambda: task.probe(model)))


class ModelBuilder:
    """Builds tasks and models one after another, and frees the models that are no longer in use."""

    def __init__(self, components: TrialComponents, cache: Cache, device: torch.device) -> None:
        self._components = components
        self._cache = cache
        self._device = device
        self._previous_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._loaded_names: dict[str, frozenset[str]] = {}

    @property
    def may_load_weights(self) -> bool:
        """Whether the model's factory is the user's code, which may load weights itself."""
        return not isinstance(self._components.model.factory, BuiltInFactory | TorchvisionFactory | TimmFactory)

    def build(self, config: Config) -> tuple[Task, nn.Module, LoadReport]:
        """Return a new task and a new model for `config`, and the report of what `model.weights` covered."""
        loaded_names = self._get_loaded_names(config)
        self.free_models()
        task = self._components.create_task(config, self._cache, self._device)
        model, report = create_model(self._components.model, config, task, self._cache, self._device, loaded_names)
        self.track_model(model)
        return task, model, report

    def track_model(self, model: nn.Module) -> None:
        """Make `free_models` responsible for `model`."""
        self._previous_modules.update(model.modules())

    def free_models(self) -> None:
        """Run the garbage collector if a reference cycle may hold a model. A collection takes tens of milliseconds."""
        if self._previous_modules:
            gc.collect()

    def _get_loaded_names(self, config: Config) -> frozenset[str]:
        if config.init.name == "default" or not self.may_load_weights:
            return frozenset()
        key = repr((config.model.args, config.task.settings))
        if key not in self._loaded_names:
            self._loaded_names[key] = self._find_loaded_names(config)
        return self._loaded_names[key]

    def _find_loaded_names(self, config: Config) -> frozenset[str]:
        """Return the names of the weights that the factory does not draw at random, however it obtains them."""
        first, second = (self._build_weights(config, seed) for seed in (1, 2))
        names = []
        for name, weight in first.items():
            if name in second and weight.shape == second[name].shape:
                equal_count = ((weight == second[name]) & (weight != 0)).sum()
                if equal_count > _MIN_LOADED_FRACTION * weight.count_nonzero():
                    names.append(name)
        return frozenset(names)

    def _build_weights(self, config: Config, seed: int) -> dict[str, Tensor]:
        self.free_models()
        seeds.seed_globals(0, self._device)  # Creating the task may import the model's file.
        hints = self._components.create_task(config, self._cache, self._device).model_hints()
        seeds.seed_globals(seed, self._device)
        with _Reseeder(seed):
            model = self._components.model.build(self._cache, config.model.args, hints)
        self.track_model(model)
        return {name: parameter.detach().clone() for name, parameter in model.named_parameters() if parameter.ndim > 1}


class _Reseeder(TorchFunctionMode):
    """Seeds PyTorch before each of its functions, so that random weights differ even if the factory sets a seed."""

    def __init__(self, seed: int) -> None:
        self._seeds = itertools.count(seed * 2**24)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.default_generator.manual_seed(next(self._seeds))
        return func(*args, **(kwargs or {}))
