"""Weights in HDF5: one dataset for each key of the `state_dict`."""

import io
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tune_harness.weights.state import copy_to_cpu, load_state, require_tensors


def save_hdf5(model_or_state: nn.Module | Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Write weights to an HDF5 file.

    HDF5 has no bfloat16, so such a tensor is stored as float32, which is exact, with a `dtype` attribute.

    Args:
        model_or_state: A model, or its `state_dict`.
        path: The file to write.

    Raises:
        InputError: The state has a value that is not a tensor.
        OSError: The file could not be written.
    """
    state = model_or_state.state_dict() if isinstance(model_or_state, nn.Module) else model_or_state
    require_tensors(state, ".h5")
    Path(path).write_bytes(serialize_hdf5(copy_to_cpu(state)))


def serialize_hdf5(state: Mapping[str, Tensor]) -> bytes:
    """Return the HDF5 file of tensors that are on the CPU."""
    import h5py

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for key, tensor in state.items():
            if tensor.dtype == torch.bfloat16:
                file.create_dataset(key, data=tensor.float().numpy()).attrs["dtype"] = "bfloat16"
            else:
                file.create_dataset(key, data=tensor.numpy())
    return buffer.getvalue()


def load_hdf5(path: str | os.PathLike[str], model: nn.Module | None = None) -> dict[str, Tensor]:
    """Read the numeric datasets of an HDF5 file.

    Args:
        path: The file to read.
        model: A model to load the tensors into, if any.

    Returns:
        The tensors by their path in the file.

    Raises:
        InputError: The tensors don't fit `model`.
        ValueError: A dataset refers to another file.
    """
    import h5py

    state = {}

    def read_dataset(key: str, node: object) -> None:
        if not isinstance(node, h5py.Dataset) or node.dtype.kind not in "biufc":
            return
        if node.external or node.is_virtual:
            raise ValueError(f"the dataset '{key}' points into another file")
        tensor = torch.from_numpy(np.asarray(node[()], dtype=node.dtype.newbyteorder("=")))
        state[key] = tensor.bfloat16() if node.attrs.get("dtype") == "bfloat16" else tensor

    with h5py.File(path, "r") as file:
        file.visititems(read_dataset)
    if model is not None:
        load_state(model, state)
    return state
