"""`tune_harness.Trial`: what a user's training function gets."""

import copy
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from tune_harness import seeds
from tune_harness.errors import HarnessError, format_suggestion
from tune_harness.experiment.checkpoints import Files
from tune_harness.search.jobs import CheckpointData, EpochResult, Job
from tune_harness.space.kinds import ObjectiveConfig
from tune_harness.trial.function_checkpoint import deserialize_function_checkpoint, serialize_function_checkpoint

_RESERVED_NAMES = ("epoch", "elapsed")


class TrialExit(BaseException):
    """Unwinds a function whose trial is pruned, paused or stopped. `except Exception` does not catch it."""


class ReportError(HarnessError):
    """The function used its `Trial` in a way that would fail every trial."""


class Trial:
    """One trial of a user's training function. The harness creates it.

    Attributes:
        id: The trial's id, as `status` shows it.
        params: The space's `params`, with a value in place of every domain.
        epochs: The number of reports that a complete trial makes.
        seed: The seed of the global generators of `random`, NumPy and PyTorch, which is already set.
        device: The trial's GPU, or the CPU.
        rank: This process's index among those of the trial.
        world_size: The number of the trial's processes.
    """

    rank = 0
    world_size = 1

    def __init__(self, job: Job, device: torch.device, submit: Callable[[EpochResult], None]) -> None:
        self.id = job.trial_id
        self.params: dict[str, Any] = copy.deepcopy(cast(ObjectiveConfig, job.config).params)
        self.epochs: int = job.config.epochs
        self.seed: int = job.config.seed
        self.device = device
        self._metric = job.metric or ""
        self._submit = submit
        self._files = job.files
        self._start_epoch = job.start_epoch
        self._epoch = job.start_epoch
        self._epoch_start_time = time.monotonic()
        self._random_state: dict[str, Any] | None = None
        self._has_called_load = False
        self._has_read_start_epoch = False
        self._reads_start_epoch_after_load = False
        self._should_restore_on_load = False
        self._reported_names: set[str] = set()
        self._has_finite_score = False

    @property
    def start_epoch(self) -> int:
        """The number of epochs that the checkpoint of `load_checkpoint` has finished, or 0.

        The first read after `load_checkpoint` marks the start of the loop, and sets the global generators to their
        state at the checkpoint. Code before it, such as a random split, draws the same numbers as in the first run.
        """
        self._has_read_start_epoch = True
        if self._has_called_load and not self._reads_start_epoch_after_load and not self._has_reported:
            self._reads_start_epoch_after_load = True
            self._restore_random_state()
        return self._start_epoch

    @property
    def _has_reported(self) -> bool:
        return self._epoch > self._start_epoch

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Return the checkpoint to continue from, with its tensors on the CPU, or None at the trial's start.

        If the function does not read `start_epoch` afterward, this call restores the global generators.
        """
        checkpoint = self._read_checkpoint()
        if self._should_restore_on_load:
            self._restore_random_state()
        return checkpoint

    def report(self, metrics: Mapping[str, Any] | float, checkpoint: Mapping[str, Any] | None = None) -> None:
        """End an epoch.

        Args:
            metrics: Numbers or one-element tensors by name, or the value of `search.metric` alone.
            checkpoint: All that the function needs to continue after this epoch. It is serialized before this call
                returns. `export` writes the `state_dict` under `"model"`.

        Raises:
            TrialExit: The trial is pruned, paused or stopped, or has made `epochs` reports. Let it propagate.
            HarnessError: A metric is not a number, or the checkpoint cannot be stored.
        """
        if self._files is not None and not self._has_called_load:
            raise ReportError(
                f"Trial {self.id} continues after epoch {self._start_epoch}, but the function called report() without "
                "calling load_checkpoint()."
            )
        if self._epoch == self.epochs == 1:
            raise ReportError(
                "The function reported twice, but epochs is 1. Set epochs to the number of reports of a complete trial."
            )
        if self._epoch == self.epochs:
            raise TrialExit
        row = {"epoch": self._epoch + 1, **self._convert_metrics(metrics)}
        can_resume = checkpoint is not None and (self._has_called_load or self._has_read_start_epoch)
        data = None
        if checkpoint is not None:
            data = CheckpointData(self._epoch + 1, 0, self._serialize_checkpoint(checkpoint, can_resume))
        self._epoch += 1
        self._random_state = None
        seconds = time.monotonic() - self._epoch_start_time
        # Without the metric, the trial runs to its end, so that a misspelled name fails the first trial.
        can_pause = can_resume and self._metric in row
        self._submit(EpochResult(row, seconds, checkpoint=data, can_pause=can_pause, can_complete=False))
        self._epoch_start_time = time.monotonic()

    def _read_checkpoint(self) -> dict[str, Any] | None:
        """Return what `load_checkpoint` does, and leave the global generators unchanged."""
        self._has_called_load = True
        if self._files is None:
            return None
        checkpoint, resume_state = deserialize_function_checkpoint(self._files)
        if not self._has_reported:
            self._random_state = resume_state["random"]
            self._should_restore_on_load = not resume_state["reads_start_epoch_after_load"]
            self._reported_names = resume_state["reported_names"]
            self._has_finite_score = resume_state["has_finite_score"]
        return checkpoint

    def _finish(self, return_value: Any) -> bool:
        """Take the function's return value as its only report if it made none. Return whether it has a score."""
        is_return_value_reported = self._epoch == 0 and return_value is not None
        if is_return_value_reported:
            self.report(return_value)
        if self._start_epoch and not self._has_called_load:
            return True
        if self._metric not in self._reported_names:
            detail = "It called no trial.report() and returned None."
            if self._reported_names:
                names = sorted(self._reported_names)
                detail = f"It reported {', '.join(names)}. {format_suggestion(self._metric, names)}".rstrip()
            elif self._epoch:
                detail = "Its reports had no metrics."
            if return_value is not None and not is_return_value_reported:
                detail += " Its return value is ignored, because it called trial.report()."
            raise ReportError(f"search.metric is '{self._metric}', but the function never reported it. {detail}")
        return self._has_finite_score

    def _convert_metrics(self, metrics: Mapping[str, Any] | float) -> dict[str, float | None]:
        if not isinstance(metrics, Mapping):
            metrics = {self._metric: metrics}
        converted = {}
        for name, value in metrics.items():
            if name in _RESERVED_NAMES:
                continue
            try:
                number = math.nan if value is None else float(value.item() if hasattr(value, "item") else value)
            except TypeError, ValueError, RuntimeError:
                raise ReportError(
                    f"The metric '{name}' must be one number, but the function reported a {type(value).__name__}."
                ) from None
            converted[str(name)] = number if math.isfinite(number) else None
        self._reported_names.update(converted)
        self._has_finite_score |= converted.get(self._metric) is not None
        return converted

    def _serialize_checkpoint(self, checkpoint: Mapping[str, Any], can_resume: bool) -> Files:
        if not isinstance(checkpoint, Mapping):
            raise ReportError(
                f"checkpoint must be a dict, such as {{'model': model.state_dict()}}, but is a "
                f"{type(checkpoint).__name__}."
            )
        resume_state = None
        if can_resume:
            resume_state = {
                "random": seeds.get_random_state(self.device),
                "reads_start_epoch_after_load": self._reads_start_epoch_after_load,
                "reported_names": self._reported_names,
                "has_finite_score": self._has_finite_score,
            }
        try:
            return serialize_function_checkpoint(checkpoint, resume_state)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ReportError(
                f"The checkpoint cannot be stored ({type(error).__name__}: {error}). It must hold only what torch.save "
                "can write, such as state_dicts and numbers."
            ) from error

    def _restore_random_state(self) -> None:
        if self._random_state is not None:
            seeds.restore_random_state(self._random_state, self.device)
