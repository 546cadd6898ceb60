"""An output file that is written atomically, and replaces another file only with `force`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tune_harness.errors import HarnessError, InputError, format_option
from tune_harness.experiment.storage import LocalStorage, Storage

_HEADER_BYTE_COUNT = 256


@dataclass(frozen=True)
class OutputFile:
    storage: Storage
    name: str

    @classmethod
    def from_path(cls, to: str | os.PathLike[str], suffixes: Sequence[str]) -> OutputFile:
        """Return the local file that the option `to` names.

        Raises:
            InputError: `to` is a URL, or has none of `suffixes`.
        """
        path = Path(to).expanduser()
        if path.suffix.lower() not in suffixes or "://" in os.fspath(to):
            option = format_option("to", os.fspath(to))
            raise InputError(f"{option}: it must be a local file that ends in {' or '.join(suffixes)}.")
        return cls(LocalStorage(path.parent), path.name)

    def __str__(self) -> str:
        return f"{self.storage.location}/{self.name}"

    def check_writable(self, force: bool, *, signature: str | None = None) -> None:
        """Check that `write` would not replace a file of the user's.

        Args:
            force: Whether any file may be replaced.
            signature: A text in the header of a previous output, which may be replaced without `force`.

        Raises:
            InputError: Another file exists, or the path is not accessible.
        """
        try:
            header = self.storage.read(self.name)[:_HEADER_BYTE_COUNT]
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(f"Can't write {self}: {error.strerror or error}.") from None
        if not force and not (signature and signature.encode() in header):
            raise InputError(f"{self} exists. Pass {format_option('force', True)} to replace it.")

    def write(self, content: bytes) -> None:
        """Write the file.

        Raises:
            HarnessError: The storage failed.
        """
        try:
            self.storage.write(self.name, content)
        except OSError as error:
            raise HarnessError(f"Could not write {self}: {error.strerror or error}.") from error
