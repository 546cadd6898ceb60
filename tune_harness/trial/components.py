"""The data, the model and the task of a search."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from tune_harness.cache import Cache
from tune_harness.data.dataset_args import check_dataset_args
from tune_harness.errors import HarnessError, InputError
from tune_harness.formats import FORMAT_VERSION
from tune_harness.models import ModelSource, resolve_model
from tune_harness.models.factory import UserFactory
from tune_harness.space import Config
from tune_harness.tasks.base import Context, Task
from tune_harness.tasks.request import Data, DataRequest
from tune_harness.tasks.source import TaskSource, get_task_settings
from tune_harness.trial.training_checks import TrainingChecker, check_loss_settings, has_custom_component
from tune_harness.trial.training_code import TrainingCode
from tune_harness.usercode import (
    Code,
    DependencyRecorder,
    ProcessLocal,
    check_digests,
    describe_failure,
    fork_seeded_rng,
    trace_dependencies,
)

MAX_TRACED_CONFIGS = 16


@dataclass(frozen=True)
class TrialComponents:
    """Opened once, on the driver. It pickles, and works on any node whose cache has its `entries`."""

    data: Data
    model: ModelSource
    task: TaskSource
    training_code: TrainingCode = field(default_factory=TrainingCode)
    """Only training needs it."""
    _local: ProcessLocal = field(default_factory=ProcessLocal, init=False, repr=False, compare=False)

    @classmethod
    def open(
        cls, config: Config, cache: Cache, format_version: int = FORMAT_VERSION, variants: Iterable[Config] = ()
    ) -> TrialComponents:
        """Resolve the data, the model and the task, and put all that workers need into the cache.

        A user's model or task is run on one batch, to find the modules and files that it uses. Each optimizer,
        schedule, loss and value of `data.args` is checked.

        Args:
            config: The base config of the space.
            cache: The cache that receives the entries.
            format_version: The experiment's format. In format 1 the traced files do not affect the fingerprints.
            variants: The space's boundary configs. They must include each optimizer, schedule and loss.

        Raises:
            InputError: The data, the model, the task, or an optimizer, a schedule or a loss is invalid.
        """
        task = TaskSource.resolve(config.task.name, cache, format_version)
        task_class = task.load(cache)
        settings = get_task_settings(task_class, config.task)
        configs = [config, *variants]
        check_loss_settings(configs, task_class)
        training_code = TrainingCode.locate(configs, cache, format_version)
        model = resolve_model(config.model, cache, format_version)
        request = DataRequest(config.data, settings, cache, model.needs, format_version=format_version)
        components = cls(open_data(task_class, request), model, task, training_code)
        check_dataset_args(components.data, [item.data.args for item in configs], cache)
        if not components._codes:
            if any(map(has_custom_component, configs)):
                components._run_configs(configs, cache, ())
            return components
        dependencies = trace_dependencies(components._codes, cache, partial(components._run_configs, configs, cache))
        components = components._replace_codes(dependencies.codes)
        if format_version == 1:
            return components
        return replace(components, model=replace(components.model, dependency_fingerprint=dependencies.fingerprint))

    @property
    def fingerprints(self) -> dict[str, str]:
        parts = {"data": self.data.fingerprint, "model": self.model.fingerprint, "task": self.task.fingerprint}
        return parts | self.training_code.fingerprints

    @property
    def entries(self) -> tuple[str, ...]:
        code_entries = [entry for code in self.training_code.codes.values() for entry in code.entries]
        return tuple(dict.fromkeys([*self.data.entries, *self.model.entries, *self.task.entries, *code_entries]))

    def create_task(self, config: Config, cache: Cache, device: torch.device) -> Task:
        """Create a task from unmodified module state. The next model that is built shares the task's import.

        Raises:
            InputError: The task's settings are invalid, or its code called `sys.exit`.
        """
        task = self._create_fresh_task(config, cache, device)
        if isinstance(self.task.origin, Code) and self.model.needs_reference:
            # The reference model changes module state, so it must not come between a task and its model.
            with suppress(InputError):
                self.model.build_reference(cache, config.model.args, task.model_hints())
            task = self._create_fresh_task(config, cache, device)
        return task

    def intercept_files(self, cache: Cache) -> AbstractContextManager[None]:
        """Return a context for training, in which the user's code reads the launch's version of its files."""
        if not self._codes:
            return nullcontext()
        if not hasattr(self._local, "recorder"):
            self._local.recorder = DependencyRecorder(self._codes, cache)
        return self._local.recorder.activate()

    def pop_late_files(self) -> dict[str, str]:
        """Return the digests of the files that were first used under `intercept_files`, each of them once."""
        return self._local.recorder.pop_digests() if hasattr(self._local, "recorder") else {}

    def check_late_files(self, digests: Mapping[str, str]) -> None:
        """Raise an `InputError` if a file from `pop_late_files` has changed."""
        if self._codes:
            check_digests(digests, self._codes)

    @property
    def _codes(self) -> list[Code]:
        candidates = (self.model.code, self.task.origin, *self.training_code.codes.values())
        return [code for code in candidates if isinstance(code, Code)]

    def _replace_codes(self, codes: Sequence[Code]) -> TrialComponents:
        model = self.model
        task = self.task
        remaining = iter(codes)
        if model.code:
            model = replace(model, factory=UserFactory(next(remaining)))
        if isinstance(task.origin, Code):
            task = TaskSource(next(remaining))
        training_code = TrainingCode(dict(zip(self.training_code.codes, remaining, strict=True)))
        return TrialComponents(self.data, model, task, training_code)

    def _create_fresh_task(self, config: Config, cache: Cache, device: torch.device) -> Task:
        task_class = self.task.load_fresh(cache)
        settings = get_task_settings(task_class, config.task)
        try:
            with self.task.intercept_files(cache):
                return task_class(Context(config, self.data, device, cache), **settings)
        except SystemExit as error:
            raise InputError(f"task.name: creating {task_class.__name__} failed: {describe_failure(error)}") from error

    def _run_configs(self, configs: Sequence[Config], cache: Cache, codes: Sequence[Code]) -> None:
        components = self._replace_codes(codes)
        unchecked_configs = list(filter(has_custom_component, configs))
        for config in _select_distinct_configs(configs):
            checker = None
            try:
                with fork_seeded_rng(0):
                    task = components.create_task(config, cache, torch.device("cpu"))
                    model = components.model.build(cache, config.model.args, task.model_hints())
                    task.loss(model.eval(), task.get_example_batch())
                    if unchecked_configs:
                        checker = TrainingChecker(components.training_code, cache, task, model)
            except SystemExit as error:
                raise InputError(f"The model or task exited on the first batch: {describe_failure(error)}") from error
            except Exception:  # The preflight check, or the trial with this config, reports it.
                continue
            if checker:
                with fork_seeded_rng(0):
                    checker.check_configs(unchecked_configs)
                unchecked_configs = []
            if not codes:
                return


def open_data(task: type[Task], request: DataRequest) -> Data:
    """Call `task.open_data`, and convert any failure in it to an `InputError`."""
    try:
        return task.open_data(request)
    except HarnessError:
        raise
    except OSError as error:
        raise InputError(f"data.source: {error}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"data.source: {task.__name__}.open_data failed: {describe_failure(error)}") from error


def _select_distinct_configs(configs: Iterable[Config]) -> list[Config]:
    """Return the first config, and each one that has a new value, other than a float, for the model or the task."""
    selected: list[Config] = []
    seen_values: set[str] = set()
    for config in configs:
        items = [*config.model.args.items(), *config.task.settings.items()]
        values = {json.dumps(item, default=repr) for item in items if not isinstance(item[1], float)}
        if not selected or not values <= seen_values:
            selected.append(config)
            seen_values |= values
        if len(selected) == MAX_TRACED_CONFIGS:
            break
    return selected
