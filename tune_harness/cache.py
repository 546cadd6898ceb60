"""A directory of immutable entries, named by their content, that processes, jobs and nodes can share."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_SYNC_THREAD_COUNT = 32


@dataclass(frozen=True)
class Cache:
    """What a trial needs from the driver's disk is stored in entries, so the engine can copy it to any node by key."""

    root: Path

    @classmethod
    def open(cls, directory: str | os.PathLike[str] | None = None) -> Cache:
        """Return the cache in `directory`, else in `TUNE_HARNESS_CACHE`, else in the user's cache directory."""
        return cls(
            Path(directory or os.environ.get("TUNE_HARNESS_CACHE") or user_cache_path("tune_harness")).absolute()
        )

    def get_path(self, key: str) -> Path:
        return self.root / key

    def ensure_entry(self, key: str, fill: Callable[[Path], object]) -> Path:
        """Return the entry's directory. If it is missing, one process calls `fill` while the others wait.

        After an interruption `fill` gets its directory back as it left it, so it can continue.
        """
        entry = self.get_path(key)
        if entry.exists():
            return entry
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / f"{key}.lock"):
            if not entry.exists():
                partial = self.root / f"{key}.partial"
                partial.mkdir(exist_ok=True)
                fill(partial)
                # A file system serves many waiting threads with one flush of the disk.
                with ThreadPoolExecutor(_SYNC_THREAD_COUNT) as threads:
                    list(threads.map(sync_to_disk, partial.rglob("*")))
                partial.rename(entry)
        return entry


def sync_to_disk(path: Path) -> None:
    """Wait until a file's content, or a directory's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
