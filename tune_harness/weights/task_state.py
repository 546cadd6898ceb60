"""Saving and restoring the attributes of a task that training changes, such as a step count or a teacher model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class TaskStateTracker:
    """Tracks a task's numbers, and the tensors, modules and optimizers that it has when it is created.

    Values that still equal their initial ones are not saved, so a frozen network or a data tensor costs no space.
    """

    def __init__(self, task: object) -> None:
        self._attributes: dict[str, Any] = getattr(task, "__dict__", {})
        self._checksums = {name: _compute_checksum(value) for name, value in self._attributes.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the changed attributes by name."""
        state = {}
        for name, value in self._attributes.items():
            initial_checksum = self._checksums.get(name)
            if _is_number(value):
                if value != initial_checksum:
                    state[name] = value
            elif isinstance(value, torch.optim.Optimizer) and name in self._checksums:
                state[name] = value.state_dict()
            elif initial_checksum is not None and _compute_checksum(value) not in (None, initial_checksum):
                state[name] = value.detach().clone() if isinstance(value, Tensor) else value.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        for name, saved in state.items():
            current: Any = self._attributes.get(name)
            if isinstance(saved, Mapping):
                current.load_state_dict(saved)
            elif isinstance(current, Tensor) and isinstance(saved, Tensor):
                current.data = saved.to(current.device)
            else:
                self._attributes[name] = saved


def _is_number(value: object) -> bool:
    return type(value) in (bool, int, float)


def _compute_checksum(value: Any) -> object:
    """Return a value that changes with a number, a tensor or a module, or None for any other type."""
    if _is_number(value):
        return value
    if isinstance(value, Tensor) and not value.is_complex():
        return repr(value.detach().sum(dtype=torch.float64).item())  # As text, NaN equals NaN.
    if isinstance(value, nn.Module):
        return [_compute_checksum(item) for item in value.state_dict().values() if isinstance(item, Tensor)]
    return None
