"""Running the driver's jobs inside an actor, one after another."""

import gc
import socket
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import ray

from tune_harness import errors
from tune_harness.cache import Cache
from tune_harness.engine.cache_server import fetch_entries
from tune_harness.engine.gpu_usage import GpuUtilization, measure_gpu_utilization
from tune_harness.experiment.events import TrialState
from tune_harness.search.jobs import EndResult, EpochResult, Job, ProgressResult, StepResult, WorkerInfo
from tune_harness.space import Space
from tune_harness.space.durations import parse_duration
from tune_harness.trial.results import describe_error
from tune_harness.trial.runner import TrialRunner, Workload

STEP_SECONDS = 2.0
"""The longest time between two replies, apart from one training step and a validation."""
_IDLE_SECONDS = 0.2
"""Tune calls `step` again at once, so a worker without a job sleeps."""


@dataclass(frozen=True)
class WorkerContext:
    """What all jobs of a search share."""

    space: Space
    workload: Workload
    threads: int
    cache: Cache | None
    """None for each node's own."""
    cache_server: Any
    """The actor from which a node fetches missing cache entries, or None if all workers share the driver's cache."""
    is_command_line: bool = field(default_factory=errors.is_command_line.get)
    """Whether error messages spell options as flags."""


@dataclass(frozen=True)
class StartupReply:
    """A worker's first reply."""

    info: WorkerInfo
    node_id: str
    error: str | None = None
    """Why the worker cannot run any trial, such as an unusable GPU or a full disk."""


@dataclass(frozen=True)
class StepReply:
    """Each later reply. Without a job it has no results."""

    results: list[StepResult] = field(default_factory=list)
    is_suspended: bool = False
    """Whether this answers `suspend_job`."""
    is_reusable: bool = True
    """Whether the worker could take another job if this one ended now."""
    gpu_utilization: GpuUtilization | None = None


class Worker:
    """Adapts a `TrialRunner` to Tune's `step`. The driver's calls only set up what the next `step` does."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._has_started = False
        self._job: Job | None = None
        self._runner: TrialRunner | None = None
        self._should_suspend = False
        self._should_measure_gpu = False
        self._checkpoint_time = 0.0

    def assign_job(self, job: Job | None, should_measure_gpu: bool = False) -> None:
        """End the current job, and take `job` unless it is None."""
        self._close_runner()
        self._job = job
        self._should_suspend = False
        self._should_measure_gpu = should_measure_gpu
        self._checkpoint_time = time.monotonic()

    def suspend_job(self) -> None:
        """Make the next step return a checkpoint of the trial and not train."""
        self._should_suspend = True

    def step(self) -> StartupReply | StepReply:
        errors.is_command_line.set(self._context.is_command_line)
        if not self._has_started:
            self._has_started = True
            return self._start()
        if self._job is None:
            time.sleep(_IDLE_SECONDS)
            return StepReply()
        try:
            results = self._run_job(self._job)
        except (Exception, SystemExit) as error:
            results = [describe_error(error)]
        if any(isinstance(result, EndResult) and result.state == TrialState.FAILED for result in results):
            self._close_runner()
            gc.collect()
            is_reusable = self._factory.is_usable()
        else:
            is_reusable = self._runner is None or self._runner.can_close
        utilization = measure_gpu_utilization() if self._should_measure_gpu else None
        return StepReply(list(map(_wrap_files, results)), self._should_suspend, is_reusable, utilization)

    def _start(self) -> StartupReply:
        context = self._context
        info = WorkerInfo(socket.gethostname(), get_assigned_gpus(), context.threads)
        node_id = ray.get_runtime_context().get_node_id()
        try:
            cache = context.cache or Cache.open()
            if context.cache_server:
                fetch_entries(context.cache_server, context.workload.entries, cache)
            self._factory = context.workload.create_runner_factory(context.space, cache, info)
        except Exception as error:
            return StartupReply(info, node_id, describe_error(error).error)
        return StartupReply(info, node_id)

    def _run_job(self, job: Job) -> list[StepResult]:
        if job.is_test:
            return self._factory.evaluate_checkpoint(job)
        if self._should_suspend:
            return self._save_checkpoint()
        if self._runner is None:
            self._runner = self._factory.create_runner(job)
            if job.files:
                self._runner.load_checkpoint(job.files)
            self._job = replace(job, files=None)
        checkpoint_deadline = self._checkpoint_time + parse_duration(job.config.checkpoints.every)
        results = self._runner.train_until(min(time.monotonic() + STEP_SECONDS, checkpoint_deadline))
        if any(isinstance(result, EpochResult | EndResult) for result in results):
            self._checkpoint_time = time.monotonic()
        elif time.monotonic() >= checkpoint_deadline:
            results += self._save_checkpoint()
        return results

    def _save_checkpoint(self) -> list[StepResult]:
        self._checkpoint_time = time.monotonic()
        checkpoint = self._runner.save_checkpoint() if self._runner else None
        if checkpoint is None:
            return []
        return [ProgressResult(checkpoint=checkpoint)]

    def _close_runner(self) -> None:
        runner = self._runner
        self._runner = None
        if runner:
            runner.close()


def get_assigned_gpus() -> tuple[str, ...]:
    """Return the ids of the GPUs that Ray gave this process."""
    if not ray.is_initialized():
        return ()
    return tuple(map(str, ray.get_gpu_ids()))


def _wrap_files(result: StepResult) -> StepResult:
    """Wrap a checkpoint's files in arrays: Ray passes those through shared memory, but copies bytes twice."""
    if not isinstance(result, EpochResult | ProgressResult) or result.checkpoint is None:
        return result
    files: Any = {name: np.frombuffer(content, np.uint8) for name, content in result.checkpoint.files.items()}
    return replace(result, checkpoint=replace(result.checkpoint, files=files))
