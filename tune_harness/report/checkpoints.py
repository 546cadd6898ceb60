"""A summary of a trial's checkpoints. The only part of the report that imports torch, and only if it reads one."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tune_harness.experiment.checkpoints import CorruptCheckpointError, Files, read_checkpoint
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.search.gaussian_process import Array

if TYPE_CHECKING:
    from tune_harness.training.norm_history import EpochNorms

_MAX_BIN_COUNT = 60
_MAX_CHECKPOINT_COUNT = 8
_RUNNING_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Histogram:
    edges: Array
    fractions: Array
    tensor_rank: int

    @property
    def outline(self) -> list[tuple[float, float]]:
        """The density at the center of each bin, and 0 at both ends."""
        centers = (self.edges[1:] + self.edges[:-1]) / 2
        densities = self.fractions / np.diff(self.edges)
        return [(self.edges[0], 0.0), *zip(centers.tolist(), densities.tolist(), strict=True), (self.edges[-1], 0.0)]


@dataclass
class CheckpointSummary:
    histograms: dict[str, dict[int, Histogram]] = field(default_factory=dict)
    """By layer, then by epoch."""
    norms: list[EpochNorms] = field(default_factory=list)
    artifacts: dict[str, bytes] = field(default_factory=dict)
    """The task's files of the best epoch."""
    errors: list[str] = field(default_factory=list)


def summarize_checkpoints(snapshot: ExperimentSnapshot, trial: TrialRecord | None) -> CheckpointSummary:
    """Read the trial's best checkpoint and evenly spaced others, one at a time, since a model may be large.

    A corrupt checkpoint is listed in `errors`. Those of a user's own training code have no known layout, and are
    not read.
    """
    summary = CheckpointSummary()
    if trial is None or not snapshot.space.is_builtin:
        return summary
    checkpoints = sorted((one for one in trial.checkpoints.values() if not one.step), key=lambda one: one.epoch)
    spaced_indices = set(np.linspace(0, len(checkpoints) - 1, _MAX_CHECKPOINT_COUNT).round().tolist())
    for index, checkpoint in enumerate(checkpoints):
        is_best = checkpoint is trial.best_checkpoint
        if index not in spaced_indices and not is_best:
            continue
        try:
            files = read_checkpoint(snapshot.storage, checkpoint)
        except CorruptCheckpointError as error:
            summary.errors.append(f"{error}, so epoch {checkpoint.epoch} is not shown.")
            continue
        _add_weights(summary, checkpoint.epoch, files)
        # Artifacts such as the confusion matrix come from the validation split.
        if is_best and not snapshot.space.base.data.train_on_val:
            summary.artifacts = {name: content for name, content in files.items() if not name.endswith(".pt")}
    return summary


def _add_weights(summary: CheckpointSummary, epoch: int, files: Files) -> None:
    import torch

    from tune_harness.training.checkpoint import WEIGHTS_FILE, deserialize_file
    from tune_harness.training.norm_history import read_norm_history

    summary.norms = read_norm_history(files)
    for name, tensor in deserialize_file(files, WEIGHTS_FILE).items():
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or name.endswith(_RUNNING_STATISTICS):
            continue
        values = tensor.detach().to_dense().double().numpy().ravel()
        values = values[np.isfinite(values)]
        if values.size:
            counts, edges = np.histogram(values, min(_MAX_BIN_COUNT, max(5, int(values.size**0.5))))
            summary.histograms.setdefault(name, {})[epoch] = Histogram(edges, counts / values.size, tensor.dim())
