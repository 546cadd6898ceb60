"""Where a search runs. This is decided before Ray is imported, because a private Ray must be told so by then."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tune_harness.engine import ray_compat
from tune_harness.errors import InputError, format_option

LOCAL_CLUSTER = "local"
EXISTING_SESSION = "caller's"


def choose_address(requested: str | None) -> str:
    """Return a cluster's address, `LOCAL_CLUSTER`, or `EXISTING_SESSION` if this process is in a Ray already."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        if requested:
            raise InputError(
                f"address is '{requested}', but this process is in a Ray already. Call ray.shutdown() first."
            )
        return EXISTING_SESSION
    address = requested or os.environ.get("RAY_ADDRESS")
    if address and "://" in address:
        raise InputError(
            f"The address {address} is Ray Client's or the dashboard's. Give the cluster's HOST:PORT from one of its "
            f"nodes, start the search there with `ray job submit`, or pass {format_option('address', 'local')}."
        )
    if address == "auto":
        address = find_own_cluster()
        if address is None:
            raise InputError("The address is 'auto', but no cluster that you started runs on this machine.")
    return address or find_own_cluster() or LOCAL_CLUSTER


def find_own_cluster() -> str | None:
    """Return the address of the newest live cluster that this user started here with `ray start`, if any."""
    found = []
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error, OSError, KeyError):
            if (
                process.info["name"] == "raylet"
                and process.uids().real == os.getuid()
                and _is_in_same_network_namespace(process)
            ):
                flags = ray_compat.parse_flags(process.cmdline())
                default_directory = Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "ray")
                directories = [default_directory]
                if "RAY_TMPDIR" not in os.environ:
                    directories.append(Path(flags["--temp_dir"]))
                # Only `ray start` writes this file, so a private cluster is never found.
                files = [file for directory in directories if (file := directory / "ray_current_cluster").is_file()]
                if any(file.read_text().strip() == flags["--gcs-address"] for file in files):
                    found.append((process.create_time(), flags["--gcs-address"]))
    return max(found)[1] if found else None


def _is_in_same_network_namespace(process: psutil.Process) -> bool:
    return not psutil.LINUX or os.readlink(f"/proc/{process.pid}/ns/net") == os.readlink("/proc/self/ns/net")
