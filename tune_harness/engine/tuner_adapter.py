"""Adapts the built-in loop's runner to a user's own `tune.Tuner`, where Tune stores the checkpoints."""

import json
import math
import os
from pathlib import Path
from typing import Any, cast

from ray import tune

from tune_harness.cache import Cache
from tune_harness.engine.tuner_checkpoints import RESULT_FILE, TunerCheckpointManager
from tune_harness.engine.worker import get_assigned_gpus
from tune_harness.experiment.ranking import EpochMetrics
from tune_harness.search.jobs import EpochResult, Job, WorkerInfo
from tune_harness.space import Space
from tune_harness.tasks.base import Task
from tune_harness.training import checkpoint
from tune_harness.trial.loop_runner import LoopRunner, LoopRunnerFactory, LoopWorkload
from tune_harness.trial.preflight import get_objective


class TunerAdapter:
    """Runs one Tune trial.

    Args:
        trainable: The trainable that Tune calls.
        values: The trial's config, with the keys of a space file.
        previous: The adapter of the actor's last trial, whose opened data is reused if it is the same.
    """

    def __init__(self, trainable: tune.Trainable, values: dict[str, Any], previous: TunerAdapter | None) -> None:
        space = Space.load(values, (), Path(os.environ.get("TUNE_ORIG_WORKING_DIR", ".")))
        config = space.base
        resources = trainable.trial_resources
        threads = max(1, int(resources.head_cpus)) if isinstance(resources, tune.PlacementGroupFactory) else 1
        data = config.data.model_copy(update={"augment": None})
        self._factory_key = data, config.model, config.task, config.device, threads
        if previous:
            previous._runner.close()
        if previous and previous._factory_key == self._factory_key:
            self._factory: LoopRunnerFactory = previous._factory
        else:
            cache = Cache.open()
            worker = WorkerInfo(gpus=get_assigned_gpus(), threads=threads)
            self._factory = LoopWorkload.open(space, cache).create_runner_factory(space, cache, worker)
        self._runner: LoopRunner = self._factory.create_runner(Job(trainable.trial_id, config))
        self._trainable = trainable
        self._config = config
        self._objective = get_objective(config, cast(Task, self._runner.trainer.task))
        self._manager: TunerCheckpointManager | None = None
        self._files: Any = None
        """The checkpoint of the last epoch, which the runner has already made."""
        self._row: EpochMetrics = {"epoch": 0}
        self._best_row: EpochMetrics | None = None

    def step(self) -> dict[str, Any]:
        """Train one epoch, and return Tune's result."""
        self._open_manager()
        # A restore or a clone may have brought the trial to its end already.
        if self._row["epoch"] < self._config.epochs:
            results = self._runner.train_until(math.inf)
            result = next((result for result in results if isinstance(result, EpochResult)), None)
            if result is None or result.checkpoint is None:
                task = cast(Task, self._runner.trainer.task)
                metrics = dict.fromkeys([*(f"val_{name}" for name in task.get_metric_modes()), "train_loss"], math.nan)
                return {"epoch": self._row["epoch"] + 1, **metrics, "diverged": True, "done": True}
            self._row = result.row
            self._files = result.checkpoint.files
        self._best_row = self._objective.select_best([self._best_row or {}, self._row])
        return {
            **{key: math.nan if value is None else value for key, value in self._row.items()},
            "best_epoch": (self._best_row or self._row)["epoch"],
            "diverged": False,
            "done": self._row["epoch"] >= self._config.epochs,
            "should_checkpoint": True,
        }

    def save_checkpoint(self, directory: str) -> None:
        self._open_manager()
        files = self._files or self._runner.save_checkpoint().files
        self._files = None
        checkpoint.write_files(directory, {**files, RESULT_FILE: json.dumps(self._row).encode()})

    def load_checkpoint(self, directory: str) -> None:
        self._runner.load_checkpoint(checkpoint.read_files(directory))
        self._row = json.loads(Path(directory, RESULT_FILE).read_bytes())
        self._files = None

    def rotate_checkpoints(self, path: str) -> None:
        """Register the checkpoint that Tune has just stored at `path`, and delete those that it replaces."""
        if self._manager and not self._runner.trainer.steps_done:
            self._manager.add_checkpoint(path, self._row, self._objective, self._config.checkpoints.keep_every)

    def resolve_restore_point(self, requested: Any) -> Any:
        self._open_manager()
        if self._manager is None:
            return requested
        return self._manager.resolve_restore_point(requested)

    def _open_manager(self) -> None:
        """Not done at setup: a slow worker is still set up for a trial that Tune has since given to a free one."""
        if self._manager is None:
            self._manager = TunerCheckpointManager.open(self._trainable)
            if self._manager:
                self._best_row = self._objective.select_best(self._manager.rows.values())
