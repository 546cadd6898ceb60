"""The files of a checkpoint, and saving, loading and rotating checkpoint directories in a user's own loop."""

import io
import os
import pickle
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tune_harness.errors import InputError
from tune_harness.experiment.checkpoints import STATE_FILE, WEIGHTS_FILE, Files
from tune_harness.experiment.retention import select_epochs_to_keep
from tune_harness.experiment.storage import LocalStorage
from tune_harness.weights.files import serialize_torch
from tune_harness.weights.pickles import load_plain_values


def serialize_checkpoint(weights: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the files of a checkpoint, by name."""
    return {STATE_FILE: serialize_torch(state), WEIGHTS_FILE: serialize_torch(weights)}


def deserialize_file(files: Files, name: str) -> dict[str, Any]:
    """Load one file of a checkpoint onto the CPU, without running pickled code."""
    return load_plain_values(io.BytesIO(files[name]))


def check_serializable(model: nn.Module) -> None:
    """Raise an `InputError` if the model has extra state that a checkpoint could not restore."""
    for key, value in model.state_dict().items():
        if isinstance(value, torch.Tensor):
            continue
        try:
            load_plain_values(io.BytesIO(serialize_torch({key: value})))
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise InputError(
                f"model: the {type(value).__name__} at '{key}' of its state_dict can't be loaded without running "
                "pickled code. get_extra_state() must return tensors, arrays, numbers, strings, or lists and dicts "
                "of them."
            ) from error


def write_files(directory: str | os.PathLike[str], files: Files) -> None:
    """Write each file into `directory` atomically."""
    storage = LocalStorage(directory)
    for name, content in files.items():
        storage.write(name, content)


def read_files(directory: str | os.PathLike[str]) -> Files:
    """Read the state and the weights of a checkpoint directory."""
    return {name: Path(directory, name).read_bytes() for name in (STATE_FILE, WEIGHTS_FILE)}


def save_checkpoint(
    folder: str | os.PathLike[str],
    epoch: int,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    **extra: Any,
) -> Path:
    """Write a checkpoint directory atomically.

    Args:
        folder: The parent directory of all checkpoints.
        epoch: The epoch, counted from 1.
        model: The model whose `state_dict` is saved.
        optimizer: The optimizer whose state is saved, if any.
        **extra: Other tensors and plain values to save.

    Returns:
        The path `folder/checkpoint_NNNNNN`.
    """
    target = Path(folder, f"checkpoint_{epoch - 1:06d}")
    temp_path = target.with_suffix(".tmp")
    state = {"epoch": epoch, "optimizer": optimizer.state_dict() if optimizer else None, **extra}
    write_files(temp_path, serialize_checkpoint(model.state_dict(), state))
    if target.exists():
        shutil.rmtree(target)
    return temp_path.rename(target)


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, Any]:
    """Restore a model and an optimizer from a checkpoint.

    Args:
        path: The directory that `save_checkpoint` returned.
        model: The model to load the weights into.
        optimizer: The optimizer to restore, if any.

    Returns:
        `epoch`, and the extra values that were saved.
    """
    files = read_files(path)
    model.load_state_dict(deserialize_file(files, WEIGHTS_FILE))
    state = deserialize_file(files, STATE_FILE)
    saved_optimizer = state.pop("optimizer")
    if optimizer:
        optimizer.load_state_dict(saved_optimizer)
    return state


def rotate_checkpoints(folder: str | os.PathLike[str], best_epoch: int | None = None, keep_every: int = 0) -> list[int]:
    """Delete all checkpoints except the latest, the best and the periodic ones.

    Args:
        folder: The parent directory of all checkpoints.
        best_epoch: An epoch to keep, if any.
        keep_every: Keep each epoch that is a multiple of this number. 0 keeps none for that reason.

    Returns:
        The remaining epochs, in ascending order.
    """
    saved = {int(path.name[-6:]) + 1: path for path in list_checkpoint_directories(folder)}
    kept = select_epochs_to_keep(saved, best_epoch, keep_every)
    for epoch in saved.keys() - kept:
        shutil.rmtree(saved[epoch])
    return sorted(kept)


def list_checkpoint_directories(directory: str | os.PathLike[str]) -> list[Path]:
    """Return the checkpoints in `directory`, oldest first."""
    return sorted(path for path in Path(directory).iterdir() if re.fullmatch(r"checkpoint_\d{6}", path.name))
