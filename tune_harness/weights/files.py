"""Reading and writing weights in the format that a file's suffix names."""

import io
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tune_harness.errors import HarnessError, InputError
from tune_harness.messages import get_logger
from tune_harness.weights.hdf5 import load_hdf5, serialize_hdf5
from tune_harness.weights.keys import strip_wrapper_prefixes
from tune_harness.weights.pickles import load_plain_values, load_tensors
from tune_harness.weights.selection import select_format1_state_dict, select_state_dict
from tune_harness.weights.state import compute_state_digest, copy_metadata, copy_to_cpu, require_tensors

logger = get_logger(__name__)

_TORCH_SUFFIXES = (".pt", ".pth", ".pth.tar", ".ckpt", ".bin")
_HDF5_SUFFIXES = (".h5", ".hdf5")
_READABLE_SUFFIXES = (*_TORCH_SUFFIXES, *_HDF5_SUFFIXES, ".safetensors")


def read_weights(path: str | os.PathLike[str], *, key: str | None = None, verbatim: bool = False) -> dict[str, Tensor]:
    """Read the tensors of a `state_dict`, bare or inside a checkpoint.

    Args:
        path: The file. Its suffix names the format.
        key: The dotted path of the `state_dict` inside a checkpoint that has several.
        verbatim: Whether to keep a prefix such as `module.` that all names have.

    Returns:
        The tensors by name, on the CPU.

    Raises:
        InputError: The file can't be read, has no `state_dict`, or has several and `key` is None.
    """
    state = read_state_dict(Path(path), key, "key")
    return state if verbatim else remove_wrapper_prefixes(state)


def read_state_dict(path: Path, key: str | None, key_parameter: str, is_format1: bool = False) -> dict[str, Tensor]:
    """Do the work of `read_weights(verbatim=True)`. Messages call `key` by the name `key_parameter`."""
    content, skipped_names = read_content(path)
    if is_format1 and (state := select_format1_state_dict(content)):
        return state
    try:
        state, other_keys = select_state_dict(content, key, key_parameter)
    except InputError as error:
        raise InputError(f"'{path}': {error}") from error
    if not state and skipped_names:
        raise InputError(
            f"'{path}' can't be read as weights: it holds a pickled {skipped_names[0]}, and loading that could run "
            "code. Save model.state_dict() instead."
        )
    if not state:
        raise InputError(f"'{path}' holds no tensors by name, at any level.")
    if other_keys:
        listing = ", ".join(map(repr, other_keys))
        logger.info(f"'{path.name}' also has weights under {listing}. To use them, set {key_parameter}.")
    return state


def read_content(path: Path) -> tuple[Any, list[str]]:
    """Return all that a file holds, and the names of the pickled classes that were skipped.

    Raises:
        InputError: The file is missing or corrupt, or has an unknown suffix.
    """
    name = path.name.lower()
    if not name.endswith(_READABLE_SUFFIXES):
        raise InputError(f"'{path}' is not a weights file: its name must end in {', '.join(_READABLE_SUFFIXES)}.")
    if not path.is_file():
        raise InputError(f"There is no file '{path}'.")
    try:
        if name.endswith(_TORCH_SUFFIXES):
            return load_tensors(path)
        return _READERS[".h5" if name.endswith(_HDF5_SUFFIXES) else ".safetensors"](path), []
    except Exception as error:  # A corrupt file can make these libraries raise any exception.
        raise InputError(f"'{path}' can't be read as weights: {str(error) or type(error).__name__}") from error


def remove_wrapper_prefixes(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` with `strip_wrapper_prefixes` applied to its keys."""
    return dict(zip(strip_wrapper_prefixes(state), state.values(), strict=True))


def write_weights(state: Mapping[str, Any], path: Path) -> None:
    """Write a `state_dict`, and verify that reading the file returns the same bits.

    Args:
        state: The values by name. Only `.pt` stores values other than tensors.
        path: The file. Its suffix names the format.

    Raises:
        InputError: The suffix is unknown, or its format can't store a value.
        HarnessError: The file could not be written, or reads back differently.
    """
    suffix = path.suffix.lower()
    if suffix not in _SERIALIZERS:
        raise InputError(f"'{path}': the suffix of a weights file must be one of {', '.join(_SERIALIZERS)}.")
    if suffix != ".pt":
        require_tensors(state, suffix)
    state = copy_metadata(copy_to_cpu(state), state)
    try:
        # Python writes the file, because these libraries report a full disk as an unrelated internal error.
        path.write_bytes(_SERIALIZERS[suffix](state))
        is_intact = compute_state_digest(_READERS[suffix](path)) == compute_state_digest(state)
    except OSError as error:
        raise HarnessError(f"Could not write {path.name}: {error.strerror or error}.") from error
    except Exception as error:
        raise HarnessError(f"Could not write {path.name}: {error}") from error
    if not is_intact:
        raise HarnessError(f"'{path}' does not give back the weights that were written to it.")


def serialize_torch(values: Mapping[str, Any]) -> bytes:
    """Return the bytes that `torch.save` writes."""
    buffer = io.BytesIO()
    torch.save(values, buffer)
    return buffer.getvalue()


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    return load_file(path)


def _serialize_safetensors(state: Mapping[str, Tensor]) -> bytes:
    from safetensors.torch import save

    return save(dict(state), metadata={"format": "pt"})


_READERS: dict[str, Callable[[Path], Any]] = {
    ".pt": load_plain_values,
    ".h5": load_hdf5,
    ".safetensors": _read_safetensors,
}
_SERIALIZERS: dict[str, Callable[[Mapping[str, Any]], bytes]] = {
    ".pt": serialize_torch,
    ".h5": serialize_hdf5,
    ".safetensors": _serialize_safetensors,
}
WEIGHT_SUFFIXES = tuple(_SERIALIZERS)
