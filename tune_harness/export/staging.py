"""Writing an export's files so that they appear only when all are complete."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tune_harness.cache import sync_to_disk
from tune_harness.errors import HarnessError, InputError, format_option
from tune_harness.export.card import get_attributes_path, get_card_path


@contextmanager
def stage_files(to: Path, force: bool) -> Iterator[Path]:
    """Yield a temporary path with the name of `to`. On exit, all files in its directory are moved beside `to`.

    Raises:
        InputError: The export or its card exists, and `force` is not set.
        HarnessError: A file could not be written.
    """
    existing_paths = [path for path in (to, get_card_path(to), get_attributes_path(to)) if path.exists()]
    if existing_paths and not force:
        raise InputError(f"{existing_paths[0]} exists. Pass {format_option('force', True)} to replace it.")
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=to.parent) as temp_directory:
            yield Path(temp_directory, to.name)
            files = sorted(Path(temp_directory).iterdir())
            for file in files:
                sync_to_disk(file)
            get_attributes_path(to).unlink(missing_ok=True)
            for file in files:
                file.replace(to.with_name(file.name))
    except OSError as error:
        raise HarnessError(f"Could not write {to}: {error.strerror or error}.") from error
