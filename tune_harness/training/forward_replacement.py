"""Replacing the `forward` of single PyTorch modules with an equivalent function. The module tree is unchanged."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn


class ReplacementForward:
    """Binds a function to a module without a reference cycle, which would delay freeing the model."""

    def __init__(self, function: Callable[[Any, Any], Any], module: nn.Module) -> None:
        self._function = function
        self._module = weakref.ref(module)

    def __call__(self, input: Any) -> Any:
        return self._function(self._module(), input)

    def __reduce__(self) -> tuple[Any, ...]:
        """Bind the replacement in a deep copy of the module to that copy."""
        return type(self), (self._function, self._module())


def find_plain_modules[Module: nn.Module](model: nn.Module, module_type: type[Module]) -> list[Module]:
    """Return the modules of `model` that have exactly the type `module_type` and run that type's `forward`."""
    return [module for module in model.modules() if type(module) is module_type and "forward" not in vars(module)]


def replace_forward(modules: Iterable[nn.Module], function: Callable[[Any, Any], Any]) -> None:
    """Make each of `modules` compute `function(module, input)`."""
    for module in modules:
        vars(module)["forward"] = ReplacementForward(function, module)
