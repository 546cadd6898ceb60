"""The protocol of model factories, and the factories that call a Python function or class."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import ValidationError
from torch import Tensor, nn

from tune_harness.cache import Cache
from tune_harness.errors import InputError, format_suggestion
from tune_harness.models.builtin import BUILT_IN
from tune_harness.models.sharing import list_storages
from tune_harness.usercode import Code, get_signature

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class ModelInputSpec:
    """The input that pretrained weights were trained on."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The means and standard deviations by channel, of pixels in [0, 1]."""


@dataclass(frozen=True)
class Pretrained:
    name: str
    """A unique name for these weights."""
    needs: ModelInputSpec
    download: Callable[[], Mapping[str, Tensor]]
    """Returns the weights without their head."""


class Factory(Protocol):
    def create(self, cache: Cache, args: Arguments, hints: Arguments) -> object:
        """Build a model.

        Args:
            cache: The cache that has the factory's entries.
            args: The values of `model.args`.
            hints: The task's values, such as `num_classes`, for the parameters that the factory names.

        Returns:
            The model. The caller checks its type.

        Raises:
            InputError: An argument is unknown, missing or invalid.
        """
        ...


@dataclass(frozen=True)
class BuiltInFactory:
    name: str

    def create(self, cache: Cache, args: Arguments, hints: Arguments) -> object:
        try:
            return _call_factory(BUILT_IN[self.name], self.name, args, hints)
        except ValidationError as error:
            first_error = error.errors()[0]
            rule = first_error["msg"].removeprefix("Input ").removeprefix("Value error, ")
            raise InputError(f"model.args.{first_error['loc'][0]}: {first_error['input']!r} {rule}.") from error


@dataclass(frozen=True)
class UserFactory:
    code: Code

    def load_callable(self, cache: Cache) -> Callable[..., object]:
        """Return the user's function or class, with unmodified module state."""
        target = self.code.load_fresh(cache)
        if isinstance(target, nn.Module) or not callable(target):
            raise InputError(
                f"model.name: '{self.code.label}' is an instance of {type(target).__name__}. "
                "It must be a function or a class that makes a new model for each trial."
            )
        return target

    def create(self, cache: Cache, args: Arguments, hints: Arguments) -> object:
        function = self.load_callable(cache)
        with self.code.intercept_files(cache):
            model = _call_factory(function, self.code.label, args, hints)
        if isinstance(model, nn.Module):
            self.code.get_namespace(cache).mark_if_shared([*model.modules(), *list_storages(model)])
        return model


@dataclass(frozen=True)
class CallableFactory:
    """Calls the caller's own object and not a copy, so that the model is an instance of the caller's class."""

    make: Callable[..., object]

    def create(self, cache: Cache, args: Arguments, hints: Arguments) -> object:
        return _call_factory(self.make, getattr(self.make, "__name__", "model"), args, hints)


def _call_factory(function: Callable[..., object], label: str, args: Arguments, hints: Arguments) -> object:
    """Call `function` with `args`, and with the `hints` that the signature names and the user has not set."""
    parameters = get_signature(function).parameters.values()
    named = {item.name: item for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)}
    unknown_names = [name for name in args if name not in named]
    if unknown_names and not any(item.kind is item.VAR_KEYWORD for item in parameters):
        suggestion = format_suggestion(unknown_names[0], named.keys() - hints.keys())
        raise InputError(f"model.args.{unknown_names[0]}: '{label}' has no such argument. {suggestion}")
    bound = function.keywords if isinstance(function, functools.partial) else {}
    keywords = {name: value for name, value in hints.items() if name in named and name not in bound} | dict(args)
    missing_names = [name for name, item in named.items() if item.default is item.empty and name not in keywords]
    if missing_names:
        message = f"model.args.{missing_names[0]}: '{label}' needs this argument."
        if hints:
            message += f" The harness supplies only {', '.join(hints)}."
        raise InputError(message)
    return function(**keywords)


def get_image_size(hints: Arguments) -> tuple[int, int] | None:
    """Return the `image_size` hint as `(height, width)`, or None if there is none."""
    size = hints.get("image_size")
    if size is None:
        return None
    if isinstance(size, int):
        return size, size
    return size[0], size[1]
