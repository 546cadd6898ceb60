"""Summarizing by value the Python state that the code of a model or task can read."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

_MAX_OBJECT_COUNT = 100_000
_LIBRARY_PACKAGES = ("torch", "builtins", "abc", "typing", "logging")
_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
_REFLECTIVE_NAMES = frozenset({"getattr", "vars", "__dict__", "children", "modules", "named_children", "named_modules"})


def find_referenced_names(objects: Iterable[object]) -> set[str]:
    """Return the attribute and global names in the code that `objects` run after their construction.

    That code is the methods of their classes, and the functions in the modules of those methods.
    """
    functions: set[FunctionType] = set()
    for cls in {cls for item in objects for cls in type(item).__mro__ if not _is_library(cls)}:
        for member in vars(cls).values():
            # A property or another descriptor refers to its function.
            functions.update(item for item in (member, *gc.get_referents(member)) if isinstance(item, FunctionType))
    for namespace in {id(function.__globals__): function.__globals__ for function in functions}.values():
        functions.update(item for item in namespace.values() if isinstance(item, FunctionType))
    codes = [code for function in functions if not _is_library(function) for code in _iter_codes(function.__code__)]
    return {name for code in codes if code.co_name != "__init__" for name in code.co_names}


def summarize_state(roots: Iterable[object], referenced_names: set[str]) -> list[Any]:
    """Summarize all that is reachable from `roots`. Objects that could behave differently give unequal summaries.

    Args:
        roots: The objects to start from.
        referenced_names: From `find_referenced_names`. An attribute of a model that is not among them is omitted.
    """
    summary: list[Any] = []
    visited: dict[int, object] = {}  # The values keep temporary objects alive, so that no id is reused.
    pending = list(roots)
    while pending:
        if len(summary) > _MAX_OBJECT_COUNT:
            return [object()]
        value = pending.pop()
        if isinstance(value, int | float | str | bytes | None):
            summary.append(value)
        elif id(value) not in visited:
            visited[id(value)] = value
            description, children = _expand_object(value, referenced_names)
            summary.append(description)
            pending += children
    return summary


def select_attributes(attributes: Mapping[str, Any], referenced_names: set[str]) -> dict[str, Any]:
    """Return the `attributes` that code with `referenced_names` can read."""
    if not _REFLECTIVE_NAMES.isdisjoint(referenced_names):
        return dict(attributes)
    return {name: value for name, value in attributes.items() if name in referenced_names or name.startswith("_")}


def summarize_tensor(tensor: Tensor) -> str:
    """Return the shape and two checksums of `tensor`, as text, so that NaN equals itself."""
    values = tensor.detach().to_dense().float()
    return repr((tensor.shape, tensor.dtype, tensor.requires_grad, values.sum().item(), values.norm().item()))


def _expand_object(value: Any, referenced_names: set[str]) -> tuple[Any, list[Any]]:
    """Return a description of `value` itself, and the objects that it refers to."""
    if isinstance(value, Tensor):
        return summarize_tensor(value), []
    if isinstance(value, ModuleType):
        return value.__name__, []
    if isinstance(value, type | FunctionType) and _is_library(value):
        return value.__qualname__, []
    if isinstance(value, type):
        members = [member for name, member in vars(value).items() if not name.startswith("__")]
        return value.__qualname__, [*value.__bases__, *members]
    if isinstance(value, FunctionType):
        names = [name for code in _iter_codes(value.__code__) for name in code.co_names]
        variables = [value.__globals__.get(name) for name in names]
        return value.__code__, [value.__defaults__, value.__kwdefaults__, value.__closure__, *variables]
    if isinstance(value, nn.Module):
        return "module", [type(value), _get_module_attributes(value, referenced_names)]
    if isinstance(value, dict):
        return [key for key in value if isinstance(key, str)], list(value.values())  # Hooks have serial numbers.
    if isinstance(value, list | tuple | set | frozenset):
        return len(value), list(value)
    if referents := gc.get_referents(value):
        return type(value).__qualname__, referents
    return repr(value), []


def _get_module_attributes(module: nn.Module, referenced_names: set[str]) -> dict[str, Any]:
    attributes = dict(vars(module))
    for name in _MODULE_MEMBERS:
        attributes |= attributes.pop(name)
    if any(_is_library(cls) for cls in type(module).__mro__ if cls not in nn.Module.__mro__):
        return attributes  # The names that PyTorch's layers read are not in `referenced_names`.
    return select_attributes(attributes, referenced_names)


def _iter_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_codes(constant)


def _is_library(definition: type | FunctionType) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARY_PACKAGES
