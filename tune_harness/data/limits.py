"""Limits that reject a decompression bomb, or data that does not fit, before it is read."""

import shutil
from pathlib import Path

from tune_harness.errors import InputError, format_option

MAX_PIXELS = 120_000_000
MAX_ARCHIVE_MEMBERS = 2_000_000
MAX_EXPANSION_RATIO = 100
ALWAYS_ALLOWED_BYTES = 512 * 2**20
MAX_DEFAULT_SIDE = 224
MAX_SIDE = 4096
MAX_STORED_SIDE_RATIO = 4
"""A stored image is at most this many times as long as the input size. A longer one keeps its center."""
MAX_BROKEN_FRACTION = 0.25


def check_expansion(file: Path, unpacked_bytes: int) -> None:
    """Raise `InputError` if `unpacked_bytes` exceeds the limit for the compressed `file`."""
    allowed = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION_RATIO * file.stat().st_size)
    if unpacked_bytes > allowed:
        raise InputError(
            f"{file} unpacks to {unpacked_bytes / 2**20:,.0f} MiB or more. The limit is {MAX_EXPANSION_RATIO} times "
            f"its size or {ALWAYS_ALLOWED_BYTES // 2**20} MiB, whichever is more. "
            "If you trust it, give it uncompressed."
        )


def check_free_space(directory: Path, needed_bytes: int) -> None:
    """Raise `InputError` if the file system of `directory` has less than `needed_bytes` free."""
    free = shutil.disk_usage(directory).free
    if needed_bytes > free:
        raise InputError(
            f"the data needs {needed_bytes / 2**30:,.1f} GiB in the cache at {directory.parent}, which has "
            f"{free / 2**30:,.1f} GiB free. Lower data.size, or set another {format_option('cache_dir')}."
        )
