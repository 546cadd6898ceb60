"""Reading an experiment: its manifest and its journal."""

import json
import os
from collections.abc import Sequence
from typing import Any

from tune_harness.errors import HarnessError, InputError, format_option
from tune_harness.experiment import journal, lease
from tune_harness.experiment.events import Event, LaunchStarted, SearchStatus, parse_event
from tune_harness.experiment.identity import Identity
from tune_harness.experiment.location import open_storage
from tune_harness.experiment.ranking import LastEpoch, Objective
from tune_harness.experiment.state import ExperimentState, TrialRecord
from tune_harness.experiment.storage import TEMP_SUFFIX, Storage
from tune_harness.formats import FORMAT_VERSION
from tune_harness.space import Config, Space
from tune_harness.space.schema import SearchSpec
from tune_harness.space.variants import find_variant_index

MANIFEST_FILE = "experiment.json"


class ExperimentSnapshot:
    """What an experiment's storage held when it was last read.

    Raises:
        InputError: The storage holds no experiment, or one of a newer format.
        HarnessError: The manifest or the journal is damaged.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.manifest = read_manifest(storage)
        self.objective = _create_objective(self.manifest)
        self.state = ExperimentState(self.objective, self.manifest["space"]["search"]["confirm"])
        self.space = Space(self.manifest["space"], self.manifest["name"])
        """As of the last launch, which has the data's current location and the requested trial count."""
        self.events: list[Event] = []
        self.valid_byte_count = 0
        self.partial_record_byte_count = 0
        self.refresh()

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> ExperimentSnapshot:
        """Read the experiment in a directory or at an `s3://` URL."""
        return cls(open_storage(location))

    @property
    def identity(self) -> Identity:
        return Identity(self.space, self.manifest["fingerprints"])

    @property
    def search_metric(self) -> str:
        """The metric that the search ranked by. For a retraining it is that of the search that it came from."""
        return self.manifest.get("search_metric", self.objective.metric)

    @property
    def status(self) -> SearchStatus:
        if self.state.outcome:
            return self.state.outcome.state
        return SearchStatus.RUNNING if self._has_driver else SearchStatus.INTERRUPTED

    def refresh(self) -> None:
        """Apply the events that were stored since the last read."""
        # Read first, so that a search that ends in between is not mistaken for a killed one.
        self._has_driver = lease.is_held(self.storage)
        content = self.storage.read_journal()[self.valid_byte_count :]
        stored, byte_count = journal.decode_events(content, self.storage.location, len(self.events))
        self.extend([parse_event(event) for event in stored], byte_count)
        self.partial_record_byte_count = len(content) - byte_count
        if not self.events and self.storage.list_directory("trials"):
            raise HarnessError(
                f"{self.storage.location}: the journal is missing or empty, but trials have run. Restore it."
            )
        if not self._has_driver:
            self.state.mark_interrupted()

    def extend(self, events: Sequence[Event], byte_count: int) -> None:
        """Apply `events`, which fill the next `byte_count` bytes of the stored journal."""
        self.events += events
        self.valid_byte_count += byte_count
        for event in events:
            self.state.apply(event)
            if isinstance(event, LaunchStarted) and event.space:
                self.space = Space(event.space, self.manifest["name"])

    def get_config(self, trial: TrialRecord) -> Config:
        return get_trial_config(self.space, trial)

    def get_variant_fields(self, trial: TrialRecord) -> dict[str, Any]:
        """Return the manifest's fields that depend on the trial's model variant, such as `preprocessing`."""
        if "variants" not in self.manifest:
            return self.manifest
        return self.manifest["variants"][find_variant_index(self.space.list_model_variants(), self.get_config(trial))]

    def get_trial(self, trial_id: str | int | None = None) -> TrialRecord:
        """Return the trial with the id that the user gave, by default the best.

        Raises:
            InputError: No trial has that id.
            HarnessError: No trial has a score.
        """
        if trial_id is None:
            if trial := self.state.get_best_trial():
                return trial
            suffix = " yet" if self.status == SearchStatus.RUNNING else ""
            raise HarnessError(f"{self.storage.location} has no trial with a usable model{suffix}.")
        if trial := self.state.all_trials.get(str(trial_id).zfill(4)):
            return trial
        raise InputError(f"{format_option('trial', trial_id)}: there is no such trial. `status` lists them.")

    def select_checkpoint(self, trial_id: str | int | None = None, epoch: int | None = None) -> tuple[TrialRecord, int]:
        """Return the trial and the epoch that the user gave, by default the best of each.

        Raises:
            InputError: That epoch has no checkpoint.
        """
        trial = self.get_trial(trial_id)
        epochs = sorted(saved.epoch for saved in trial.checkpoints.values() if not saved.step)
        if not epochs:
            others = ", ".join(self.state.trials_with_checkpoints) or "none"
            raise InputError(
                f"Trial {trial.id} has no checkpoints (see checkpoints.keep_trials). These have: {others}."
            )
        if epoch is None:
            epoch = trial.get_best_saved_epoch(self.objective) or epochs[-1]
        if epoch not in epochs:
            raise InputError(
                f"{format_option('epoch', epoch)}: trial {trial.id} has checkpoints only of epochs {epochs}."
            )
        return trial, epoch


def _create_objective(manifest: dict[str, Any]) -> Objective:
    space = manifest["space"]
    if space.get("data", {}).get("train_on_val"):
        return LastEpoch(manifest["metric"], manifest["mode"])
    search = SearchSpec(constraints=space["search"].get("constraints", {}))
    return Objective(manifest["metric"], manifest["mode"], search.bounds)


def get_trial_config(space: Space, trial: TrialRecord) -> Config:
    """Return the config of a trial of `space`, with a replicate's own seed."""
    config = space.get_config(trial.params)
    if trial.seed is None:
        return config
    return config.model_copy(update={"seed": trial.seed})


def has_experiment(storage: Storage) -> bool:
    """Return True for an experiment, and False for an empty or missing directory.

    Raises:
        InputError: The directory holds something else, which must not be overwritten.
    """
    names = storage.list_directory()
    others = [name for name in names if name not in (lease.DIRECTORY, ".DS_Store") and not name.endswith(TEMP_SUFFIX)]
    if others and MANIFEST_FILE not in names:
        raise InputError(
            f"{storage.location} is not an experiment: it has no {MANIFEST_FILE}, and holds {', '.join(others[:3])}. "
            "Choose a new or empty directory."
        )
    return bool(others)


def write_manifest(storage: Storage, manifest: dict[str, Any]) -> None:
    """Create an experiment, by default of the current format."""
    storage.write(MANIFEST_FILE, json.dumps({"format": FORMAT_VERSION, **manifest}, indent=2).encode())


def read_manifest(storage: Storage) -> dict[str, Any]:
    """Return the content of `experiment.json`, after checking its format."""
    try:
        manifest = json.loads(storage.read(MANIFEST_FILE))
        version = manifest["format"]
    except FileNotFoundError:
        raise InputError(f"{storage.location} is not an experiment: it has no {MANIFEST_FILE}.") from None
    except ValueError, KeyError, TypeError:
        raise HarnessError(f"{storage.location}/{MANIFEST_FILE} is damaged. Restore it from a backup.") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{storage.location} has format {version}, but this release reads formats up to {FORMAT_VERSION}. "
            "Upgrade tune_harness."
        )
    return manifest
