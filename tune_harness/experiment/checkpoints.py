"""Checkpoint directories, in Tune's layout. Their files are bytes here; the trial runner knows their content."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tune_harness.errors import HarnessError
from tune_harness.experiment.storage import Storage

Files = Mapping[str, bytes]

WEIGHTS_FILE = "weights.pt"
"""A `state_dict`."""
STATE_FILE = "state.pt"
"""All else that a trial needs to continue."""
OUTPUT_PREFIX = "output/"
"""Before the names of the files that a command wrote into its `{output_directory}`."""


class CorruptCheckpointError(HarnessError):
    """A checkpoint's file is missing, or does not have the recorded checksum."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint as the journal names it."""

    trial: str
    name: str
    epoch: int
    """The number of finished epochs."""
    step: int
    """Steps into the next epoch; 0 at an epoch's end."""
    sha256: dict[str, str]
    """The checksum of each file, by its name."""

    @classmethod
    def create(cls, trial_id: str, epoch: int, step: int, file_names: Iterable[str]) -> Checkpoint:
        """Name a new checkpoint. As in Tune, directories count from 0. The journal writer fills in the checksums."""
        name = f"partial_{epoch:06d}_{step:09d}" if step else f"checkpoint_{epoch - 1:06d}"
        return cls(trial_id, name, epoch, step, dict.fromkeys(file_names, ""))

    @property
    def path(self) -> str:
        return f"{get_trial_directory(self.trial)}/{self.name}"

    @property
    def is_resumable(self) -> bool:
        """Whether a trial can continue from it. Otherwise it is only there to be exported."""
        return STATE_FILE in self.sha256

    def get_file_path(self, file_name: str) -> str:
        return f"{self.path}/{file_name}"


def get_trial_directory(trial_id: str) -> str:
    return f"trials/{trial_id}"


def get_output_log_path(trial_id: str) -> str:
    """Return the file with the end of what a command's trial printed."""
    return f"logs/output/{trial_id}.log"


def read_checkpoint(storage: Storage, checkpoint: Checkpoint) -> Files:
    """Read a checkpoint's files and verify their checksums.

    Raises:
        CorruptCheckpointError: A file is missing or its checksum differs.
    """
    files = {}
    for name, expected in checkpoint.sha256.items():
        path = checkpoint.get_file_path(name)
        try:
            files[name] = storage.read(path)
        except FileNotFoundError, NotADirectoryError:
            raise CorruptCheckpointError(f"{path} is missing") from None
        if compute_checksum(files[name]) != expected:
            raise CorruptCheckpointError(f"{path} is damaged: its checksum is wrong")
    return files


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
