"""The parameters of a user's function or class."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, whose annotations may use names imported under `TYPE_CHECKING`."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
