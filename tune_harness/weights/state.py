"""Copying, hashing and loading a `state_dict` in memory."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_harness.errors import InputError

_MAX_ERROR_LENGTH = 600


def copy_to_cpu(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy whose tensors are on the CPU, are contiguous and have separate storages."""
    copies = dict(state)
    for key, value in state.items():
        if isinstance(value, Tensor):
            copies[key] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copies


def require_tensors(state: Mapping[str, Any], suffix: str) -> None:
    """Raise an `InputError` if `state` has a value, such as extra state, that the format `suffix` can't store."""
    for key, value in state.items():
        if not isinstance(value, Tensor):
            raise InputError(
                f"The model's state has a {type(value).__name__} at '{key}', but {suffix} stores only tensors. "
                "Write a .pt file, or return a tensor from get_extra_state()."
            )


def compute_state_digest(state: Mapping[str, Any]) -> str:
    """Return a hash that is equal for states with the same keys, types, shapes and bits."""
    digest = hashlib.sha256()
    for key in sorted(state):
        for chunk in _iter_bytes(key, state[key]):
            digest.update(chunk)
    return digest.hexdigest()


def copy_metadata(state: Mapping[str, Any], source: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state` with the layer versions that PyTorch attached to `source`. Some models don't load without them."""
    result = OrderedDict(state)
    vars(result).update(getattr(source, "__dict__", {}))
    return result


def load_state(model: nn.Module, state: Mapping[str, Any], strict: bool = True) -> None:
    """Call `model.load_state_dict` with a state from any file format.

    Raises:
        InputError: The keys or shapes don't fit the model.
    """
    try:
        model.load_state_dict(copy_metadata(state, model.state_dict()), strict=strict)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:_MAX_ERROR_LENGTH]
        raise InputError(f"The weights don't fit the model. {cause}") from error


def _iter_bytes(key: object, value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, Tensor):
        yield ascii((key, value.dtype, tuple(value.shape))).encode()
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        yield flat.view(torch.uint8).numpy().data
    elif isinstance(value, Mapping | list | tuple):
        yield ascii((key, len(value))).encode()
        for item_key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iter_bytes(item_key, item)
    elif isinstance(value, Set):
        yield ascii((key, sorted(map(ascii, value)))).encode()
    elif isinstance(value, np.ndarray | np.generic):
        yield ascii((key, value.tolist())).encode()
    else:
        yield ascii((key, value)).encode()
