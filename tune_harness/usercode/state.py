"""Detection of changes to the objects that the user's code holds between calls."""

import functools
import gc
import io
import logging
import random
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_OPAQUE_TYPES = (ModuleType, CodeType, BuiltinFunctionType, logging.Logger, logging.Handler, io.IOBase, PurePath)
_DYNAMO_GLOBAL = re.compile(r"__(compiled_fn|builtins_dict|resume_at|gen_rand_values)_|\w*_\d{9,}_c\d+$")
_CACHED_FUNCTION_TYPE: Any = type(functools.cache(len))


class StateSnapshot:
    """The objects that are reachable from `roots`: globals, class attributes, defaults, closures and caches.

    Args:
        roots: Modules, or any other objects.
        is_user_definition: Whether to traverse a class's attributes, or a function's globals and cache.
    """

    def __init__(self, roots: Iterable[object], is_user_definition: Callable[[Any], bool]) -> None:
        self._roots = [vars(root) if isinstance(root, ModuleType) else root for root in roots]
        self._is_user_definition = is_user_definition
        # Holding the objects keeps their ids unique.
        self._objects, self._values = self._walk_objects()

    def is_modified(self) -> bool:
        """Return whether a reachable object was changed, added or removed since the snapshot."""
        return self._walk_objects()[1] != self._values

    def has_any(self, objects: Iterable[object]) -> bool:
        """Return whether any of `objects` was reachable. A tensor's storage is reachable from the tensor."""
        return any(id(item) in self._objects for item in objects)

    def _walk_objects(self) -> tuple[dict[int, object], list[object]]:
        objects: dict[int, object] = {}
        values: list[object] = []
        pending = list(self._roots)
        while pending:
            value = pending.pop()
            if type(value) in _SCALAR_TYPES:
                values.append((type(value), value))
                continue
            values.append(id(value))
            if id(value) not in objects:
                objects[id(value)] = value
                pending.extend(self._list_children(value))
        return objects, values

    def _list_children(self, value: Any) -> list[Any]:
        # `isinstance` would read `__class__`, which a lazy proxy resolves.
        kind = type(value)
        if issubclass(kind, _OPAQUE_TYPES):
            return []
        if issubclass(kind, type):
            if not self._is_user_definition(value):
                return []
            return [*value.__bases__, *_list_items(vars(value))]
        if kind is FunctionType:
            children = [value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)]
            if self._is_user_definition(value):
                children.append(value.__globals__)
            return children
        if kind is _CACHED_FUNCTION_TYPE:
            if not self._is_user_definition(value.__wrapped__):
                return []
            return [value.cache_info().currsize, value.__wrapped__]
        if kind is dict:
            return _list_items(value)
        if issubclass(kind, Iterator):  # Its position cannot be read, so it always counts as modified.
            return [object()]
        children = []
        # Reading `__dict__` creates it, which changes the result of `get_referents`.
        with suppress(AttributeError):
            children.append(object.__getattribute__(value, "__dict__"))
        native_state = _get_native_state(value)
        return children + (gc.get_referents(value) if native_state is None else native_state)


def _list_items(mapping: dict[Any, Any] | MappingProxyType[str, Any]) -> list[Any]:
    """Return the keys and values, without the entries that the interpreter or `torch.compile` maintains."""
    children = []
    for key, value in list(mapping.items()):
        is_special = type(key) is str and key.startswith("__") and key.endswith("__")
        if (is_special and type(value) is not FunctionType) or type(value) is ModuleType:
            continue
        if type(key) is str and _DYNAMO_GLOBAL.match(key):
            continue
        children += [key, value]
    return children


def _get_native_state(value: Any) -> list[Any] | None:
    """Return the state of an array or a random generator, which is not visible to the garbage collector."""
    kind = type(value)
    if issubclass(kind, random.Random) and kind is not random.SystemRandom:
        return [hash(value.getstate())]
    if numpy := sys.modules.get("numpy"):
        if issubclass(kind, numpy.ndarray):
            if value.dtype.hasobject:
                return list(value.flat)
            if not value.flags.writeable:
                return []
            return [str(value.shape), zlib.crc32(value.ravel("K").view(numpy.uint8))]
        if issubclass(kind, numpy.random.BitGenerator):
            return [str(value.state)]
    if torch := sys.modules.get("torch"):
        if issubclass(kind, torch.Generator):
            return [zlib.crc32(value.get_state().numpy())]
        if issubclass(kind, torch.Tensor):
            return _get_tensor_state(value, torch)
    return None


def _get_tensor_state(tensor: Any, torch: Any) -> list[Any]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return []
    if tensor.layout != torch.strided or tensor.is_quantized or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return [tensor._version]
    # The version counter misses writes through `.data` and by native kernels, so the content is hashed.
    content = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if content.stride(0) != 1:
        content = content.clone(memory_format=torch.contiguous_format)
    content = content.view(torch.uint8)
    layout = str((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad))
    hooks = chain.from_iterable((tensor._backward_hooks or {}).items())
    has_gradient = tensor.is_leaf and tensor.grad is not None
    return [tensor.untyped_storage(), layout, zlib.crc32(content.numpy()), has_gradient, *hooks]
