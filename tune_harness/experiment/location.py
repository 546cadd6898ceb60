"""Choosing the storage for an experiment's location."""

import os
from pathlib import Path

from tune_harness.errors import InputError
from tune_harness.experiment.storage import LocalStorage, Storage


def open_storage(location: str | os.PathLike[str]) -> Storage:
    """Return the storage for a directory or an `s3://` URL, which need not exist yet."""
    text = os.fspath(location)
    if text.startswith("s3://"):
        from tune_harness.experiment.s3 import S3Storage

        return S3Storage(text)
    if "://" in text:
        raise InputError(
            f"{text.partition('://')[0]}://... is not supported. An experiment is a directory or an s3:// prefix."
        )
    if Path(text).is_file():
        raise InputError(f"{text} is a file, but an experiment is a directory.")
    return LocalStorage(text)
