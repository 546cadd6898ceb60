"""Calling the user's optimizer, schedule and loss with the arguments that the harness supplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tune_harness.usercode import get_signature


@dataclass(frozen=True)
class UserCallables:
    """What `optimizer.name`, `schedule.name` and `loss.name` refer to. None stands for a built-in name."""

    optimizer: Callable[..., Any] | None = None
    schedule: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None


def bind_arguments(function: Callable[..., Any], args: Mapping[str, Any], hints: Mapping[str, Any]) -> partial[Any]:
    """Bind `args` to `function`, and the `hints` that its signature names and that the user has not set."""
    names = set(get_signature(function).parameters)
    if isinstance(function, partial):
        names -= function.keywords.keys()
    return partial(function, **{name: value for name, value in hints.items() if name in names} | dict(args))
