"""Saving and restoring everything that determines a model's outputs.

The attributes outside the `state_dict` and the reference outputs are stored in the `_metadata` that PyTorch attaches
to a `state_dict`. The result therefore still loads with `strict=True`, and one without them (format 1) restores too.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tune_harness.seeds import derive_seed, get_random_state, restore_random_state, seed_globals
from tune_harness.weights.attributes import Attribute, assign_attributes, find_attributes
from tune_harness.weights.reference import Call, check_reference, iter_tensors, record_reference
from tune_harness.weights.state import load_state

_METADATA_KEY = ".tune_harness"
"""The other keys are module paths, which never start with a dot."""


@dataclass(frozen=True)
class ModelExtras:
    """What a checkpoint stores about a model beside the keys of its `state_dict`. The field names are stored."""

    attributes: dict[str, Any] = field(default_factory=dict)
    """The non-persistent buffers, the tensor and array attributes, and the numbers that training changed."""
    exported_names: list[str] = field(default_factory=list)
    """The attributes that inference needs. The others may be activations of the user's samples."""
    reference: list[Call] = field(default_factory=list)


def get_extras(weights: Mapping[str, Any]) -> ModelExtras:
    """Return the extras that are attached to `weights`, or empty ones."""
    return ModelExtras(**getattr(weights, "_metadata", {}).get(_METADATA_KEY, {}))


def attach_extras(weights: Mapping[str, Any], extras: ModelExtras | None) -> dict[str, Any]:
    """Return a shallow copy of `weights` with `extras` attached, or with none if `extras` is None."""
    metadata = OrderedDict(getattr(weights, "_metadata", {}))
    metadata.pop(_METADATA_KEY, None)
    if extras is not None:
        metadata[_METADATA_KEY] = dict(vars(extras))
    result = OrderedDict(weights)
    vars(result)["_metadata"] = metadata
    return result


class ModelStateCollector:
    """Collects the `state_dict` of a model in training, with its extras attached."""

    def __init__(self, model: nn.Module, calls: Sequence[Call] = ()) -> None:
        """Note the initial attributes of `model`, which must be newly built. `calls` come from `trace_calls`."""
        self._model = model
        self._calls = calls
        self._initial_attributes = find_attributes(model)

    def collect(self) -> dict[str, Any]:
        """Return the state that resumes training. The model is not run."""
        attributes = self._select_attributes()
        return attach_extras(self._model.state_dict(), ModelExtras(_get_values(attributes)))

    def collect_with_reference(self) -> dict[str, Any]:
        """Return the state with reference outputs. The model must be in evaluation mode. This reseeds the globals."""
        before = self._select_attributes()
        versions = {name: _get_version(attribute.value) for name, attribute in before.items()}
        tracker = _ReadTracker()
        with tracker if any(not attribute.is_buffer for attribute in before.values()) else nullcontext():
            reference = record_reference(self._model, self._calls)
        attributes = self._select_attributes() if before else {}
        exported_names = []
        for name, attribute in attributes.items():
            value = attribute.value
            # What inference overwrites is derived from its inputs.
            if name not in before or before[name].value is not value or versions[name] != _get_version(value):
                continue
            if attribute.is_buffer or not isinstance(value, Tensor) or id(value) in tracker.tensor_ids:
                exported_names.append(name)
        return attach_extras(self._model.state_dict(), ModelExtras(_get_values(attributes), exported_names, reference))

    def _select_attributes(self) -> dict[str, Attribute]:
        selected = {}
        for name, attribute in find_attributes(self._model).items():
            initial = self._initial_attributes.get(name)
            value = attribute.value
            if initial is None and attribute.is_item:  # A container that grows is a log or a cache.
                continue
            if isinstance(value, Tensor):
                is_selected = True
            elif isinstance(value, np.ndarray):
                is_selected = initial is not None and np.shape(initial.value) == value.shape
            else:
                is_selected = initial is None or type(initial.value) is not type(value) or initial.value != value
            if is_selected:
                selected[name] = attribute
        return selected


def restore_attributes(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Assign the attributes that are attached to `weights`."""
    assign_attributes(model, get_extras(weights).attributes)


def restore_model(
    build: Callable[[], nn.Module], weights: Mapping[str, Any], seed: int, device: torch.device
) -> nn.Module:
    """Rebuild a trained model, and verify it against the reference outputs that are attached to `weights`.

    Args:
        build: Creates the model on the CPU.
        weights: The trained `state_dict`.
        seed: The trial's seed. The model is built from the same random stream as in the trial, which also restores
            random values that are not attributes of a module.
        device: The device to move the model to.

    Returns:
        The model in evaluation mode. The caller's random state is unchanged.

    Raises:
        InputError: The weights don't fit the model, or its outputs differ from the reference.
    """
    random_state = get_random_state(device)
    try:
        seed_globals(derive_seed(seed, "init"), device)
        model = build()
    finally:
        restore_random_state(random_state, device)
    load_state(model, weights)
    restore_attributes(model.to(device), weights)
    check_reference(model, get_extras(weights).reference)
    return model


class _ReadTracker(TorchFunctionMode):
    """Records the ids of the tensors that are passed to PyTorch's functions."""

    def __init__(self) -> None:
        self.tensor_ids: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensor_ids.update(map(id, iter_tensors((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _get_version(value: object) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def _get_values(attributes: Mapping[str, Attribute]) -> dict[str, Any]:
    values = {}
    for name, attribute in attributes.items():
        value = attribute.value
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.copy())
        # A view would be saved with all of its storage, which may be a whole data set.
        values[name] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
    return values
