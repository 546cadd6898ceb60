"""The runner of the built-in training loop."""

import gc
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from tune_harness.cache import Cache
from tune_harness.data import ImageData
from tune_harness.errors import HarnessError
from tune_harness.experiment.checkpoints import Files
from tune_harness.experiment.events import TrialState
from tune_harness.formats import FORMAT_VERSION
from tune_harness.search.jobs import (
    CheckpointData,
    EndResult,
    EpochResult,
    FilesResult,
    Job,
    MeasurementResult,
    ProgressResult,
    SettingsResult,
    StepResult,
    TestResult,
    WorkerInfo,
)
from tune_harness.space import Config, ModelVariant, Space
from tune_harness.space.variants import find_variant_index
from tune_harness.training.loop import DivergenceError
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.device import is_usable, select_device, set_thread_count
from tune_harness.trial.preflight import PreflightResult, run_preflight
from tune_harness.trial.runner import WorkloadDescription
from tune_harness.trial.trainer_factory import TrainerFactory
from tune_harness.trial.variants import open_variants, prefix_errors, split_space
from tune_harness.usercode import compute_fingerprint


class LoopRunner:
    """Implements `TrialRunner` with a `Trainer` and a `Task`."""

    can_close = True

    def __init__(self, factory: TrainerFactory, job: Job, file_prefix: str) -> None:
        precision = factory.choose_precision(job.config, job.recorded_precision)
        with factory.components.intercept_files(factory.cache):
            self.trainer = factory.create_trainer(job.config, precision, job.averaged_epochs)
        self._factory = factory
        self._file_prefix = file_prefix
        self._metric = job.metric
        self._must_measure_first = job.must_measure_first
        self._unreported: list[StepResult] = [MeasurementResult(factory.measurements)]
        self._settings: SettingsResult | None = None
        self._epoch_seconds = 0.0

    def train_until(self, deadline: float) -> list[StepResult]:
        """Train to the end of the current epoch and validate, or to the first step after `deadline`."""
        components = self._factory.components
        step_results = self._unreported
        self._unreported = []
        if not (step_results and self._must_measure_first):
            try:
                with components.intercept_files(self._factory.cache):
                    step_results.append(self._train(deadline))
            except DivergenceError as error:
                step_results.append(EndResult(TrialState.DIVERGED, str(error)))
        # Read after training, since an optimization can be dropped at any step.
        trainer = self.trainer
        settings = SettingsResult(trainer.precision, tuple(trainer.optimization_names), tuple(trainer.fallback_reasons))
        results: list[StepResult] = []
        if settings != self._settings:
            self._settings = settings
            results.append(settings)
        if digests := components.pop_late_files():
            results.append(FilesResult({self._file_prefix + name: digest for name, digest in digests.items()}))
        return results + step_results

    def save_checkpoint(self) -> CheckpointData:
        return CheckpointData(self.trainer.epoch, self.trainer.steps_done, self.trainer.save())

    def load_checkpoint(self, files: Files) -> None:
        self.trainer.load(files)

    def close(self) -> None:
        del self.trainer

    def _train(self, deadline: float) -> StepResult:
        start_time = time.monotonic()
        epoch = self.trainer.train_until(deadline - start_time)
        if epoch is None:
            self._epoch_seconds += time.monotonic() - start_time
            return ProgressResult(self.trainer.steps_done / self.trainer.steps)
        if self._metric and self._metric not in epoch.row:
            raise HarnessError(f"The task's evaluate() returned no '{self._metric.removeprefix('val_')}'.")
        checkpoint = self.save_checkpoint()
        seconds = self._epoch_seconds + time.monotonic() - start_time
        self._epoch_seconds = 0.0
        return EpochResult(epoch.row, seconds, epoch.averaged, checkpoint)


class LoopRunnerFactory:
    """Implements `RunnerFactory` for the built-in loop. Only the current variant's data is open.

    Args:
        variants: The space's model variants.
        components: Those of each variant.
        cache: Holds their entries.
        device: The worker's device.
    """

    def __init__(
        self,
        variants: Sequence[ModelVariant],
        components: Sequence[TrialComponents],
        cache: Cache,
        device: torch.device,
    ) -> None:
        self._variants = variants
        self._device = device
        self._factories = [TrainerFactory(item, cache, device) for item in components]
        self._current = self._factories[0]
        for factory in self._factories:
            factory.graph_resources = self._current.graph_resources

    def create_runner(self, job: Job) -> LoopRunner:
        index = self._activate_variant(job.config)
        return LoopRunner(self._current, job, _get_file_prefix(index, len(self._factories)))

    def evaluate_checkpoint(self, job: Job) -> list[StepResult]:
        assert job.files
        self._activate_variant(job.config)
        factory = self._current
        with factory.components.intercept_files(factory.cache):
            return [TestResult(factory.evaluate_checkpoint(job.config, job.files, "test"))]

    def is_usable(self) -> bool:
        return is_usable(self._device)

    def _activate_variant(self, config: Config) -> int:
        """Release what the previous variant holds, if `config` has another, and return the index of its own."""
        index = find_variant_index(self._variants, config)
        previous = self._current
        self._current = self._factories[index]
        data = previous.components.data
        if data is not self._current.components.data and isinstance(data, ImageData):
            data.close_splits()
        if previous is not self._current and self._device.type == "cuda":
            gc.collect()  # A reference cycle may hold the previous model or its data.
            torch.cuda.empty_cache()  # Cached blocks do not count as free when the next data is uploaded.
        return index


@dataclass(frozen=True)
class LoopWorkload:
    """Implements `Workload` for a space with `data`."""

    components: tuple[TrialComponents, ...]
    """For each result of the space's `list_model_variants`."""
    format_version: int

    @classmethod
    def open(cls, space: Space, cache: Cache, format_version: int = FORMAT_VERSION) -> LoopWorkload:
        """Decode the data and locate the code, by the rules of an experiment of `format_version`."""
        return cls(open_variants(space, cache, format_version), format_version)

    @property
    def fingerprints(self) -> dict[str, str]:
        by_variant = [components.fingerprints for components in self.components]
        if len(by_variant) == 1:
            return by_variant[0]
        parts = dict.fromkeys(part for digests in by_variant for part in digests)
        return {part: compute_fingerprint(*(digests.get(part) for digests in by_variant)) for part in parts}

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(entry for components in self.components for entry in components.entries))

    def check_variants(self, space: Space, cache: Cache) -> list[PreflightResult]:
        """Run the preflight checks of each variant.

        Raises:
            InputError: No trial of a variant could train.
        """
        results = []
        subspaces = split_space(space)
        for variant, subspace, components in zip(space.list_model_variants(), subspaces, self.components, strict=True):
            with prefix_errors(variant, len(subspaces)):
                results.append(run_preflight(subspace, components, cache, self.format_version))
        return results

    def describe_results(self, space: Space, results: Sequence[PreflightResult]) -> WorkloadDescription:
        """Merge the results of `check_variants`. With several variants, the manifest has each one's fields."""
        variant_fields = list(map(_get_manifest_fields, self.components, results, strict=True))
        fields = variant_fields[0]
        if len(variant_fields) > 1:
            summaries = [item["data"] for item in variant_fields]
            data = {
                key: value for key, value in summaries[0].items() if all(other.get(key) == value for other in summaries)
            }
            fields = {"fingerprints": self.fingerprints, "data": data, "variants": variant_fields}
        # The same for every variant. A task's own data class need not have them.
        fields["split_digests"] = getattr(self.components[0].data, "split_digests", {})
        notices = []
        for variant, result in zip(space.list_model_variants(), results, strict=True):
            for notice in result.notices:
                is_common = all(notice in other.notices for other in results)
                notices.append(notice if is_common else f"With {variant.label}: {notice}")
        return WorkloadDescription(results[0].objective, fields, tuple(dict.fromkeys(notices)))

    def run_preflight(self, space: Space, cache: Cache) -> WorkloadDescription:
        return self.describe_results(space, self.check_variants(space, cache))

    def verify_files(self, digests: Mapping[str, str]) -> None:
        for index, components in enumerate(self.components):
            prefix = _get_file_prefix(index, len(self.components))
            components.check_late_files(
                {name.removeprefix(prefix): digest for name, digest in digests.items() if name.startswith(prefix)}
            )

    def create_runner_factory(self, space: Space, cache: Cache, worker: WorkerInfo) -> LoopRunnerFactory:
        set_thread_count(worker.threads)
        device = select_device(space.base.device, worker.gpus)
        return LoopRunnerFactory(space.list_model_variants(), self.components, cache, device)


def _get_manifest_fields(components: TrialComponents, result: PreflightResult) -> dict[str, Any]:
    return {
        "fingerprints": {**components.fingerprints, "model_code": components.model.code_fingerprint},
        "data": components.data.get_summary(),
        "preprocessing": components.data.get_preprocessing(),
        "model_needs": asdict(components.model.needs),
        "model_hints": result.hints,
    }


def _get_file_prefix(index: int, variant_count: int) -> str:
    """Return the prefix of a variant's names in a `FilesResult`, which are relative to that variant's own code."""
    return f"{index}:" if variant_count > 1 else ""
