"""A fingerprint of the Python variables in which a model's code could keep state between steps."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_MAX_DEPTH = 3
_MAX_ITEM_COUNT = 1000
"""A global may be an entire data set."""


def get_python_state(model: nn.Module) -> list[Any]:
    """Summarize the attributes of the layers and of their classes, and the globals and closures of their methods."""
    layers = list(model.modules())
    classes = dict.fromkeys(cls for layer in layers for cls in type(layer).__mro__[:-1])
    user_classes = [cls for cls in classes if not cls.__module__.startswith("torch.")]
    namespaces = {id(namespace): namespace for cls in user_classes for namespace in _iter_namespaces(cls)}
    return [_summarize_value(namespace, _MAX_DEPTH) for namespace in (*map(vars, layers), *namespaces.values())]


def _iter_namespaces(cls: type) -> Iterator[Any]:
    yield vars(cls)
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            yield method.__globals__
            for cell in method.__closure__ or ():
                with suppress(ValueError):  # an empty cell
                    yield [cell.cell_contents]


def _summarize_value(value: Any, depth: int) -> Any:
    if isinstance(value, Tensor):
        # A tensor on the GPU that changes in place does so in a replay too.
        return id(value), value._version if value.is_cpu else None
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if not depth or isinstance(value, nn.Module | ModuleType | type):
        return id(value)
    if isinstance(value, Mapping):
        items = islice(value.items(), _MAX_ITEM_COUNT)
        return [(key, _summarize_value(item, depth - 1)) for key, item in items if not str(key).startswith("__")]
    if isinstance(value, list | tuple | set | deque):
        return len(value), [_summarize_value(item, depth - 1) for item in islice(value, _MAX_ITEM_COUNT)]
    return _summarize_value(getattr(value, "__dict__", None), depth - 1)
