"""Exports from a search over a user's function or program."""

import io
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tune_harness.errors import HarnessError, InputError, format_option
from tune_harness.experiment.checkpoints import OUTPUT_PREFIX, WEIGHTS_FILE, Files, read_checkpoint
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.export.card import get_card_path
from tune_harness.export.staging import stage_files
from tune_harness.messages import get_logger

logger = get_logger(__name__)


def export_function_weights(
    snapshot: ExperimentSnapshot,
    to: Path,
    trial_id: str | int | None,
    epoch: int | None,
    renames: Mapping[str, str],
    force: bool,
) -> Path:
    """Write the `state_dict` that a function reported as `checkpoint["model"]`, with a card beside it.

    Raises:
        InputError: The suffix is no weights format, the file exists, or the checkpoint has no such `state_dict`.
    """
    import torch

    from tune_harness.weights import WEIGHT_SUFFIXES, compute_state_digest, rename_keys, write_weights

    if to.suffix.lower() not in WEIGHT_SUFFIXES:
        raise InputError(
            f"{format_option('to', str(to))}: a function's model is known only as weights, so the suffix must be one "
            f"of {', '.join(WEIGHT_SUFFIXES)}, .yaml."
        )
    missing_cause = "The function passed no checkpoint to trial.report()."
    trial, saved_epoch, files = _read_files(snapshot, trial_id, epoch, missing_cause)
    if epoch is None and trial.best and trial.best["epoch"] != saved_epoch:
        logger.warning(
            f"The best epoch of trial {trial.id}, {trial.best['epoch']}, has no checkpoint. "
            f"These weights are of epoch {saved_epoch}."
        )
    epoch = saved_epoch
    if WEIGHTS_FILE not in files:
        raise InputError(f"The checkpoint of trial {trial.id} has no state_dict under the key 'model'.")
    original = torch.load(io.BytesIO(files[WEIGHTS_FILE]), map_location="cpu", weights_only=True)
    weights = rename_keys(original, renames, format_option("rename").removesuffix("=")) if renames else original
    card = {
        "format": snapshot.manifest["format"],
        "trial": trial.id,
        "epoch": epoch,
        "config": snapshot.get_config(trial).to_json_dict(),
        "metrics": {key: value for key, value in trial.history[epoch - 1].items() if key not in ("epoch", "elapsed")},
        "fingerprints": snapshot.manifest["fingerprints"],
        "versions": snapshot.state.launch.versions,
        "weights_digest": compute_state_digest(weights),
        "renamed": {new: old for new, old in zip(weights, original, strict=True) if new != old},
    }
    with stage_files(to, force) as temp_path:
        write_weights(weights, temp_path)
        get_card_path(temp_path).write_text(json.dumps(card, indent=2) + "\n")
    return to


def export_command_output(snapshot: ExperimentSnapshot, to: Path, trial_id: str | int | None, force: bool) -> Path:
    """Copy a trial's `{output_directory}` to the directory `to`. With `force`, files of the same names are replaced.

    Raises:
        InputError: `to` is a file, it is not empty and `force` is not set, or the trial has no stored output.
    """
    if to.is_file():
        raise InputError(f"{format_option('to', str(to))} is a file, but a command's output is a directory.")
    if to.exists() and any(to.iterdir()) and not force:
        raise InputError(f"{to} is not empty. Pass {format_option('force', True)} to replace files in it.")
    _, _, files = _read_files(snapshot, trial_id, None, "No completed trial wrote a file into {output_directory}.")
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=to.parent) as temp_directory:
            for name, content in files.items():
                path = Path(temp_directory, name).resolve()
                if not path.is_relative_to(Path(temp_directory, OUTPUT_PREFIX).resolve()):
                    raise HarnessError(f"The journal names a file outside the trial's output: {name}")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            shutil.copytree(Path(temp_directory, OUTPUT_PREFIX), to, copy_function=shutil.move, dirs_exist_ok=True)
    except OSError as error:
        raise HarnessError(f"Could not write {to}: {error.strerror or error}.") from error
    return to


def _read_files(
    snapshot: ExperimentSnapshot, trial_id: str | int | None, epoch: int | None, missing_cause: str
) -> tuple[TrialRecord, int, Files]:
    """Read the chosen checkpoint. The best trial or epoch may have none, and then the best that has one is chosen."""
    state = snapshot.state
    if not state.trials_with_checkpoints:
        raise InputError(f"{missing_cause} {format_option('to', 'best.yaml')} writes the best config.")
    if trial_id is None and not (best_trial := snapshot.get_trial()).checkpoints:
        trial_id = next(iter(state.rank_trials(state.trials_with_checkpoints.values())), best_trial).id
        logger.warning(f"The best trial, {best_trial.id}, stored no files. Trial {trial_id} is the best that did.")
    trial, saved_epoch = snapshot.select_checkpoint(trial_id, epoch)
    checkpoint = trial.get_checkpoint(saved_epoch)
    assert checkpoint
    return trial, saved_epoch, read_checkpoint(snapshot.storage, checkpoint)
