"""Writing a generative model's samples, from the grids in its checkpoints. No model is built."""

from pathlib import Path

import imageio.v3 as iio

from tune_harness.errors import InputError, format_option
from tune_harness.experiment.checkpoints import read_checkpoint
from tune_harness.export.trained import TrainedModel
from tune_harness.tasks.grid import SAMPLES_FILE

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif")

_FRAME_MILLISECONDS = 400


def write_samples(trained: TrainedModel, path: Path) -> None:
    """Write the checkpoint's grid, or as a GIF the grids of all checkpoints that its trial has kept."""
    suffix = path.suffix.lower()
    if SAMPLES_FILE not in trained.files or trained.snapshot is None:
        raise InputError(
            f"{format_option('to', path.name)}: the task {trained.config.task.name} draws no samples, as generate does."
        )
    content = trained.files[SAMPLES_FILE]
    if suffix == ".gif":
        kept = trained.snapshot.state.all_trials[trained.card["trial"]].checkpoints.values()
        ordered = sorted((saved for saved in kept if not saved.step), key=lambda saved: saved.epoch)
        frames = [iio.imread(read_checkpoint(trained.snapshot.storage, saved)[SAMPLES_FILE]) for saved in ordered]
        content = iio.imwrite("<bytes>", frames, extension=suffix, is_batch=True, duration=_FRAME_MILLISECONDS, loop=0)
    elif suffix != ".png":
        content = iio.imwrite("<bytes>", iio.imread(content), extension=suffix, quality=95)
    path.write_bytes(content)
