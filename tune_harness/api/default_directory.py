"""The directory of a search that was given no `out`: `runs/SPACE-HASH`, named after its identity."""

import glob
import os
from contextlib import suppress
from pathlib import Path

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError
from tune_harness.experiment.identity import Identity
from tune_harness.experiment.reader import MANIFEST_FILE, read_manifest
from tune_harness.experiment.storage import LocalStorage, Storage
from tune_harness.formats import FORMAT_VERSION
from tune_harness.messages import get_logger
from tune_harness.space import Space
from tune_harness.trial.workloads import open_workload

logger = get_logger(__name__)


def open_default_storage(identity: Identity) -> Storage:
    """Return the default directory. If it is new, log what differs from the last search of the same space name."""
    storage = LocalStorage(_get_default_directory(identity))
    if not storage.list_directory() and (directories := _list_directories(identity.space)):
        differences = "."
        with suppress(HarnessError):
            differences = f": {'; '.join(identity.list_differences(_read_identity(directories[-1])[0]))}."
        logger.info(f"This is a new experiment beside {directories[-1]}{differences}")
    return storage


def find_format(space: Space, cache: Cache) -> int:
    """Return the format of the experiment that `space` continues in its default directory, or the current format.

    The hash depends on the format's rules for reading data and code, so an older experiment is found only under those.
    """
    versions = set()
    for directory in _list_directories(space):
        with suppress(HarnessError):
            recorded, version = _read_identity(directory)
            if version != FORMAT_VERSION and not Identity(space, recorded.fingerprints).list_differences(recorded):
                versions.add(version)
    for version in sorted(versions):
        with suppress(HarnessError):
            directory = _get_default_directory(Identity(space, open_workload(space, cache, version).fingerprints))
            if _read_identity(directory)[1] == version:
                return version
    return FORMAT_VERSION


def _get_default_directory(identity: Identity) -> Path:
    return Path("runs", f"{identity.space.name}-{identity.compute_digest()}")


def _list_directories(space: Space) -> list[Path]:
    """Return the default directories of searches with the space's name, oldest first."""
    manifests = Path("runs").glob(f"{glob.escape(space.name)}-{'?' * 8}/{MANIFEST_FILE}")
    return [path.parent for path in sorted(manifests, key=os.path.getmtime)]


def _read_identity(directory: Path) -> tuple[Identity, int]:
    manifest = read_manifest(LocalStorage(directory))
    return Identity(Space(manifest["space"]), manifest["fingerprints"]), manifest["format"]
