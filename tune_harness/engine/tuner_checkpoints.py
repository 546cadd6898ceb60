"""Retention of one trial's checkpoint directories in the storage of a user's own `tune.Tuner`."""

import json
import posixpath
import re
from operator import itemgetter
from typing import Any

from pyarrow import fs
from ray import tune

from tune_harness.engine import ray_compat
from tune_harness.experiment.ranking import EpochMetrics, Objective
from tune_harness.experiment.retention import select_epochs_to_keep

RESULT_FILE = "result.json"
_COMPLETE_MARKER = "complete"
_PINNED_MARKER = "pinned"


class TunerCheckpointManager:
    """Marker files in the directories tell a later process which checkpoints are complete, and which must stay."""

    def __init__(self, file_system: fs.FileSystem, directory: str) -> None:
        self._file_system = file_system
        self._directory = directory
        self._last_saved: tuple[str, EpochMetrics] | None = None
        self.rows: dict[str, EpochMetrics] = {}
        """The metrics of each checkpoint, by its path, in the order of saving."""

    @classmethod
    def open(cls, trainable: tune.Trainable) -> TunerCheckpointManager | None:
        """Read the trial's checkpoints and delete incomplete ones. Return None if it does not run under a `Tuner`."""
        storage = ray_compat.get_trial_storage(trainable)
        if storage is None:
            return None
        file_system, directory = storage
        manager = cls(file_system, directory)
        entries = file_system.get_file_info(fs.FileSelector(directory, allow_not_found=True))
        for path in sorted(entry.path for entry in entries if re.fullmatch(r"checkpoint_\d{6}", entry.base_name)):
            # A restored Tuner may count from an older snapshot, and would overwrite these directories.
            ray_compat.skip_checkpoint_indices(trainable, int(path[-6:]))
            if manager._has_marker(path, _COMPLETE_MARKER):
                with file_system.open_input_stream(f"{path}/{RESULT_FILE}") as stream:
                    manager.rows[path] = json.loads(stream.read())
            else:
                file_system.delete_dir(path)
        return manager

    def add_checkpoint(self, path: str, row: EpochMetrics, objective: Objective, keep_every: int) -> None:
        """Mark the checkpoint at `path` as complete, and delete those that are no longer kept."""
        self._write_marker(path, _COMPLETE_MARKER)
        # Each epoch is saved once by default. If it is saved twice, either may be a scheduler's, for others to clone.
        if self._last_saved and self._last_saved[1] is row:
            self._write_marker(self._last_saved[0], _PINNED_MARKER)
            self._write_marker(path, _PINNED_MARKER)
        self._last_saved = path, row
        self.rows[path] = row
        for dropped in self.rows.keys() - self._select_paths_to_keep(row["epoch"], objective, keep_every):
            # Tune itself may have deleted it, under `num_to_keep`.
            if self._has_marker(dropped, _COMPLETE_MARKER) and not self._has_marker(dropped, _PINNED_MARKER):
                self._file_system.delete_file(f"{dropped}/{_COMPLETE_MARKER}")
                self._file_system.delete_dir(dropped)
            del self.rows[dropped]

    def resolve_restore_point(self, requested: Any) -> Any:
        """Return what Tune requested, or the trial's newest checkpoint if Tune's snapshot names a deleted one."""
        path = ray_compat.get_restore_path(requested)
        if posixpath.dirname(path) != self._directory or not self.rows:
            return requested
        newest = max(self.rows)
        if path == newest:
            # The trial was paused here, and that is what a synchronous scheduler lets others clone.
            self._write_marker(path, _PINNED_MARKER)
        if path in self.rows:
            return requested
        checkpoint = tune.Checkpoint(newest, self._file_system)
        return ray_compat.replace_restore_point(requested, checkpoint, self.rows[newest]["epoch"])

    def _select_paths_to_keep(self, current_epoch: int, objective: Objective, keep_every: int) -> set[str]:
        # A clone or a restore can set a trial back. Later epochs are then void, and the newest save of each counts.
        paths = {row["epoch"]: path for path, row in self.rows.items() if row["epoch"] <= current_epoch}
        kept = {paths[epoch] for epoch in select_epochs_to_keep(paths, None, keep_every)}
        newest_first = list(self.rows.values())[::-1]
        best_row = objective.select_best(sorted(newest_first, key=itemgetter("epoch")))
        kept.update([path for path, row in self.rows.items() if row is best_row][-1:])
        return kept

    def _write_marker(self, path: str, marker: str) -> None:
        self._file_system.open_output_stream(f"{path}/{marker}").close()

    def _has_marker(self, path: str, marker: str) -> bool:
        return self._file_system.get_file_info(f"{path}/{marker}").type != fs.FileType.NotFound
