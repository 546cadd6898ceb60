"""The `model` section of a space file."""

from typing import Any

from pydantic import Field

from tune_harness.space.section import Section


class ModelSpec(Section):
    name: Any = "convnet"
    """A built-in or torchvision name, `timm:NAME`, `module:callable` or `file.py:callable`. From Python a callable."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the model."""
    weights: str | None = None
    """A file of weights to start from, or `pretrained`."""
    weights_key: str | None = Field(default=None, exclude_if=lambda key: key is None)
    """The dotted path of the `state_dict` in a `weights` file that has several."""
    rename: dict[str, str] = Field(default_factory=dict)
    """Prefixes of the keys in `weights`, and what the model calls them."""
