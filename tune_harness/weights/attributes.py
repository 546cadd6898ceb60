"""The values of a model that its `state_dict` omits: non-persistent buffers and plain attributes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MODULE_FIELDS = frozenset(vars(nn.Module()))
_MAX_CONTAINER_ITEMS = 256


@dataclass(frozen=True)
class Attribute:
    """A value of a module, with the container and the key at which it is stored."""

    container: Any
    key: Any
    value: Any
    is_buffer: bool = False
    is_item: bool = False
    """Whether the container is a list, tuple or dict that the module holds."""


def find_attributes(model: nn.Module) -> dict[str, Attribute]:
    """Return the tensors, numeric arrays, numbers and `None`s outside the `state_dict`, by dotted name."""
    return {
        f"{prefix}.{name}".lstrip("."): attribute
        for prefix, module in model.named_modules()
        for name, attribute in _iter_attributes(module)
    }


def assign_attributes(model: nn.Module, values: Mapping[str, Any]) -> None:
    """Set the attributes that `values` names. Arrays are given as tensors.

    A tensor is written in place where possible, because a captured CUDA graph refers to it by address.
    """
    if not values:
        return
    attributes = find_attributes(model)
    modules = dict(model.named_modules())
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    for name, value in values.items():
        attribute = attributes.get(name)
        if attribute is None:  # The model creates it on first use.
            prefix, _, key = name.rpartition(".")
            if prefix not in modules or hasattr(modules[prefix], key):
                continue
            attribute = Attribute(vars(modules[prefix]), key, None)
        _assign_attribute(attribute, value, device)


def _assign_attribute(attribute: Attribute, value: Any, device: torch.device) -> None:
    current = attribute.value
    if isinstance(value, Tensor) and isinstance(current, np.ndarray):
        value = value.numpy().copy()
    elif isinstance(value, Tensor) and isinstance(current, Tensor):
        value = value.to(current.device, copy=True)
        if (current.shape, current.dtype) == (value.shape, value.dtype) and 0 not in current.stride():
            current.detach().copy_(value)
            return
    elif isinstance(value, Tensor):
        value = value.to(device, copy=True)
    if not isinstance(attribute.container, tuple):
        attribute.container[attribute.key] = value


def _iter_attributes(module: nn.Module) -> Iterator[tuple[str, Attribute]]:
    if isinstance(module, torch.jit.ScriptModule):
        return
    for name in sorted(module._non_persistent_buffers_set & module._buffers.keys()):
        if _is_supported(module._buffers[name]):
            yield name, Attribute(module._buffers, name, module._buffers[name], is_buffer=True)
    fields = vars(module)
    # The settings of PyTorch's own layers are constants, and skipping them keeps this function cheap.
    is_library_layer = type(module).__module__.startswith("torch.nn.")
    for name in sorted(fields.keys() - _MODULE_FIELDS):
        value = fields[name]
        if is_library_layer and not isinstance(value, Tensor):
            continue
        if _is_supported(value):
            yield name, Attribute(fields, name, value)
        elif isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in islice(items, _MAX_CONTAINER_ITEMS):
                if _is_supported(item):
                    yield f"{name}.{key}", Attribute(value, key, item, is_item=True)


def _is_supported(value: object) -> bool:
    if isinstance(value, Tensor):
        # A tensor that requires gradients is a parameter, or is computed from parameters in each forward pass.
        return type(value) is Tensor and value.layout == torch.strided and not (value.requires_grad or value.is_meta)
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.dtype.isnative
    return value is None or type(value) in (bool, int, float)
