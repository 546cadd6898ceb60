"""The files that the user's code read at launch: their digests, and copies of the small ones."""

import hashlib
import os
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError, InputError

MAX_COPIED_FILE_BYTES = 32 * 2**20
MAX_COPIED_TOTAL_BYTES = 256 * 2**20
MAX_HASHED_FILE_BYTES = 2**30


@dataclass(frozen=True)
class FileVersion:
    digest: str
    size: int
    modified_ns: int

    @classmethod
    def read(cls, path: str | Path) -> FileVersion:
        """Hash the content of a file, or its size and modification time if it exceeds `MAX_HASHED_FILE_BYTES`."""
        status = os.stat(path)
        if status.st_size > MAX_HASHED_FILE_BYTES:
            digest = hashlib.sha256(b"%d %d" % (status.st_size, status.st_mtime))
        else:
            with open(path, "rb") as stream:
                digest = hashlib.file_digest(stream, "sha256")
        return cls(digest.hexdigest(), status.st_size, status.st_mtime_ns)


@dataclass(frozen=True, eq=False)
class FileSnapshot:
    """It pickles, and works on any node whose cache has its `entries`."""

    working_directory: str = field(default_factory=os.getcwd)
    versions: Mapping[str, FileVersion] = field(default_factory=dict)
    """By absolute path."""
    copied_paths: frozenset[str] = frozenset()
    entries: tuple[str, ...] = ()

    @classmethod
    def create(cls, versions: Mapping[str, FileVersion], native_paths: Collection[str], cache: Cache) -> FileSnapshot:
        """Copy the files in `versions` into one cache entry, smallest first, within the size limits.

        `native_paths` are not copied, because reads by native code cannot be redirected.
        """
        copied = {}
        total_bytes = 0
        for path in sorted(versions.keys() - set(native_paths), key=lambda path: (versions[path].size, path)):
            total_bytes += versions[path].size
            if versions[path].size <= MAX_COPIED_FILE_BYTES and total_bytes <= MAX_COPIED_TOTAL_BYTES:
                copied[path] = _get_copy_name(path, versions[path])
        if not copied:
            return cls(versions=dict(versions))

        def copy_files(directory: Path) -> None:
            for path, name in copied.items():
                if FileVersion.read(shutil.copyfile(path, directory / name)).digest != versions[path].digest:
                    raise InputError(f"{path} changed while the model or task was reading it. Launch again.")

        key = f"files-{hashlib.sha256(ascii(sorted(copied.values())).encode()).hexdigest()[:32]}"
        cache.ensure_entry(key, copy_files)
        return cls(versions=dict(versions), copied_paths=frozenset(copied), entries=(key,))

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(map(os.path.basename, self.versions))

    def has_name_of(self, path: str) -> bool:
        """Return whether a file in `versions` has the name of `path`, a fast precondition of `find_original_path`."""
        return path.rpartition(os.sep)[2] in self._names

    def find_original_path(self, path: str) -> str | None:
        """Return the key of `path` in `versions`. A worker's working directory stands for that of the launch."""
        absolute_path = os.path.abspath(path)
        if absolute_path in self.versions:
            return absolute_path
        original_path = os.path.normpath(os.path.join(self.working_directory, os.path.relpath(absolute_path)))
        return original_path if original_path in self.versions else None

    def get_readable_path(self, original_path: str, cache: Cache) -> str:
        """Return the path at which the launch's version of a file can be read.

        Raises:
            HarnessError: The file was not copied, and has changed since the launch.
        """
        version = self.versions[original_path]
        if original_path in self.copied_paths:
            return str(cache.get_path(self.entries[0]) / _get_copy_name(original_path, version))
        if os.path.isfile(original_path):
            status = os.stat(original_path)
            is_untouched = (status.st_size, status.st_mtime_ns) == (version.size, version.modified_ns)
            if not is_untouched and FileVersion.read(original_path).digest != version.digest:
                raise HarnessError(
                    f"{original_path} has changed since the launch, and the model or task reads it in place. "
                    "Restore the file, or start a new experiment."
                )
        return original_path


def _get_copy_name(path: str, version: FileVersion) -> str:
    # Some readers select the format by the suffix of the open file's name.
    return version.digest + Path(path).suffix
