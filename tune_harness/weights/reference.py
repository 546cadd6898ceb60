"""Reference outputs: what a model returns for seeded synthetic inputs, to verify a rebuilt model against.

The inputs are generated from their shapes and types, so a reference contains no sample of the user's data. Calls and
references are JSON values.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_harness.errors import InputError
from tune_harness.seeds import get_random_state, restore_random_state, seed_globals

Call = dict[str, Any]
"""`module` and `method` (None for the module's own call), and `args` and `kwargs` with tensors as descriptions."""

_MAX_CALLS = 4
_BATCH_SIZE = 2
_MAX_INPUT_VALUES = 2**26
_MAX_OUTPUT_TENSORS = 4
_MAX_VALUES_PER_TENSOR = 32
_TOLERANCE = 0.01
"""Relative to a tensor's largest value. It allows for other hardware, and for half precision inside the model."""


def trace_calls(model: nn.Module, run: Callable[[], object]) -> list[Call]:
    """Find the calls through which a task uses a model.

    Args:
        model: A model that is used only for probing. It is left in evaluation mode.
        run: A function that uses `model` as the task does.

    Returns:
        The outermost calls of the model's methods and submodules that give repeatable outputs for synthetic inputs.
    """
    model.eval()
    calls: list[Call] = []
    # A task that fails here reports that in its own checks.
    with _fork_random_state(model), _observe_calls(model, calls), suppress(Exception), torch.no_grad():
        run()
    repeatable = []
    with _fork_random_state(model):
        for call in calls:
            for candidate in (reduce_batch(call, _BATCH_SIZE), call):
                if verified := _verify_call(model, candidate):
                    repeatable.append(verified)
                    break
    return repeatable


def record_reference(model: nn.Module, calls: Sequence[Call]) -> list[Call]:
    """Return `calls` with their `outputs` for a model in evaluation mode. This reseeds the global generators."""
    reference = []
    for call in calls:
        # The trained model may reject a synthetic input. That must not fail the trial.
        with suppress(Exception):
            reference.append(call | {"outputs": _compute_outputs(model, call), "device": _get_device(model).type})
    return reference


def check_reference(model: nn.Module, reference: Sequence[Call]) -> None:
    """Verify that a model gives the recorded outputs. The model is left in evaluation mode.

    Raises:
        InputError: A call fails, or its outputs differ from the recorded ones.
    """
    model.eval()
    with _fork_random_state(model):
        for call in reference:
            # Each device type draws different noise from one seed.
            if call["is_random"] and call["device"] != _get_device(model).type:
                continue
            try:
                difference = _describe_difference(_compute_outputs(model, call), call["outputs"])
            except Exception as error:
                difference = f"raises {type(error).__name__}: {error}"
            if difference:
                name = ".".join(filter(None, ["model", call["module"], call["method"]]))
                raise InputError(
                    f"The rebuilt model is not the model that was scored: for the reference input, {name}() "
                    f"{difference}. Either its code or a file that it reads has changed, or it has state that is not "
                    "saved. Keep such state in buffers or in get_extra_state()."
                )


def iter_tensors(value: object) -> Iterator[Tensor]:
    """Yield the tensors in a value and in its nested lists, tuples and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from iter_tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_tensors(item)


@contextmanager
def _observe_calls(model: nn.Module, calls: list[Call]) -> Iterator[None]:
    """Append each distinct outermost call to `calls`. A call with unsupported arguments yields its inner calls."""
    is_inside_call = False

    def wrap_method(function: Callable[..., Any], module_name: str, method: str | None) -> Callable[..., Any]:
        @wraps(function)
        def observe_call(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside_call
            call = None if is_inside_call else _describe_call(module_name, method, args, kwargs)
            if call is None:
                return function(*args, **kwargs)
            is_inside_call = True
            try:
                result = function(*args, **kwargs)
            finally:
                is_inside_call = False
            is_new = all((known["module"], known["method"]) != (module_name, method) for known in calls)
            if is_new and len(calls) < _MAX_CALLS and _get_output_tensors(result):
                calls.append(call)
            return result

        return observe_call

    # `Module.__call__` looks up `_call_impl` on the instance, and runs the hooks inside it.
    targets: list[tuple[nn.Module, str, str, str | None]] = [
        (module, "_call_impl", name, None) for name, module in model.named_modules()
    ]
    targets += [(model, method, "", method) for method in _list_methods(model) if method not in vars(model)]
    for module, attribute, module_name, method in targets:
        vars(module)[attribute] = wrap_method(getattr(module, attribute), module_name, method)
    try:
        yield
    finally:
        for module, attribute, _, _ in targets:
            del vars(module)[attribute]


def _list_methods(model: nn.Module) -> set[str]:
    """Return the names of the public methods that the model's class adds to those of `nn.Module`."""
    return {
        name
        for name in dir(type(model))
        if not name.startswith("_")
        and (name == "forward" or not hasattr(nn.Module, name))
        and inspect.isfunction(inspect.getattr_static(type(model), name))
    }


def _describe_call(module: str, method: str | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call | None:
    """Return None if an argument can't be generated. Text and lists of numbers may be samples, so they are not kept."""

    def describe_argument(value: Any) -> Any:
        return value if value is None or type(value) in (bool, int, float) else _describe_tensors(value)

    try:
        return {
            "module": module,
            "method": method,
            "args": [describe_argument(value) for value in args],
            "kwargs": {name: describe_argument(value) for name, value in kwargs.items()},
        }
    except TypeError, RuntimeError:
        return None


def _describe_tensors(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        # Integers may be indices, and 1 is a valid index only if the example has a positive one.
        maximum = 1 if value.is_floating_point() else int((value > 0).any())
        return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch."), "max": maximum}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_describe_tensors(item) for item in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _describe_tensors(item) for key, item in value.items()}}
    raise TypeError(type(value))


def reduce_batch(call: Call, row_count: int) -> Call:
    """Return the call with `row_count` rows, if its arguments are tensors with one common first dimension."""
    tensors = [value for value in (*call["args"], *call["kwargs"].values()) if isinstance(value, dict)]
    row_counts = {tuple(value.get("shape", ())[:1]) for value in tensors}
    if len(row_counts) != 1 or row_counts == {()}:
        return call

    def reduce_argument(value: Any) -> Any:
        return value | {"shape": [row_count, *value["shape"][1:]]} if isinstance(value, dict) else value

    return call | {
        "args": [reduce_argument(value) for value in call["args"]],
        "kwargs": {name: reduce_argument(value) for name, value in call["kwargs"].items()},
    }


def _verify_call(model: nn.Module, call: Call) -> Call | None:
    """Return the call with its `is_random` flag, or None if it fails or its outputs are not repeatable."""
    device = _get_device(model)
    try:
        seed_globals(0, device)
        seeded_state = get_random_state(device)
        first = _compute_outputs(model, call)
        final_state = get_random_state(device)
        if _describe_difference(_compute_outputs(model, call), first, tolerance=_TOLERANCE / 100):
            return None
    except Exception:
        return None
    is_random = seeded_state["torch"] != final_state["torch"]
    if device.type == "cuda":
        is_random = is_random or not torch.equal(seeded_state["cuda"], final_state["cuda"])
    return call | {"is_random": is_random}


def bind_call(model: nn.Module, call: Call) -> Callable[[], object]:
    """Return a function that makes `call` on `model`, with seeded synthetic inputs."""
    device = _get_device(model)
    generator = np.random.Generator(np.random.PCG64(0))
    args = [_generate_argument(value, generator, device) for value in call["args"]]
    kwargs = {name: _generate_argument(value, generator, device) for name, value in call["kwargs"].items()}
    function = model.get_submodule(call["module"])
    if call["method"] is not None:
        if call["method"] not in _list_methods(function):
            raise AttributeError(f"the model has no method '{call['method']}'")
        function = getattr(function, call["method"])
    return partial(function, *args, **kwargs)


def _compute_outputs(model: nn.Module, call: Call) -> list[list[float | None]]:
    """Return evenly spaced values of each output tensor, with None for a value that is not finite."""
    device = _get_device(model)
    function = bind_call(model, call)
    seed_globals(0, device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        tensors = _get_output_tensors(function())
    samples = (tensor.flatten()[:: math.ceil(tensor.numel() / _MAX_VALUES_PER_TENSOR)].tolist() for tensor in tensors)
    return [[value if math.isfinite(value) else None for value in values] for values in samples]


def _get_output_tensors(result: object) -> list[Tensor]:
    if not isinstance(result, Tensor | Mapping | list | tuple):  # A dataclass or a distribution has tensors as fields.
        result = getattr(result, "__dict__", None)
    tensors = [tensor for tensor in iter_tensors(result) if tensor.is_floating_point() and tensor.numel()]
    return tensors[:_MAX_OUTPUT_TENSORS]


def _generate_argument(description: Any, generator: np.random.Generator, device: torch.device) -> Any:
    if description is None or isinstance(description, int | float):
        return description
    if "dict" in description:
        return {key: _generate_argument(item, generator, device) for key, item in description["dict"].items()}
    for container in (list, tuple):
        if container.__name__ in description:
            return container(_generate_argument(item, generator, device) for item in description[container.__name__])
    if math.prod(description["shape"]) > _MAX_INPUT_VALUES:
        raise ValueError(f"an input of shape {description['shape']} has more than {_MAX_INPUT_VALUES} values")
    dtype = vars(torch)[description["dtype"]]
    values = torch.from_numpy(generator.random(description["shape"], dtype=np.float32))
    if not dtype.is_floating_point:
        values = values.round() * description["max"]
    return values.to(device, dtype)


def _describe_difference(
    actual: list[list[float | None]], expected: list[list[float | None]], tolerance: float = _TOLERANCE
) -> str | None:
    if list(map(len, actual)) != list(map(len, expected)):
        return "returns tensors of other shapes"
    for actual_values, expected_values in zip(actual, expected, strict=True):
        scale = max((abs(value) for value in expected_values if value is not None), default=0.0)
        for value, expected_value in zip(actual_values, expected_values, strict=True):
            if expected_value is None:
                continue
            if value is None or abs(value - expected_value) > tolerance * scale + 1e-6:
                return f"returns {math.nan if value is None else value:.4g} where {expected_value:.4g} was recorded"
    return None


def _get_device(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


@contextmanager
def _fork_random_state(model: nn.Module) -> Iterator[None]:
    device = _get_device(model)
    state = get_random_state(device)
    try:
        yield
    finally:
        restore_random_state(state, device)
