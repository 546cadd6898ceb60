"""Starting a private Ray cluster that stays on this machine, or joining an existing cluster."""

import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from tune_harness.engine import ray_compat
from tune_harness.engine.discovery import EXISTING_SESSION, LOCAL_CLUSTER
from tune_harness.engine.ray_log import RayLog
from tune_harness.engine.temp_directory import create_temp_directory
from tune_harness.engine.worker_prestart import WorkerPrestartConfig
from tune_harness.errors import HarnessError, InputError, format_option
from tune_harness.processes import create_process_group, kill_with_descendants

_CONNECT_TIMEOUT_SECONDS = 5


@dataclass
class Cluster:
    address: str
    temp_directory: Path
    log: RayLog
    started: Future[None] = field(default_factory=Future)
    """Done when Ray can be used. It holds a `HarnessError` if Ray could not start."""

    @property
    def is_private(self) -> bool:
        return self.address == LOCAL_CLUSTER

    @property
    def name(self) -> str:
        names = {LOCAL_CLUSTER: "a private Ray on this machine", EXISTING_SESSION: "the Ray that this program started"}
        return names.get(self.address, f"the Ray cluster at {self.address}")


@contextmanager
def open_cluster(address: str, prestart_config: WorkerPrestartConfig | None = None) -> Iterator[Cluster]:
    """Start or join a Ray cluster in the background, and leave it on exit.

    Args:
        address: `"local"` for a private cluster on loopback, or a cluster's `HOST:PORT`.
        prestart_config: The workers to start with a private cluster.

    Yields:
        The cluster, while Ray is still starting. Call `cluster.started.result()` before using Ray.

    Raises:
        InputError: Nothing listens at `address`.
    """
    with ExitStack() as stack:
        if address == LOCAL_CLUSTER:
            stack.enter_context(set_environment(ray_compat.PRIVATE_CLUSTER_ENVIRONMENT))
        elif address != EXISTING_SESSION:
            _check_listening(address)
        import_module("ray")  # Before the thread starts: two threads that import at once can deadlock.

        cluster = Cluster(address, stack.enter_context(create_temp_directory()), RayLog())
        stack.enter_context(cluster.log.capture_messages())
        if address == EXISTING_SESSION:
            cluster.started.set_result(None)
        else:
            should_exit = threading.Event()
            arguments = cluster, prestart_config, should_exit
            ray_thread = threading.Thread(target=_run_ray_thread, args=arguments, name="ray", daemon=True)
            ray_thread.start()
            stack.callback(ray_thread.join)
            stack.callback(should_exit.set)
        yield cluster


@contextmanager
def set_environment(values: dict[str, str]) -> Iterator[None]:
    """Set environment variables, and restore only those on exit."""
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def count_usable_cores() -> int:
    """Count the cores that the CPU affinity, the cgroup and Slurm allow. Ray would count all of the machine's."""
    from joblib import cpu_count

    allocated = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or ""
    if allocated.isdecimal():
        return min(cpu_count(), int(allocated))
    return cpu_count()


def _run_ray_thread(
    cluster: Cluster, prestart_config: WorkerPrestartConfig | None, should_exit: threading.Event
) -> None:
    """Start Ray, and wait for `should_exit`: Ray's processes are set to die with the thread that started them."""
    import ray

    with ExitStack() as stack:
        try:
            if cluster.is_private:
                process_group = stack.enter_context(create_process_group(cluster.temp_directory))
                _start_private_cluster(cluster.temp_directory, process_group, prestart_config)
            else:
                ray.init(cluster.address, log_to_driver=False)
            cluster.started.set_result(None)
        except Exception as error:
            cluster.started.set_exception(HarnessError(f"Could not use {cluster.name}: {error}"))
        should_exit.wait()
        ray.shutdown()


def _start_private_cluster(
    temp_directory: Path, process_group: int, prestart_config: WorkerPrestartConfig | None
) -> None:
    def start_process(popen: Any, command: list[str], options: dict[str, Any]) -> Any:
        if prestart_config:
            command = ray_compat.set_prestart_count(command, prestart_config.count_workers)
            options["env"] = options["env"] | prestart_config.get_environment()
        process = popen(command, **options, process_group=process_group)
        process.terminate = partial(kill_with_descendants, psutil.Process(process.pid))
        return process

    # Slurm and systemd send SIGTERM to every process. Without its raylet, Ray ends the driver at once or hangs it.
    # So Ray's processes inherit a block of that signal, and are ended by SIGKILL: they have nothing to save.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    _create_auth_token()
    with ray_compat.patch_cluster_start(start_process):
        ray_compat.init_private_cluster(count_usable_cores(), temp_directory)


def _create_auth_token() -> None:
    """Create the token that Ray would create on its first start, without Ray's message on the terminal."""
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        with suppress(OSError):
            (Path.home() / ".ray").mkdir(mode=0o700, exist_ok=True)
            with open(Path.home() / ".ray/auth_token", "x", opener=partial(os.open, mode=0o600)) as file:
                file.write(secrets.token_hex(32))


def _check_listening(address: str) -> None:
    """Fail at once where Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal():
        raise InputError(f"The address '{address}' must be HOST:PORT, auto or local.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster answers at {address}: {error}. Pass {format_option('address', 'local')} to run here."
        ) from None
