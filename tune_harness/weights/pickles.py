"""Reading the files of `torch.save` without running pickled code."""

import argparse
import os
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import PosixPath, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

_SYSTEM_MODULES = frozenset({"os", "posix", "nt", "sys", "subprocess"})
_TENSOR_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


def load_plain_values(file: str | os.PathLike[str] | IO[bytes]) -> Any:
    """Load tensors, containers, numbers, NumPy values, paths and `argparse.Namespace`s onto the CPU.

    Raises:
        pickle.UnpicklingError: The file has an object of another type.
    """
    with torch.serialization.safe_globals(_list_plain_types()):
        return torch.load(file, map_location="cpu", weights_only=True)


def load_tensors(path: str | os.PathLike[str]) -> tuple[Any, list[str]]:
    """Load the tensors of a checkpoint, whatever objects were saved beside them.

    Returns:
        The content, and the names of the classes and functions that were replaced by inert placeholders. None of them
        is imported or called.

    Raises:
        pickle.UnpicklingError: The file is corrupt, or refers to a function of the operating system.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns about pickle protocols other than 2.
            return load_plain_values(path), []
    except pickle.UnpicklingError:
        skipped_names: list[str] = []

    class TensorUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module in _SYSTEM_MODULES:
                raise pickle.UnpicklingError(f"it holds a pickled {module}.{name}, and loading that could run code.")
            if (module, name) == ("collections", "OrderedDict"):
                return OrderedDict
            if module == "torch._utils" and name in _TENSOR_BUILDERS:
                return _SealedFunction(getattr(torch._utils, name))
            if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
            skipped_names.append(f"{module}.{name}")
            return _Placeholder

    # With a `pickle_module`, PyTorch resolves every global except its storage types through that module's unpickler.
    pickle_module = SimpleNamespace(
        __name__=__name__,
        Unpickler=TensorUnpickler,
        load=lambda file, **options: TensorUnpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=pickle_module, weights_only=False), skipped_names


class _Placeholder(dict[Any, Any]):
    """Replaces any pickled class or function. It keeps the items of a mapping, and discards all other state."""

    __slots__ = ()
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> _Placeholder:
        return _Placeholder()

    def __setstate__(self, state: Any) -> None:
        pass

    append = extend = add = __setstate__


class _SealedFunction:
    """Lets a pickle call a function, but not modify it."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError("it sets the state of a function.")


def _list_plain_types() -> list[Any]:
    builders: list[Any] = [value.__reduce__()[0] for value in (np.float64(0), np.zeros(0))]
    numpy_1_builders = [(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in builders]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLefd"}
    return [argparse.Namespace, PosixPath, PurePosixPath, np.ndarray, np.dtype, *builders, *numpy_1_builders, *dtypes]
