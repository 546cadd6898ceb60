"""The runner of a user's training function (`objective`)."""

import contextvars
import gc
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

import torch

from tune_harness import seeds
from tune_harness.cache import Cache
from tune_harness.experiment.checkpoints import Files
from tune_harness.experiment.events import TrialState
from tune_harness.search.jobs import (
    CheckpointData,
    EndResult,
    EpochResult,
    FilesResult,
    Job,
    SettingsResult,
    StepResult,
    WorkerInfo,
)
from tune_harness.trial.device import is_usable, select_device, set_thread_count
from tune_harness.trial.handle import ReportError, Trial, TrialExit
from tune_harness.trial.results import describe_error
from tune_harness.usercode import (
    Code,
    DependencyRecorder,
    ReadFilter,
)

_BATCH_SECONDS = 0.25
"""Reports that need no decision are collected for this long, so that the function does not wait for the driver."""
_COLLECTION_FACTOR = 50
"""Garbage is collected between two trials once they have run this many times as long as the last collection."""


class FunctionRunner:
    """Implements `TrialRunner`. The function runs in a thread, which waits in `report` when the driver must act."""

    def __init__(self, factory: FunctionRunnerFactory, job: Job) -> None:
        self._factory = factory
        self._job = replace(job, files=None)
        self._thread: threading.Thread | None = None
        self._condition = threading.Condition()
        self._results: list[StepResult] = [SettingsResult()]
        self._has_unsent_epoch = False
        self._is_waiting = False
        self._has_returned = False
        self._is_closed = False

    @property
    def can_close(self) -> bool:
        return self._thread is None or self._is_waiting or self._has_returned

    def train_until(self, deadline: float) -> list[StepResult]:
        with self._condition:
            if self._thread is None:
                context = contextvars.copy_context()
                self._thread = threading.Thread(target=context.run, args=(self._run_function,), daemon=True)
                self._thread.start()
            if not self._results:  # The driver has seen every report, and wants more.
                self._is_waiting = False
                self._condition.notify_all()
            self._condition.wait_for(lambda: self._has_unsent_epoch or self.can_close, deadline - time.monotonic())
            self._condition.wait_for(lambda: self.can_close, min(_BATCH_SECONDS, deadline - time.monotonic()))
            results = self._results
            self._results = []
            self._has_unsent_epoch = False
        return results

    def save_checkpoint(self) -> CheckpointData | None:
        return None

    def load_checkpoint(self, files: Files) -> None:
        self._job = replace(self._job, files=files)

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        if self._thread:
            self._thread.join()
        self._factory.collect_garbage()

    def _run_function(self) -> None:
        factory = self._factory
        try:
            with factory.recorder.activate():
                function: Any = factory.code.load_fresh(factory.cache)
                trial = Trial(self._job, factory.device, self._submit_epoch)
                set_thread_count(factory.threads)
                seeds.seed_globals(trial.seed % 2**32, factory.device)
                has_score = trial._finish(_call_function(function, trial, self._job))
        except BaseException as error:
            result = replace(describe_error(error), is_fatal=isinstance(error, ReportError))
        else:
            result = EndResult(TrialState.COMPLETED)
            if not has_score:
                result = EndResult(TrialState.DIVERGED, f"{self._job.metric} was never finite")
        with self._condition:  # After `close` nobody reads the result.
            self._add_result(result)
            self._has_returned = True
            self._condition.notify_all()

    def _submit_epoch(self, result: EpochResult) -> None:
        with self._condition:
            if not self._is_closed:
                self._add_result(result)
                self._has_unsent_epoch = True
                epoch = result.row["epoch"]
                # After the last epoch the driver decides nothing, so that result can share a reply with the end.
                is_last = epoch == self._job.config.epochs
                self._is_waiting = not is_last and (result.checkpoint is not None or epoch in self._job.rungs)
                self._condition.notify_all()
                self._condition.wait_for(lambda: self._is_closed or not self._is_waiting)
            if self._is_closed:
                raise TrialExit

    def _add_result(self, result: StepResult) -> None:
        if digests := self._factory.recorder.pop_digests():
            self._results.append(FilesResult(digests))
        self._results.append(result)


class FunctionRunnerFactory:
    """Implements `RunnerFactory` for a user's function."""

    def __init__(self, code: Code, cache: Cache, device: torch.device, threads: int, launch_time_ns: int) -> None:
        self.code = code
        self.cache = cache
        self.device = device
        self.threads = threads
        self.recorder = DependencyRecorder([code], cache, ReadFilter(launch_time_ns))
        self._next_collection_time = 0.0

    @classmethod
    def create(cls, code: Code, cache: Cache, device_name: str, worker: WorkerInfo, launch_time_ns: int) -> Self:
        """Prepare this process for the function's trials, and return their factory."""
        if not worker.gpus or device_name == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves all GPUs visible to a worker that has none.
        # Only a forked process, such as a DataLoader's worker, has the user's modules under their private names.
        multiprocessing.set_start_method("fork", force=True)
        return cls(code, cache, select_device(device_name, worker.gpus), worker.threads, launch_time_ns)

    def create_runner(self, job: Job) -> FunctionRunner:
        return FunctionRunner(self, job)

    def evaluate_checkpoint(self, job: Job) -> list[StepResult]:
        raise NotImplementedError("A function has no test split.")

    def is_usable(self) -> bool:
        return is_usable(self.device)

    def collect_garbage(self) -> None:
        """Free the models that ended trials left in reference cycles, at a bounded cost for very short trials."""
        start_time = time.monotonic()
        if start_time >= self._next_collection_time:
            gc.collect()
            end_time = time.monotonic()
            self._next_collection_time = end_time + _COLLECTION_FACTOR * (end_time - start_time)


def _call_function(function: Callable[[Trial], Any], trial: Trial, job: Job) -> Any:
    """Return the function's result, or None if it was unwound. The process-wide settings that it changed are reset."""
    with ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.enter_context(suppress(TrialExit))
        if job.start_epoch == trial.epochs:
            # After a fault behind the last report, the loop has no iteration, and its variables stay unbound.
            stack.enter_context(suppress(UnboundLocalError))
        return function(trial)
    return None
