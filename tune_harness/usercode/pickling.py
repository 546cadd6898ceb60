"""Serialization of a Python object for a process that cannot import the user's modules."""

import functools
import io
import marshal
import pickle
import sys
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from tune_harness.usercode.digest import Digest
from tune_harness.usercode.sources import is_user_module

_CACHED_FUNCTION_TYPE: Any = type(functools.cache(len))


def serialize_object(target: object) -> tuple[bytes, Digest]:
    """Return the pickle of `target`, which contains all of the user's code by value, and its digest."""
    with _register_user_modules_by_value(), io.BytesIO() as stream:
        _PayloadPickler(stream).dump(target)
        return stream.getvalue(), _compute_digest(target)


def deserialize_object(payload: bytes, builtins: dict[str, Any], class_scope: str = "") -> object:
    """Load a pickle from `serialize_object`.

    Args:
        payload: The pickle.
        builtins: The builtins of the loaded functions, which supply their `__import__` and `open`.
        class_scope: Equal classes of two payloads are one object only if they are loaded with the same scope.
    """
    function_globals = []

    def make_function(code: CodeType, global_names: dict[str, Any], *arguments: Any) -> FunctionType:
        global_names["__builtins__"] = builtins
        function_globals.append(global_names)
        return FunctionType(code, global_names, *arguments)

    def make_class(make_skeleton: Callable[..., type], *arguments: Any) -> type:
        *description, tracking_id, extra = arguments
        return make_skeleton(*description, class_scope + tracking_id, extra)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            match module, name:
                case "cloudpickle.cloudpickle", "_make_function":
                    return make_function
                case "cloudpickle.cloudpickle", "_make_skeleton_class" | "_make_skeleton_enum":
                    return functools.partial(make_class, super().find_class(module, name))
                case "_io", "open":  # IPython's `open` holds a reference to it.
                    return builtins["open"]
            return super().find_class(module, name)

    target = Unpickler(io.BytesIO(payload)).load()
    for global_names in function_globals:  # cloudpickle has reset the key, which nested functions inherit.
        global_names["__builtins__"] = builtins
    return target


@contextmanager
def _register_user_modules_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        # Reading a missing attribute of a lazy module would trigger imports.
        if (filename := getattr(module, "__dict__", {}).get("__file__"))
        and filename.endswith(".py")
        and is_user_module(name, filename)
        and module.__name__ == name
        and name not in registered
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _ByValuePickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _CACHED_FUNCTION_TYPE):  # It would be pickled by name.
            filename = getattr(sys.modules.get(obj.__module__), "__file__", None)
            if not filename or obj.__module__ == "__main__" or is_user_module(obj.__module__, filename):
                return _make_cached_function, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, FunctionType):
            try:
                get_annotations(obj)
            except NameError:  # cloudpickle would evaluate a name that is imported under TYPE_CHECKING.
                obj.__annotations__ = get_annotations(obj, format=Format.STRING)
        return super().reducer_override(obj)


class _PayloadPickler(_ByValuePickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle would drop the file name that tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        reduction = super().reducer_override(obj)
        if isinstance(obj, type) and reduction is not NotImplemented and len(reduction) > 2:
            # cloudpickle loads a class into the existing one with the same tracking id. With the digest
            # as that id, it never overwrites the user's live class, or another version of it.
            make, (*description, _, extra), *state = reduction
            return (make, (*description, _compute_digest(obj).get_hexdigest(), extra), *state)
        return reduction


def _compute_digest(target: object) -> Digest:
    return Digest(_ByValuePickler(io.BytesIO())).add(target)


def _make_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)
