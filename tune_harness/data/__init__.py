"""Image data: a source is decoded into the cache once, and trials read batches from it.

Names are imported on first use, so that decoding processes and short commands do not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune_harness.data.augment import augment_images
    from tune_harness.data.batches import ImageSplit, SourceSplit
    from tune_harness.data.image_data import DataRequirements, ImageData
    from tune_harness.data.joined import JoinedLoader
    from tune_harness.data.loading import open_for_evaluation, open_images
    from tune_harness.data.names import is_named_source

__all__ = [
    "DataRequirements",
    "ImageData",
    "ImageSplit",
    "JoinedLoader",
    "SourceSplit",
    "augment_images",
    "is_named_source",
    "open_for_evaluation",
    "open_images",
]

_MODULES = {
    "DataRequirements": "image_data",
    "ImageData": "image_data",
    "ImageSplit": "batches",
    "JoinedLoader": "joined",
    "SourceSplit": "batches",
    "augment_images": "augment",
    "is_named_source": "names",
    "open_for_evaluation": "loading",
    "open_images": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
