"""The checkpoint files of a user's training function."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from tune_harness.experiment.checkpoints import STATE_FILE, WEIGHTS_FILE, Files

MODEL_KEY = "model"
_EXTRA_FILE = "extra.pt"
"""Takes the place of `STATE_FILE` for a function that never continues from a checkpoint."""


def serialize_function_checkpoint(checkpoint: Mapping[str, Any], resume_state: dict[str, Any] | None) -> Files:
    """Serialize what a function passed to `Trial.report`.

    A `state_dict` under `"model"` gets a file of its own, so that an export reads it without unpickling anything else.

    Args:
        checkpoint: The function's checkpoint.
        resume_state: The harness's own state, or None if the function cannot continue from this checkpoint.
    """
    files = {}
    remainder = dict(checkpoint)
    if _is_state_dict(remainder.get(MODEL_KEY)):
        files[WEIGHTS_FILE] = _serialize(remainder.pop(MODEL_KEY))
    if resume_state is not None:
        # `torch.save` would call into Python for each of the generators' thousands of integers.
        files[STATE_FILE] = _serialize({"checkpoint": remainder, "resume_state": pickle.dumps(resume_state)})
    elif remainder or not files:
        files[_EXTRA_FILE] = _serialize(remainder)
    return files


def deserialize_function_checkpoint(files: Files) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the function's checkpoint, with its tensors on the CPU, and the harness's own state."""
    state = _deserialize(files[STATE_FILE])
    checkpoint = state["checkpoint"]
    if WEIGHTS_FILE in files:
        checkpoint[MODEL_KEY] = _deserialize(files[WEIGHTS_FILE])
    return checkpoint, pickle.loads(state["resume_state"])


def _is_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and any(isinstance(item, torch.Tensor) for item in value.values())


def _serialize(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _deserialize(content: bytes) -> Any:
    # The function may store any object. Resuming an experiment runs its code anyway.
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
