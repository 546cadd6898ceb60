"""Ending process trees, also when the process that started them is killed."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_WATCHDOG_SCRIPT = 'trap "" HUP INT TERM USR1 USR2; read _; rm -rf "$1"; kill -KILL 0'
# A process that is stuck in a device call or on a network disk may never exit.
_TIMEOUT_SECONDS = 20


@contextmanager
def create_process_group(temp_directory: Path) -> Iterator[int]:
    """Yield the id of a process group that is killed on exit, and when this process dies.

    The group's leader waits for its input to close, deletes `temp_directory`, and kills the group. Its members also do
    not get the signals that a terminal sends to this process's group.
    """
    leader = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "watchdog", temp_directory], stdin=subprocess.PIPE, process_group=0
    )
    try:
        yield leader.pid
    finally:
        leader.communicate(b"\n")


def kill_with_descendants(root: psutil.Process) -> bool:
    """Kill a process tree, whatever its process groups, and wait until its memory and GPUs are free.

    Returns:
        Whether all processes ended within the timeout.
    """
    processes = [root]
    with suppress(psutil.Error):
        root.suspend()  # Otherwise it could start a child after the listing.
        processes += root.children(recursive=True)
    return kill_processes(processes)


def kill_processes(processes: list[psutil.Process]) -> bool:
    """Kill `processes`, and return whether all have ended within the timeout."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.005)
    return not processes


def _is_alive(process: psutil.Process) -> bool:
    """Return False for a zombie too. `psutil.wait_procs` waits for those, and a container may never reap them."""
    try:
        # Memory and files are held until the last thread has ended.
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    except psutil.Error:
        return False
