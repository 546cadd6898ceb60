"""Every use of a private or undocumented part of Ray.

tests/engine/test_ray_compat.py checks each assumption against the installed Ray, and pyproject.toml allows only the
versions that passed. Import this module after setting the environment variables that Ray reads at import.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

if TYPE_CHECKING:
    from ray import tune
    from ray.tune.experiment import Trial as TuneTrial

PRIVATE_CLUSTER_ENVIRONMENT = {
    # Otherwise Ray listens on the machine's external address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # At Ray's default niceness of 15, any other busy program would starve the trials.
    "RAY_worker_niceness": "0",
    # Tune's actors cannot use prestarted workers, unless `PRESTART_ENVIRONMENT` has prepared them.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
PRESTART_ENVIRONMENT = {
    "RAY_enable_worker_prestart": "1",
    # Ray would end the workers as surplus between Tune's reserving the cores and its asking for actors.
    "RAY_kill_idle_workers_interval_ms": "0",
    # Tune would pass these to each actor, but an actor with an environment of its own needs a new worker.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "PL_DISABLE_FORK": "1",
}
PRELOAD_VARIABLE = "RAY_preload_python_modules"
PRESTART_FLAG = "--num_prestart_python_workers"
NODE_RESOURCES_FLAG = "--static_resource_list"
UNUSED_PROCESS_STARTERS = ("start_api_server", "start_monitor", "start_log_monitor")
"""Methods of `Node`. The API server queries cloud metadata addresses. The other two would only delay the start."""


@contextmanager
def patch_cluster_start(start_process: Callable[..., Any]) -> Iterator[None]:
    """Make `ray.init` start only the processes that a private cluster needs, on loopback, through `start_process`.

    Args:
        start_process: It gets Ray's `Popen` class, the command, and the keyword arguments for that class.
    """
    from ray._private import node, ray_constants, services

    popen = services.ConsolePopen
    with (
        mock.patch.multiple(node.Node, **dict.fromkeys(UNUSED_PROCESS_STARTERS, mock.DEFAULT)),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(services, "ConsolePopen", lambda command, **options: start_process(popen, command, options)),
    ):
        yield


def init_private_cluster(cpu_count: int, temp_directory: Path) -> None:
    import ray

    ray.init("local", num_cpus=cpu_count, include_dashboard=False, log_to_driver=False, _temp_dir=str(temp_directory))


def set_prestart_count(command: list[str], count_workers: Callable[[dict[str, float]], int]) -> list[str]:
    """Return a process's command with the number of prestarted workers replaced, if it is the raylet's.

    Ray has no setting for this, and would start a worker for each core even if each trial needs a GPU.

    Args:
        command: The command of any of Ray's processes.
        count_workers: It gets the node's resources by name.
    """
    flags = parse_flags(command)
    if PRESTART_FLAG not in flags:
        return command
    words = flags[NODE_RESOURCES_FLAG].split(",")
    count = count_workers(dict(zip(words[::2], map(float, words[1::2]), strict=True)))
    return [f"{PRESTART_FLAG}={count}" if word.startswith(f"{PRESTART_FLAG}=") else word for word in command]


def parse_flags(command: list[str]) -> dict[str, str]:
    """Return the `--name=value` flags of one of Ray's processes."""
    return dict(word.split("=", 1) for word in command if word.startswith("--") and "=" in word)


def redirect_driver_notices(add_lines: Callable[[list[str]], None]) -> AbstractContextManager[Any]:
    """Pass the notices of dead workers and nodes, which Ray prints and does not log, to `add_lines`."""
    return mock.patch("ray._private.worker.print_to_stdstream", lambda data, ignore_prefix: add_lines(data["lines"]))


def restrict_actor_environment(is_private_cluster: bool) -> AbstractContextManager[Any]:
    """Keep Tune from passing AWS credentials to its actors, where Ray's logs and dashboard would show them.

    The workers of a private cluster have inherited all that they need. They get no variable at all, because an actor
    with an environment of its own cannot use a prestarted worker.
    """
    from ray.tune.execution import class_cache

    if is_private_cluster:
        return mock.patch.multiple(class_cache, ENV_VARS_TO_PROPAGATE=(), DEFAULT_ENV_VARS={})
    names = {name for name in class_cache.ENV_VARS_TO_PROPAGATE if not name.startswith("AWS_")}
    return mock.patch.object(class_cache, "ENV_VARS_TO_PROPAGATE", names)


def get_autoscaler_node_resources() -> list[dict[str, float]]:
    """Return the resources of each node type that an autoscaler has reported and may start."""
    from ray._private.state import state

    config = state.get_cluster_config()
    if not config:
        return []
    return [dict(group.resources) for group in config.node_group_configs if group.max_count]


def get_actor(trial: TuneTrial) -> Any:
    """Return the handle of a running Tune trial's actor."""
    return trial.temporary_state.ray_actor


def get_trial_error(trial: TuneTrial) -> BaseException | None:
    """Return the exception that ended a Tune trial. `Trial.get_pickled_error` finds it only after the next sync."""
    from ray import cloudpickle

    if not trial.pickled_error_file:
        return None
    return cloudpickle.loads(Path(trial.pickled_error_file).read_bytes())


def get_staging_directory(trial: TuneTrial) -> Path:
    """Return the directory in the cluster's session that Tune fills for the trial's experiment and never deletes."""
    return Path(trial.local_experiment_path).parent


def set_last_result(trial: TuneTrial, result: dict[str, Any]) -> None:
    """Set what `trial.last_result` returns, for a trial that Tune does not run."""
    trial.run_metadata.last_result = result


def get_trial_storage(trainable: tune.Trainable) -> tuple[Any, str] | None:
    """Return the pyarrow file system and the directory of a trainable's checkpoints, or None outside a `Tuner`."""
    storage = trainable._storage
    if storage is None:
        return None
    return storage.storage_filesystem, storage.trial_fs_path


def skip_checkpoint_indices(trainable: tune.Trainable, last_index: int) -> None:
    """Make the trainable number its next checkpoint directory above `last_index`."""
    storage = trainable._storage
    assert storage
    storage.current_checkpoint_index = max(storage.current_checkpoint_index, last_index)


def get_restore_path(restore_point: Any) -> str:
    """Return the checkpoint directory in the argument of `Trainable.restore`, or "" if Tune did not make it."""
    return getattr(getattr(restore_point, "checkpoint", None), "path", "")


def replace_restore_point(restore_point: Any, checkpoint: tune.Checkpoint, iteration: int) -> Any:
    """Return an argument for `Trainable.restore` like `restore_point`, for another checkpoint."""
    return type(restore_point)(checkpoint, {**restore_point.metrics, "training_iteration": iteration})
