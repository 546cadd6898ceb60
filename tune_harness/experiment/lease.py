"""One driver at a time, on any storage.

A driver holds the experiment by creating the next numbered file under `lease/`, and rewrites it every few seconds.
The operating system reports whether a holder on this machine is alive. One elsewhere is dead when its file stops
changing.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tune_harness.errors import HarnessError, InputError
from tune_harness.experiment.storage import Storage
from tune_harness.messages import get_logger

logger = get_logger(__name__)

DIRECTORY = "lease"
HEARTBEAT_SECONDS = 3.0
EXPIRY_SECONDS = 20.0


class Lease:
    def __init__(self, storage: Storage) -> None:
        """Acquire the lease, waiting until that of a dead holder on another machine has expired.

        Raises:
            InputError: The holder is alive.
        """
        self._store = storage
        previous_name, holder = _read_newest(storage)
        if _can_be_alive(storage, holder) and (_is_local(holder) or self._wait_for_heartbeat(holder)):
            raise self._make_lock_error(holder)
        self.name = f"{int(previous_name.partition('.')[0] or 0) + 1:06d}.json"
        try:
            self._write_heartbeat(replace=False)
        except FileExistsError:
            raise self._make_lock_error(_read_newest(storage)[1]) from None
        if not self._is_newest():  # the name was free again, because a later holder deleted it
            raise self._make_lock_error(_read_newest(storage)[1])
        for name in storage.list_directory(DIRECTORY):
            if name < self.name:
                storage.delete(f"{DIRECTORY}/{name}")
        self._confirmed_time = time.time()
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._run_heartbeat, name="lease", daemon=True)
        self._heartbeat_thread.start()

    def check(self) -> None:
        """Raise `HarnessError` if another driver has the lease. Call it before each write: a suspension loses it."""
        if time.time() - self._confirmed_time > EXPIRY_SECONDS / 2 and not self._is_newest():
            raise HarnessError(f"Another driver has taken over {self._store.location}, so this one stops.")

    def release(self) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        try:
            self._write_heartbeat(released=True)
        except OSError:
            # A full disk still lets it be deleted.
            with suppress(OSError):
                self._store.delete(f"{DIRECTORY}/{self.name}")

    def _run_heartbeat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                if not self._is_newest():
                    self._confirmed_time = 0.0
                    return
                self._write_heartbeat()
                self._confirmed_time = time.time()

    def _is_newest(self) -> bool:
        return _list_lease_files(self._store)[-1:] == [self.name]

    def _write_heartbeat(self, *, replace: bool = True, released: bool = False) -> None:
        holder = {
            "host": socket.gethostname(),
            "machine": _get_machine_id(),
            "pid": os.getpid(),
            "started": _get_start_time(psutil.Process()),
            "location": self._store.location,
            "time": time.time(),
            "released": released,
        }
        self._store.write(f"{DIRECTORY}/{self.name}", json.dumps(holder).encode(), replace=replace)

    def _wait_for_heartbeat(self, holder: dict[str, Any]) -> bool:
        # By this machine's clock alone, since the holder's may differ.
        logger.info(f"Waiting up to {EXPIRY_SECONDS:.0f}s to see whether the driver on {holder['host']} is alive.")
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.5)
            if (latest := _read_newest(self._store)[1]) != holder:
                return not latest.get("released")
        return False

    def _make_lock_error(self, holder: dict[str, Any]) -> InputError:
        where = f" (process {holder['pid']} on {holder['host']})" if holder else ""
        return InputError(f"{self._store.location} is in use by a running search{where}. Stop that one first.")


def is_held(storage: Storage) -> bool:
    """Return whether a live driver holds the experiment."""
    return find_live_lease(storage) is not None


def find_live_lease(storage: Storage) -> str | None:
    """Return the name of the lease that a live driver holds, if any."""
    name, holder = _read_newest(storage)
    if _can_be_alive(storage, holder) and (_is_local(holder) or time.time() - holder["time"] < EXPIRY_SECONDS):
        return name
    return None


def _list_lease_files(storage: Storage) -> list[str]:
    return [name for name in storage.list_directory(DIRECTORY) if name.endswith(".json")]


def _read_newest(storage: Storage) -> tuple[str, dict[str, Any]]:
    name = "".join(_list_lease_files(storage)[-1:])
    # A new file is empty for a moment, and for good if its driver died in that moment.
    for _ in range(5 if name else 0):
        with suppress(FileNotFoundError, ValueError):
            return name, json.loads(storage.read(f"{DIRECTORY}/{name}"))
        time.sleep(0.2)
    return name, {}


def _can_be_alive(storage: Storage, holder: dict[str, Any]) -> bool:
    if not holder or holder["released"]:
        return False
    if not _is_local(holder):
        return True
    try:
        process = psutil.Process(holder["pid"])
        is_alive = _get_start_time(process) == holder["started"] and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
    # A copy of a running experiment has a copy of its lease.
    return is_alive and holder["location"] == storage.location


def _is_local(holder: dict[str, Any]) -> bool:
    return holder["machine"] == _get_machine_id()


def _get_start_time(process: psutil.Process) -> int:
    """Return hundredths of a second since boot, which setting the clock does not change."""
    return round((process.create_time() - psutil.boot_time()) * 100)


def _get_machine_id() -> str:
    """Identify the process namespace. Machines and containers can share a host name but not their processes."""
    if not psutil.LINUX:
        return socket.gethostname()
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
