"""Creating the trainers of successive trials in one process."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from tune_harness.cache import Cache
from tune_harness.experiment.checkpoints import Files
from tune_harness.space import Config
from tune_harness.space.names import is_reference
from tune_harness.space.schema import InitSpec
from tune_harness.training import checkpoint
from tune_harness.training.averaging import WeightAveragingHook
from tune_harness.training.cuda_graph import CudaGraphResources
from tune_harness.training.evaluation import evaluate_model
from tune_harness.training.float32 import force_float32
from tune_harness.training.layout import set_layout
from tune_harness.training.loop import AVERAGING_HOOK, Trainer
from tune_harness.training.numeric_probe import NumericProbe
from tune_harness.training.optimizations import Optimizations, has_bfloat16, probe_optimizations
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.measurement import measure_model
from tune_harness.trial.model_builder import ModelBuilder, get_parameter_groups
from tune_harness.weights import Call, restore_model, trace_calls

_PROBE_BATCH_SIZE = 8


@dataclass(frozen=True)
class _ProbeResult:
    groups: list[list[str]]
    optimizations: Optimizations
    reference_calls: list[Call]
    measurements: dict[str, float]


class TrainerFactory:
    """Creates trainers, and caches what its probes find out about each variant of the model.

    Attributes:
        graph_resources: The CUDA objects that the trainers share.
        measurements: The parameter count and the latency of the model of the last trainer that was created.
    """

    def __init__(self, components: TrialComponents, cache: Cache, device: torch.device) -> None:
        self.components = components
        self.cache = cache
        self.device = device
        self.graph_resources = CudaGraphResources()
        self.measurements: dict[str, float] = {}
        self._builder = ModelBuilder(components, cache, device)
        self._probe_results: dict[str, _ProbeResult] = {}

    def choose_precision(self, config: Config, recorded: str | None = None) -> str:
        """Choose the precision to request from `create_trainer`.

        Args:
            config: The trial's settings.
            recorded: The precision that the experiment has used so far, if any.

        Returns:
            "bf16" or "fp32". With `precision: auto`, a model that fails the bfloat16 probe still trains in float32.
        """
        if config.precision != "auto":
            return config.precision
        if recorded != "fp32" and has_bfloat16(self.device) and config.fast_paths and self._has_fast_paths:
            return "bf16"
        return "fp32"

    def create_trainer(self, config: Config, precision: str, averaged_epochs: Collection[int] = ()) -> Trainer:
        """Create a trainer with a new task and a new model.

        Args:
            config: The trial's settings.
            precision: The result of `choose_precision`.
            averaged_epochs: The epochs, counted from 1, in which the averaged weights are validated too.
        """
        result = self._get_probe_result(config, precision)
        self.measurements = result.measurements
        callables = self.components.training_code.load(config, self.cache)
        self.measurements = result.measurements
        task, model, _ = self._builder.build(config)
        optimizations = result.optimizations
        optimizations.apply(model)
        if config.precision == "bf16":
            optimizations = replace(optimizations, bfloat16=True)
        uses_graph = self.device.type == "cuda" and config.cuda_graph and config.fast_paths and task.fast_paths
        return Trainer(
            task,
            model,
            result.groups,
            config,
            optimizations,
            self.device,
            hooks={AVERAGING_HOOK: WeightAveragingHook(averaged_epochs)},
            graph_resources=self.graph_resources if uses_graph else None,
            reference_calls=result.reference_calls,
            callables=callables,
        )

    def evaluate_checkpoint(self, config: Config, files: Files, split: str) -> dict[str, Any]:
        """Return the task's metrics on `split` for the checkpoint `files` of a trial with the settings `config`."""
        return self.evaluate_weights(config, None, checkpoint.deserialize_file(files, checkpoint.WEIGHTS_FILE), split)

    def evaluate_weights(
        self, config: Config, hints: Mapping[str, Any] | None, weights: Mapping[str, Any], split: str
    ) -> dict[str, Any]:
        """Score trained weights in float32.

        Args:
            config: The settings of the trial that trained them.
            hints: The model hints of that trial, or None for those of this factory's data.
            weights: The trained `state_dict`.
            split: "val" or "test".

        Returns:
            The task's metrics.

        Raises:
            InputError: The weights do not fit the model, or it does not reproduce their reference outputs.
        """
        self._builder.free_models()
        task = self.components.create_task(config, self.cache, self.device)
        if hints is None:
            hints = task.model_hints()

        def build_model() -> torch.nn.Module:
            return self.components.model.build(self.cache, config.model.args, hints)

        with force_float32(self.device):
            model = restore_model(build_model, weights, config.seed, self.device)
        self._builder.track_model(model)
        set_layout(model, torch.contiguous_format)
        return evaluate_model(task, model, split, self.device)

    @cached_property
    def _has_fast_paths(self) -> bool:
        return self.components.task.load(self.cache).fast_paths

    def _get_probe_result(self, config: Config, precision: str) -> _ProbeResult:
        hints = self.components.create_task(config, self.cache, self.device).model_hints()
        key = json.dumps(
            [config.model.args, hints, config.groups, precision, config.fast_paths, _can_use_channels_last(config)]
        )
        if key not in self._probe_results:
            self._probe_results[key] = self._probe_model(config, precision)
        return self._probe_results[key]

    def _probe_model(self, config: Config, precision: str) -> _ProbeResult:
        """Probe a separate model with neutral settings, so that the result does not depend on the order of trials."""
        neutral_settings: dict[str, Any] = {"seed": 0, "init": InitSpec()}
        if self._has_fast_paths:
            neutral_settings |= {"label_smoothing": 0.0, "batch_size": _PROBE_BATCH_SIZE}
        task, model, _ = self._builder.build(config.model_copy(update=neutral_settings))
        set_layout(model, torch.contiguous_format)
        groups = list(get_parameter_groups(model, task, config).values())
        reference_calls = trace_calls(model, lambda: task.probe(model))
        measurements = measure_model(model, reference_calls, self.device)
        optimizations = Optimizations()
        if config.fast_paths and task.fast_paths:
            candidates = Optimizations(
                channels_last=_can_use_channels_last(config), bfloat16=precision == "bf16", pool_first=True
            )
            optimizations = probe_optimizations(NumericProbe(model, task.loss, task.get_example_batch()), candidates)
        return _ProbeResult(groups, optimizations, reference_calls, measurements)


def _can_use_channels_last(config: Config) -> bool:
    """Return False for the user's optimizer, which may depend on the memory order of a parameter, as `view` does."""
    name = config.optimizer.name
    return not is_reference(name) or name.startswith("torch.optim:")
