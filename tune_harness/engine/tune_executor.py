"""Running the controller's jobs on Ray Tune.

Each Tune trial is a worker slot: Tune places its actor and calls `step()` in a loop, and this module assigns it one job
after another. Tune's snapshot, retries and checkpoints are not used, since they are not atomic and omit the state of
the scheduler.
"""

import itertools
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial

from tune_harness.engine import ray_compat, resources, tune_hooks
from tune_harness.engine.cluster import Cluster, set_environment
from tune_harness.engine.gpu_allocator import GpuAllocator
from tune_harness.engine.nodes import check_nodes
from tune_harness.engine.resources import TrialResources
from tune_harness.engine.trainable import SLOT_KEY, Trainable
from tune_harness.engine.worker import StartupReply, StepReply, WorkerContext
from tune_harness.errors import HarnessError
from tune_harness.messages import get_logger
from tune_harness.search.controller import SearchController
from tune_harness.search.jobs import EndResult, EpochResult, WorkerInfo

logger = get_logger(__name__)

_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",
    # Tune passes this to the actors. A slot's directory is removed at once, and torch cannot load from a deleted one.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    # `suggest_slot` limits the slots itself, by the nodes that are alive at the moment.
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
}
_RECOUNT_SECONDS = 1.0
_QUIET_WAIT_SECONDS = 20.0
_MAX_IDLE_SECONDS = 30.0
"""A worker without a job is kept this long, since replicates or the test may follow and a new one starts slowly."""
_MAX_STARTUP_FAILURES = 8


@dataclass
class _Slot:
    resources: TrialResources
    actor: Any = None
    """None until Tune has placed it."""
    info: WorkerInfo | None = None
    """None until the worker has started."""
    node_id: str | None = None
    is_quarantined: bool = False
    """The worker cannot train. It keeps its resources, so that Ray places no other worker there."""
    trial_id: str | None = None
    """The trial of its job."""
    idle_since: float = 0.0


class TuneExecutor:
    """Connects Tune's hooks to the controller.

    Args:
        controller: The source of jobs and the sink of their results.
        context: What each worker gets once.
        allocator: The resources of each trial.
        on_poll: Called several times a second, and after each result.
    """

    def __init__(
        self, controller: SearchController, context: WorkerContext, allocator: GpuAllocator, on_poll: Callable[[], None]
    ) -> None:
        self._controller = controller
        self._context = ray.put(context)
        self._allocator = allocator
        self._on_poll = on_poll
        self._slots: dict[int, _Slot] = {}
        self._slot_ids = itertools.count()
        self._usable_slot_count = 0
        self._max_slot_count = 0
        """With those that wait for an autoscaler's nodes."""
        self._recount_time = 0.0
        self._startup_failure_count = 0
        self._waiting_since: float | None = time.monotonic()
        self._staging_directory: Path | None = None
        self._is_stopped = False
        self._error: Exception | None = None

    def run(self, cluster: Cluster, on_setup: Callable[[], None]) -> None:
        """Run until the search is over. `on_setup` is called after Tune has installed its signal handlers."""
        run_config = tune.RunConfig(
            name=cluster.temp_directory.name,
            storage_path=str(cluster.temp_directory / "tune"),
            stop=tune_hooks.Stopper(self),
            callbacks=[tune_hooks.Callback(self, on_setup)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        )
        tune_config = tune.TuneConfig(
            search_alg=tune_hooks.Searcher(self), num_samples=-1, trial_dirname_creator=lambda trial: trial.trial_id
        )
        try:
            with set_environment(_TUNE_ENVIRONMENT), ray_compat.restrict_actor_environment(cluster.is_private):
                tune.Tuner(Trainable, tune_config=tune_config, run_config=run_config).fit()
        finally:
            if self._staging_directory:
                shutil.rmtree(self._staging_directory, ignore_errors=True)
        if self._error:
            raise self._error

    def call_hook(self, hook: Callable[..., Any], *arguments: Any, default: Any = None) -> Any:
        """Call `hook(*arguments)`. If it raises, store the exception and return `default`.

        `run` raises the exception again, because Tune suppresses or wraps exceptions from hooks.
        """
        if self._error is None:
            try:
                return hook(*arguments)
            except Exception as error:
                self._error = error
        return default

    def suggest_slot(self) -> dict[str, Any] | None:
        """Return the config of another slot if a job is waiting and the cluster has room for it."""
        controller = self._controller
        self._recount_slots()
        usable = [slot for slot in self._slots.values() if not slot.is_quarantined]
        if len(usable) >= max(1, self._max_slot_count):
            return None
        free = [slot for slot in usable if slot.trial_id is None]
        requested = self._allocator.default
        if controller.reserved_ids:
            requested = self._allocator.get_resources(next(iter(controller.reserved_ids)))
            if any(slot.resources == requested for slot in free):
                return None
        elif usable and len(free) >= controller.count_waiting_jobs():
            return None
        slot_id = next(self._slot_ids)
        self._slots[slot_id] = _Slot(requested)
        return {SLOT_KEY: {"id": slot_id, "resources": requested.to_bundle()}}

    def on_slot_start(self, trial: TuneTrial) -> None:
        slot = self._slots[trial.config[SLOT_KEY]["id"]]
        slot.actor = ray_compat.get_actor(trial)
        self._staging_directory = ray_compat.get_staging_directory(trial)
        # An actor takes calls in order, so this one, like each `assign_job`, arrives before Tune's next `step()`.
        slot.actor.create_worker.remote(self._context)

    def on_slot_result(self, result: dict[str, Any]) -> bool:
        """Process the reply to one `step()`. Return whether Tune should end the slot."""
        reply: StartupReply | StepReply = result.pop(SLOT_KEY)
        slot_id = result["config"][SLOT_KEY]["id"]
        slot = self._slots.get(slot_id)
        if slot is None:  # Its worker was killed for a missed deadline, just after this reply.
            return True
        if isinstance(reply, StartupReply):
            self._process_startup(slot, reply)
        elif slot.trial_id is not None:
            if not self._process_results(slot, slot.trial_id, reply):
                return False
            if not reply.is_reusable:
                self._kill_slot(slot_id)
                return True
        if slot.is_quarantined or self._assign_job(slot):
            return False
        del self._slots[slot_id]
        return True

    def on_slot_error(self, trial: TuneTrial) -> None:
        """Process the death of a slot's worker."""
        slot = self._slots.pop(trial.config[SLOT_KEY]["id"], None)
        if slot is None:
            return
        cause, is_trial_at_fault = _classify_error(ray_compat.get_trial_error(trial), slot.node_id)
        if slot.trial_id is not None:
            self._controller.record_worker_loss(slot.trial_id, cause, counts_toward_retry_limit=is_trial_at_fault)
        elif slot.info is None and not self._controller.is_halted:
            # A node that joined late without our packages would fail one worker after another.
            check_nodes(slot.resources)
            self._startup_failure_count += 1
            if self._startup_failure_count >= _MAX_STARTUP_FAILURES + self._max_slot_count:
                raise HarnessError(f"{self._startup_failure_count} workers in a row failed to start. Last: {cause}")

    def poll(self) -> None:
        """Do the work that depends on time and not on a result."""
        self._on_poll()
        hung_ids = self._controller.enforce_deadlines()
        for slot_id in [slot_id for slot_id, slot in self._slots.items() if slot.trial_id in hung_ids]:
            self._kill_slot(slot_id)
        self._log_waiting()

    def should_stop(self) -> bool:
        """Return whether the search is over, and then kill the workers: Tune would wait for busy ones."""
        controller = self._controller
        if not self._is_stopped and (self._error or controller.is_grace_period_expired or controller.is_finished()):
            self._is_stopped = True
            for slot in self._slots.values():
                if slot.actor:
                    ray.kill(slot.actor)
            self._slots.clear()
        return self._is_stopped

    def _process_startup(self, slot: _Slot, reply: StartupReply) -> None:
        slot.info = reply.info
        slot.node_id = reply.node_id
        slot.idle_since = time.monotonic()
        self._startup_failure_count = 0
        if reply.error is None:
            return
        is_first_on_node = not any(
            other.is_quarantined and other.node_id == slot.node_id for other in self._slots.values()
        )
        slot.is_quarantined = True
        self._recount_time = 0.0
        if not self._recount_slots():
            raise HarnessError(f"No worker can train. On {reply.info.node}: {reply.error}")
        if is_first_on_node:
            logger.warning(
                f"A worker on {reply.info.node} can't train, and the search goes on without it: {reply.error}"
            )

    def _process_results(self, slot: _Slot, trial_id: str, reply: StepReply) -> bool:
        """Record a job's results. Return whether the job is finished."""
        controller = self._controller
        allocator = self._allocator
        if reply.gpu_utilization and allocator.is_measuring:
            allocator.record_utilization(reply.gpu_utilization, *controller.scheduler.estimate_remaining_work())
        last_result = reply.results[-1] if reply.results else None
        if (
            isinstance(last_result, EndResult)
            and last_result.is_out_of_memory
            and allocator.increase_gpu_fraction(trial_id)
        ):
            cause = "it ran out of memory on a shared GPU, and gets a larger fraction."
            controller.record_worker_loss(trial_id, cause, counts_toward_retry_limit=False)
        else:
            for result in reply.results:
                controller.record_result(trial_id, result)
            if not (reply.is_suspended or controller.is_job_over(trial_id)):
                if not controller.is_stopping and slot.resources == allocator.get_resources(trial_id):
                    return False
                if not isinstance(last_result, EpochResult):
                    slot.actor.suspend_job.remote()
                    return False
            controller.finish_job(trial_id)
        slot.trial_id = None
        slot.idle_since = time.monotonic()
        return True

    def _assign_job(self, slot: _Slot) -> bool:
        """Give a free slot its next job, if there is one. Return False if the slot should release its resources."""
        assert slot.info
        allocator = self._allocator
        job = self._controller.start_job(
            slot.info, lambda trial_id: allocator.get_resources(trial_id) == slot.resources
        )
        slot.actor.assign_job.remote(job, allocator.is_measuring)
        if job:
            slot.trial_id = job.trial_id
            return True
        return not self._controller.reserved_ids and time.monotonic() - slot.idle_since < _MAX_IDLE_SECONDS

    def _kill_slot(self, slot_id: int) -> None:
        ray.kill(self._slots.pop(slot_id).actor)

    def _recount_slots(self) -> bool:
        """Update the slot counts from the live nodes, at most once a second. Return whether any slot is usable."""
        if time.monotonic() - self._recount_time > _RECOUNT_SECONDS and not self._controller.is_halted:
            self._recount_time = time.monotonic()
            default = self._allocator.default
            quarantined_count = sum(slot.is_quarantined for slot in self._slots.values())
            self._usable_slot_count = max(0, resources.count_slots(default) - quarantined_count)
            self._max_slot_count = self._usable_slot_count + resources.count_extra_slots(
                default, self._usable_slot_count
            )
            self._controller.slot_count = max(1, self._usable_slot_count)
        return self._usable_slot_count > 0

    def _log_waiting(self) -> None:
        if any(slot.actor and not slot.is_quarantined for slot in self._slots.values()):
            self._waiting_since = time.monotonic()
            return
        quiet_seconds = _QUIET_WAIT_SECONDS if self._usable_slot_count else 1
        if self._waiting_since and time.monotonic() - self._waiting_since > quiet_seconds:
            self._waiting_since = None
            awaited = "workers to start, or for other jobs to leave" if self._usable_slot_count else "a node with"
            nodes = resources.describe_nodes()
            logger.info(f"Waiting for {awaited} room for {self._allocator.default}. The cluster has {nodes}.")


def _classify_error(error: BaseException | None, node_id: str | None) -> tuple[str, bool]:
    """Return why a worker is gone, and whether its trial may have caused that."""
    if isinstance(error, ray.exceptions.NodeDiedError) or (node_id and node_id not in resources.get_live_nodes()):
        return "its node was lost.", False
    if isinstance(error, ray.exceptions.ActorUnavailableError):  # Often the first sign of a lost node.
        return "its worker could not be reached.", False
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "its node ran out of memory.", True
    if isinstance(error, ray.exceptions.RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}", True
    return "its worker process died (killed, crashed or out of memory).", True
