"""Opened image data: a small, picklable description from which a worker creates batches with its own cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tune_harness.cache import Cache
from tune_harness.data.digests import compute_digest
from tune_harness.data.limits import MAX_DEFAULT_SIDE
from tune_harness.data.metadata import ImageStorage, PixelRange, Shape
from tune_harness.formats import FORMAT_VERSION

if TYPE_CHECKING:
    import torch

    from tune_harness.data.batches import ImageSplit
    from tune_harness.data.readers import ReaderContext

Normalization = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and the standard deviation of each channel, on the 0..1 scale."""


@dataclass(frozen=True)
class DataRequirements:
    """The requirements of the task and of a pretrained model."""

    size: tuple[int, int] | None = None
    """The input size if `data.size` is not set."""
    channels: int | None = None
    normalization: Normalization | None = None
    """By default that of the training split."""
    labels: bool = True
    """False if labels are optional. An unlabeled sample has the label -1."""
    split_by: Literal["sample", "class", "folder"] = "sample"
    """The unit that stays in one split, and that fractions and counts refer to. "folder" is a top-level directory."""
    largest_side: int = MAX_DEFAULT_SIDE
    """The upper bound of the default size's longer side."""
    format_version: int = FORMAT_VERSION
    """The format of the experiment, whose rules decide how the data is read and split."""


@dataclass(frozen=True)
class Selection:
    """The samples that one source contributes to one split."""

    pixels: ImageStorage
    shape: Shape
    rows: np.ndarray
    labels: np.ndarray
    digest: str

    def remove_augmentation(self, split_name: str) -> Selection:
        """Return the same samples without the source's own random transforms, for the held-out split `split_name`.

        Raises:
            InputError: If the random transforms cannot be removed.
        """
        return replace(self, pixels=self.pixels.remove_augmentation(split_name))


@dataclass(frozen=True)
class ImageData:
    classes: list[str]
    shape: Shape
    """The input shape. If sources are joined, that of the first."""
    normalization: Normalization
    values: PixelRange
    selections: dict[str, dict[str, Selection]]
    """By split name, then by source name."""
    first_label: int | None = field(default=None, kw_only=True)
    """The integer label of the first class name, if a source has both."""

    def __getstate__(self) -> dict[str, Any]:
        """Omit the open splits, which belong to this process."""
        return {data_field.name: getattr(self, data_field.name) for data_field in fields(self)}

    @cached_property
    def fingerprint(self) -> str:
        """The digest of the images, the labels, the class names and the split. It ignores paths and file times."""
        splits = [[(part.digest, part.shape) for part in parts.values()] for parts in self.selections.values()]
        return compute_digest(self.classes, splits)

    @property
    def split_digests(self) -> dict[str, str]:
        """The digest of the samples and labels of "val" and of "test". It ignores the input shape."""
        return {
            name: compute_digest(self.classes, sorted(part.digest for part in self.selections[name].values()))
            for name in ("val", "test")
        }

    @property
    def entries(self) -> tuple[str, ...]:
        """The keys of the cache entries that a worker needs."""
        return tuple(dict.fromkeys(key for storage in self._storages for key in storage.entries))

    def get_summary(self) -> dict[str, Any]:
        """Return the sample count of each split, the classes and the input shape."""
        counts = {name: sum(len(part.rows) for part in parts.values()) for name, parts in self.selections.items()}
        return {**counts, "classes": list(self.classes), "shape": list(self.shape)}

    def get_preprocessing(self) -> dict[str, Any]:
        """Return how an image becomes the model's input: resize, crop, then `(value * scale - mean) / std`.

        If `requires_user_transform` is present, the image is the output of the user's `Dataset` and not a file.
        """
        mean, std = self.normalization
        preprocessing: dict[str, Any] = {"shape": list(self.shape)}
        if len(self.selections["train"]) > 1:
            preprocessing["source_shapes"] = {name: list(part.shape) for name, part in self.selections["train"].items()}
        preprocessing |= {
            "orientation": "upright, by EXIF",
            "transparency": "laid over white",
            "resize": "bilinear with antialiasing, keeping the aspect ratio, until the shape is covered",
            "crop": "centre",
            "scale": 1 / self.values.max_value,
            "unit_range": self.values.unit_range,
            "mean": list(mean),
            "std": list(std),
        }
        if self.first_label is not None:
            preprocessing["first_label"] = self.first_label
        first_storage, *other_storages = self._storages
        for storage in other_storages:
            preprocessing |= {key: value for key, value in storage.get_preprocessing().items() if key != "scale"}
        return preprocessing | first_storage.get_preprocessing()

    def merge_val_into_train(self) -> ImageData:
        """Return a copy whose training split also has the validation samples."""
        train = dict(self.selections["train"])
        for name, val in self.selections["val"].items():
            if name in train:
                train[name] = replace(
                    train[name],
                    rows=np.concatenate([train[name].rows, val.rows]),
                    labels=np.concatenate([train[name].labels, val.labels]),
                    digest=compute_digest(train[name].digest, val.digest),
                )
            else:
                train[name] = val
        return replace(self, selections=self.selections | {"train": train})

    def split(self, name: str, cache: Cache, device: torch.device) -> ImageSplit:
        """Open a split. It stays open as long as this object, so the trials of a worker share one upload.

        Args:
            name: "train", "val" or "test".
            cache: A cache that has `entries`.
            device: The device of the batches.

        Returns:
            The split, which provides the batches.
        """
        from tune_harness.data.readers import ReaderContext

        return self._open_split(name, self._reader_contexts.setdefault((cache, device), ReaderContext(cache, device)))

    def open_training_split(self, dataset_args: Mapping[str, Any], cache: Cache, device: torch.device) -> ImageSplit:
        """Open the training split with a trial's `data.args`. It stays open until other values are requested."""
        from tune_harness.data.readers import ReaderContext

        if all(getattr(storage, "args", None) in (None, dataset_args) for storage in self._storages):
            return self.split("train", cache, device)
        key = cache, device, "trial"
        if key not in self._reader_contexts or self._reader_contexts[key].dataset_args != dataset_args:
            self._reader_contexts[key] = ReaderContext(cache, device, dataset_args=dataset_args)
        return self._open_split("train", self._reader_contexts[key])

    def _open_split(self, name: str, context: ReaderContext) -> ImageSplit:
        from tune_harness.data.batches import ImageSplit, SourceSplit

        if name not in context.shared:
            selections = self.selections[name].items()
            context.shared[name] = ImageSplit(
                {source: SourceSplit(selection, self.normalization, context) for source, selection in selections}
            )
        split: ImageSplit = context.shared[name]
        return split

    def close_splits(self) -> None:
        """Release the open splits, with their device memory. `split` opens them again."""
        self._reader_contexts.clear()

    @cached_property
    def _reader_contexts(self) -> dict[tuple[object, ...], ReaderContext]:
        return {}

    @property
    def _storages(self) -> list[ImageStorage]:
        return [part.pixels for parts in self.selections.values() for part in parts.values()]
