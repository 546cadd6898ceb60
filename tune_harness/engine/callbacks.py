"""Calling users' Tune callbacks with our trials and epochs.

They cannot be passed to Tune, whose own trials are worker slots that run many of ours.
"""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.logger import TBXLoggerCallback

from tune_harness.engine import ray_compat
from tune_harness.errors import InputError
from tune_harness.experiment.events import TrialState
from tune_harness.experiment.reader import get_trial_config
from tune_harness.experiment.state import TrialRecord
from tune_harness.experiment.storage import LocalStorage, Storage
from tune_harness.experiment.writer import JournalWriter
from tune_harness.messages import get_logger
from tune_harness.space import Space
from tune_harness.usercode import describe_failure

logger = get_logger(__name__)


class Callbacks:
    """A context manager that calls `callbacks`, and Tune's TensorBoard logger if `tensorboard` is set."""

    def __init__(self, callbacks: Sequence[Any], tensorboard: bool, space: Space, writer: JournalWriter) -> None:
        if not isinstance(callbacks, list | tuple) or not all(
            isinstance(callback, tune.Callback) for callback in callbacks
        ):
            raise InputError(f"callbacks is {callbacks!r}, but must be a list of ray.tune.Callback objects.")
        self._callbacks = list(callbacks)
        self._space = space
        self._state = writer.state
        self._storage = writer.storage
        self._reported_counts = {record.id: len(record.history) for record in self._state.all_trials.values()}
        self._unfinished_ids = set(self._state.unfinished)
        self._trials: list[_TuneTrialView] = []
        self._open_trials: dict[str, _TuneTrialView] = {}
        self._iteration = 0
        if tensorboard:
            self._callbacks.append(TBXLoggerCallback())
            logger.info(f"Curves:  {get_log_directory(self._storage)}, for tensorboard --logdir")

    def __enter__(self) -> Self:
        for callback in self._callbacks:
            callback.setup(stop=None, num_samples=self._space.trials, total_num_samples=self._space.trials)
        return self

    def __exit__(self, *error: object) -> None:
        self.update()
        # Loggers hold a run open, and wait for it, until they hear that its trial has ended.
        for trial_id in list(self._open_trials):
            self._close_trial(trial_id, has_failed=True)
        self._call_hook("on_experiment_end")

    def update(self) -> None:
        """Report the epochs and the ends of trials since the last call."""
        if not self._callbacks:
            return
        self._iteration += 1
        self._call_hook("on_step_begin")
        for record in self._state.all_trials.values():
            if record.id in self._unfinished_ids or record.id not in self._reported_counts or not record.ended:
                self._report_trial(record)
        self._call_hook("on_step_end")

    def _report_trial(self, record: TrialRecord) -> None:
        rows = record.history[self._reported_counts.get(record.id, 0) :]
        self._reported_counts[record.id] = len(record.history)
        if record.id not in self._open_trials and (rows or record.ended or record.state == TrialState.RUNNING):
            self._open_trials[record.id] = _TuneTrialView(record, self._space, self._storage)
            self._trials.append(self._open_trials[record.id])
            self._call_hook("on_trial_start", trial=self._open_trials[record.id])
        for row in rows:
            self._call_hook(
                "on_trial_result",
                trial=self._open_trials[record.id],
                result=self._open_trials[record.id].add_result(record, row),
            )
        if record.ended:
            self._unfinished_ids.discard(record.id)
            self._close_trial(record.id, has_failed=record.state in (TrialState.FAILED, TrialState.DIVERGED))
        else:
            self._unfinished_ids.add(record.id)

    def _close_trial(self, trial_id: str, has_failed: bool) -> None:
        trial = self._open_trials.pop(trial_id)
        trial.status = TuneTrial.ERROR if has_failed else TuneTrial.TERMINATED
        self._call_hook("on_trial_error" if has_failed else "on_trial_complete", trial=trial)

    def _call_hook(self, hook: str, **arguments: Any) -> None:
        """Call `hook` on each callback. One that raises is removed, so that a tracking server cannot end a search."""
        for callback in list(self._callbacks):
            try:
                getattr(callback, hook)(iteration=self._iteration, trials=self._trials, **arguments)
            except Exception as error:
                self._callbacks.remove(callback)
                logger.warning(
                    f"The search goes on without {type(callback).__name__}. Its {hook}: {describe_failure(error)}"
                )


def get_log_directory(storage: Storage) -> Path:
    """Return the local directory for loggers' files."""
    if isinstance(storage, LocalStorage):
        return storage.root / "logs" / "trials"
    return Path("tune-harness-logs", storage.location.partition("://")[2]).absolute()


class _TuneTrialView(TuneTrial):
    """Tune's trial class around one of our trials. Tune never runs it."""

    def __init__(self, record: TrialRecord, space: Space, storage: Storage) -> None:
        self._log_directory = get_log_directory(storage) / record.id
        self._experiment_name = Path(storage.location).name
        self._groups = list(space.base.groups) if space.is_builtin else []
        super().__init__(
            "Trainable",
            config=get_trial_config(space, record).to_json_dict(),
            # Weights & Biases takes it as the id of its run, which no other search or launch may have.
            trial_id=f"{record.id}_{uuid.uuid4().hex[:8]}",
            evaluated_params={key: _to_scalar(value) for key, value in space.get_sampled_values(record.params).items()},
            trial_name_creator=lambda _: f"{self._experiment_name}_{record.id}",
            stub=True,
        )
        self.status = TuneTrial.RUNNING
        self.init_local_path()

    @property
    def experiment_dir_name(self) -> str:
        return self._experiment_name

    @property
    def local_path(self) -> str:
        return str(self._log_directory)

    def init_local_path(self) -> None:
        self._log_directory.mkdir(parents=True, exist_ok=True)

    def add_result(self, record: TrialRecord, row: dict[str, Any]) -> dict[str, float]:
        """Return one epoch as Tune's loggers expect it: flat, and all numbers."""
        result = {key: float("nan") if value is None else value for key, value in row.items()}
        if self._groups:
            rates: Any = result.pop("lr")
            result |= {f"lr/{group}": rate for group, rate in zip(self._groups, rates, strict=True)}
        result |= {"training_iteration": row["epoch"], "time_total_s": sum(record.seconds[: row["epoch"]])}
        ray_compat.set_last_result(self, dict(result))
        return result


def _to_scalar(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else str(value)
