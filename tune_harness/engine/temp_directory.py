"""A temporary directory for Ray and Tune that is deleted after its search, even a killed one."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "tune-harness-"
_LOCK_FILE = "owner"
# Ray puts sockets about 65 bytes deeper, and a socket's path may have 107.
_MAX_PARENT_BYTES = 18


@contextmanager
def create_temp_directory() -> Iterator[Path]:
    """Yield a new directory that this process keeps locked, after deleting those whose process has died."""
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= _MAX_PARENT_BYTES else "/tmp"
    for lock_path in Path(parent).glob(f"{_PREFIX}*/{_LOCK_FILE}"):
        with suppress(OSError), lock_path.open("r+") as abandoned:
            fcntl.flock(abandoned, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock_path.parent)
    directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with (directory / "new-lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        (directory / "new-lock").rename(directory / _LOCK_FILE)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
