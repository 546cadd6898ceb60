"""The storage of an experiment: a local directory, or a prefix on S3."""

import os
import shutil
from abc import ABC, abstractmethod
from pathlib import Path

from tune_harness.cache import sync_to_disk

JOURNAL_FILE = "journal.jsonl"
TEMP_SUFFIX = ".tmp"


class Storage(ABC):
    """Paths are relative to the experiment. A write is atomic, and durable when it returns.

    Every failure is an `OSError`.
    """

    location: str

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def write(self, path: str, content: bytes, *, replace: bool = True) -> None:
        """Write a file, and create its directory.

        With `replace=False`, exactly one of several concurrent writers succeeds, and the others get
        `FileExistsError`. Such a file can be seen empty before it is complete.
        """

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete a file, or a directory with its content. A missing path is no error."""

    @abstractmethod
    def list_directory(self, directory: str = "") -> list[str]:
        """Return the sorted names in a directory, or an empty list if it is missing."""

    @abstractmethod
    def read_journal(self) -> bytes: ...

    @abstractmethod
    def append_journal(self, content: bytes) -> None: ...

    @abstractmethod
    def truncate_journal(self, length: int) -> None:
        """Remove a partial record from the end of the journal."""


class LocalStorage(Storage):
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.root = Path(directory).expanduser().resolve()
        self.location = str(self.root)

    def read(self, path: str) -> bytes:
        return (self.root / path).read_bytes()

    def write(self, path: str, content: bytes, *, replace: bool = True) -> None:
        target = self.root / path
        self._make_directory(target.parent)
        temp_path = target.with_name(f"{target.name}.{os.getpid()}{TEMP_SUFFIX}")
        try:
            temp_path.write_bytes(content)
            sync_to_disk(temp_path)
            if not replace:
                target.touch(exist_ok=False)
            temp_path.replace(target)
        finally:
            temp_path.unlink(missing_ok=True)
        sync_to_disk(target.parent)

    def delete(self, path: str) -> None:
        target = self.root / path
        if target.is_dir():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)

    def list_directory(self, directory: str = "") -> list[str]:
        return sorted(os.listdir(self.root / directory)) if (self.root / directory).is_dir() else []

    def read_journal(self) -> bytes:
        return self.read(JOURNAL_FILE) if (self.root / JOURNAL_FILE).exists() else b""

    def append_journal(self, content: bytes) -> None:
        if not (self.root / JOURNAL_FILE).exists():
            self.write(JOURNAL_FILE, content)
            return
        with (self.root / JOURNAL_FILE).open("ab") as journal:
            journal.write(content)
            journal.flush()
            os.fsync(journal.fileno())

    def truncate_journal(self, length: int) -> None:
        os.truncate(self.root / JOURNAL_FILE, length)

    def _make_directory(self, directory: Path) -> None:
        if not directory.is_dir():
            self._make_directory(directory.parent)
            directory.mkdir(exist_ok=True)
            sync_to_disk(directory.parent)
