"""Selection of the files that are recorded while a training function, which also reads its dataset, is running."""

import os
from collections import defaultdict

MAX_FILES_PER_SUFFIX = 8
MAX_FILES = 128
_IGNORED_FILE_WEIGHT = 1 / 32


class ReadFilter:
    """Excludes the samples of a dataset, and the files that the search itself has written.

    Args:
        launch_time_ns: The `time.time_ns()` of the launch. A file that was modified later is an output.
    """

    def __init__(self, launch_time_ns: int) -> None:
        self._launch_time_ns = launch_time_ns
        self._process_id = os.getpid()
        self._paths: set[str] = set()
        self._suffix_counts: defaultdict[str, float] = defaultdict(float)
        self._file_count = 0.0

    def is_excluded(self, path: str) -> bool:
        """Return whether a read of `path` needs no examination. It runs for each sample, so it accesses no file."""
        return (
            self._suffix_counts.get(_get_suffix(path), 0) >= MAX_FILES_PER_SUFFIX
            or path in self._paths
            or self._file_count >= MAX_FILES
            or os.getpid() != self._process_id  # Nothing collects the records of a DataLoader's worker.
        )

    def add_file(self, path: str, is_ignored: bool) -> bool:
        """Count a read toward the limits, and return whether the file's digest should be recorded.

        Args:
            path: The path as the code passed it.
            is_ignored: Whether the file is in a library or a cache. It then counts far less, so that such files
                do not displace the user's own, while a dataset in a cache still reaches the limits.
        """
        weight = _IGNORED_FILE_WEIGHT if is_ignored else 1
        self._paths.add(path)
        self._suffix_counts[_get_suffix(path)] += weight
        self._file_count += weight
        return not is_ignored and os.path.isfile(path) and os.stat(path).st_mtime_ns < self._launch_time_ns


def _get_suffix(path: str) -> str:
    # Several times as fast as `os.path.splitext`.
    _, dot, suffix = path.rpartition(os.sep)[2].rpartition(".")
    return suffix if dot else ""
