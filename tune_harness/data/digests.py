"""Digests that identify cache entries and images."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tune_harness.cache import Cache

# Increment this, or rename the entry's kind, when a source is stored differently, so that older entries are ignored.
_CACHE_FORMAT = 1


def compute_digest(*parts: object) -> str:
    """Return 32 hexadecimal digits that identify `parts`: arrays by their bytes, other objects by their `ascii`."""
    hasher = hashlib.sha256()
    for part in parts:
        content = part.tobytes() if isinstance(part, np.ndarray) else ascii(part).encode()
        hasher.update(b"%d:" % len(content) + content)
    return hasher.hexdigest()[:32]


def make_entry_key(kind: str, *parts: object) -> str:
    """Return the key of the cache entry of this `kind` whose content is determined by `parts`."""
    return f"{kind}-{compute_digest(_CACHE_FORMAT, *parts)}"


def compute_content_id(content: bytes) -> int:
    """Return a 64-bit hash of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def get_file_states(paths: Iterable[str | Path]) -> np.ndarray:
    """Return each file's size, times and inode. The change time reveals a reset of the modification time."""
    states = [
        (state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino % 2**63) for state in map(os.stat, paths)
    ]
    return np.array(states, dtype=np.int64).reshape(-1, 4)


def compute_file_digest(file: Path, cache: Cache) -> str:
    """Return the SHA-256 of `file`. It is cached until the file's state changes."""

    def write_digest(directory: Path) -> None:
        with file.open("rb") as stream:
            (directory / "sha256").write_text(hashlib.file_digest(stream, "sha256").hexdigest())

    entry = cache.ensure_entry(make_entry_key("digest", str(file), get_file_states([file])), write_digest)
    return (entry / "sha256").read_text()
