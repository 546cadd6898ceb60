"""The `ray.tune.Trainable` behind the commands. It also runs under a user's own `tune.Tuner`."""

import gc
import shutil
import signal
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from tune_harness.engine.worker import Worker, WorkerContext
from tune_harness.search.jobs import Job

if TYPE_CHECKING:
    from tune_harness.engine.tuner_adapter import TunerAdapter

SLOT_KEY = "harness"
"""In the config of a Tune trial that is one of our worker slots, and in its results."""


class Trainable(tune.Trainable):
    """Under a user's `Tuner`, its config is a space with a value in place of every domain, and a step is one epoch.

    Under the commands it is a worker slot: the driver assigns it one job after another, and stores the checkpoints.
    """

    _worker: Worker
    _adapter: TunerAdapter | None = None

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        if SLOT_KEY in config:
            return tune.PlacementGroupFactory([config[SLOT_KEY]["resources"]])
        has_gpus = ray.is_initialized() and "GPU" in ray.cluster_resources() and config.get("device") != "cpu"
        return tune.PlacementGroupFactory([{"CPU": 1, "GPU": int(has_gpus)}])

    def setup(self, config: dict[str, Any]) -> None:
        # A private cluster blocks SIGTERM, but the user's code must be able to end its own child processes.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        if SLOT_KEY in config:
            shutil.rmtree(self.logdir, ignore_errors=True)
            return
        # Imported here, since the driver imports this module and need not wait for torch.
        from tune_harness.engine.tuner_adapter import TunerAdapter

        self._adapter = TunerAdapter(self, config, previous=self._adapter)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        if self._adapter:
            return self._adapter.step()
        return {SLOT_KEY: self._worker.step()}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        assert self._adapter
        self._adapter.save_checkpoint(checkpoint_dir)

    def load_checkpoint(self, checkpoint: Any) -> None:
        assert self._adapter
        self._adapter.load_checkpoint(checkpoint)

    def save(self, checkpoint_dir: str | None = None) -> Any:
        assert self._adapter
        result: Any = super().save(checkpoint_dir)
        self._adapter.rotate_checkpoints(result.checkpoint.path)
        return result

    def restore(self, checkpoint_path: Any) -> None:
        assert self._adapter
        super().restore(self._adapter.resolve_restore_point(checkpoint_path))

    def create_worker(self, context: WorkerContext) -> None:
        """Make this actor a worker slot. Ray has unpickled `context`, and so imported what the workload needs."""
        gc.freeze()
        # Ray's handler raises SystemExit inside the user's code, where a preemption would look like a trial's failure.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._worker = Worker(context)

    def assign_job(self, job: Job | None, should_measure_gpu: bool = False) -> None:
        self._worker.assign_job(job, should_measure_gpu)

    def suspend_job(self) -> None:
        self._worker.suspend_job()
