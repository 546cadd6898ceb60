"""Images that are stored as arrays, in any layout and dtype."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from tune_harness.cache import Cache
from tune_harness.data.digests import compute_content_id, make_entry_key
from tune_harness.data.groups import SampleGroups
from tune_harness.data.metadata import DecodedSource, PixelRange, Shape, SourceMetadata, SourceOptions, encode_labels
from tune_harness.data.resizing import compute_stored_sizes, resize_to_cover
from tune_harness.data.sources.array_inference import (
    get_label_names,
    get_number_type,
    infer_pixel_range,
    is_channels_first,
    is_one_hot,
    resolve_class_names,
    to_pixels,
)
from tune_harness.data.store import Block, DecodePlan, store_images
from tune_harness.errors import InputError

_VALUES_PER_SLICE = 2**22

_RANGE_KEYS = ("white", "unit_range", "fits_bytes")
"""The names under which a cache entry stores the fields of `PixelRange`."""


@dataclass(frozen=True)
class SplitArrays:
    """The samples of one split."""

    location: str
    """The name of the array of images, for messages."""
    split: int
    images: Any
    """An array, or an HDF5 data set that is read in slices."""
    labels: np.ndarray | None
    layout: str | None = None

    @cached_property
    def _is_channels_first(self) -> bool:
        return self.images.ndim == 4 and is_channels_first(self.images.shape[1:], self.layout)

    @cached_property
    def shape(self) -> Shape:
        match self.images.shape[1:]:
            case (length,) if length > 1 and math.isqrt(length) ** 2 == length:
                return 1, math.isqrt(length), math.isqrt(length)
            case (height, width) if height and width:
                return 1, height, width
            case (first, second, third) if first and second and third:
                return (first, second, third) if self._is_channels_first else (third, first, second)
        raise InputError(
            f"{self.location} has the shape {self.images.shape}. Images must be (N, H, W), (N, H, W, C), (N, C, H, W) "
            "or flattened gray squares."
        )

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the images from `start` to `stop` as (N, H, W, C)."""
        channels, height, width = self.shape
        try:
            images = np.asarray(self.images[start:stop])
        except OSError as error:
            raise InputError(f"{self.location} can't be read: {error}") from None
        return images.transpose(0, 2, 3, 1) if self._is_channels_first else images.reshape(-1, height, width, channels)


@dataclass(frozen=True)
class Arrays:
    splits: list[SplitArrays]
    classes: list[str] | None = None
    """The names of integer labels, if the source has them."""
    values: PixelRange | None = None
    """By default inferred from the values."""
    groups: SampleGroups | None = None


class ArraySource:
    """The `Source` of arrays."""

    def __init__(
        self,
        name: str,
        identity: object,
        load: Callable[[], Arrays],
        cache: Cache,
        options: SourceOptions | None = None,
    ) -> None:
        """Read the metadata. `load` is called only if `cache` has no entry for `identity`."""
        self._name = name
        self._identity = identity
        self._load = load
        self._cache = cache
        self._options = options or SourceOptions()
        self._options.warn_about_user_transform()
        entry = cache.ensure_entry(make_entry_key("metadata", identity), self._write_metadata)
        metadata = json.loads((entry / "metadata.json").read_text())
        counts = metadata["counts"]
        self._sizes = np.repeat(metadata["sizes"], counts, axis=0)
        self.metadata = SourceMetadata(
            classes=resolve_class_names(
                metadata["labels"], metadata["class_names"], self._options, name, metadata["is_one_hot"]
            ),
            labels=np.load(entry / "labels.npy"),
            splits=np.repeat(np.array(metadata["splits"], dtype=np.int8), counts),
            shape=tuple(metadata["shape"]),
            values=PixelRange(*(metadata["values"][key] for key in _RANGE_KEYS)),
            groups=SampleGroups(**metadata["groups"]) if metadata["groups"] else None,
        )

    def prepare(self, shape: Shape) -> DecodedSource:
        stored_sizes = compute_stored_sizes(self._sizes, shape, self._options.max_side_ratio)

        def create_job(start: int, stop: int) -> Callable[[], Block]:
            return partial(self._decode_block, start, stop, shape)

        plan = DecodePlan(
            source_name=self._name,
            identity=(self._identity, self._options.max_side_ratio),
            shape=shape,
            stored_sizes=stored_sizes,
            dtype=np.uint8 if self.metadata.values.fits_bytes else np.float32,
            create_job=create_job,
            max_block_length=1 + _VALUES_PER_SLICE // math.prod(self.metadata.shape),
        )
        return store_images(plan, self._cache)

    @cached_property
    def _arrays(self) -> Arrays:
        return self._load()

    def _write_metadata(self, directory: Path) -> None:
        splits = [split for split in self._arrays.splits if len(split.images)]
        if not splits:
            raise InputError(f"{self._name} holds no images.")
        if len({split.shape[0] for split in splits}) > 1:
            details = ", ".join(f"{split.location} has {split.shape[0]}" for split in splits)
            raise InputError(f"the channels differ: {details}.")
        names = [name for split in splits for name in get_label_names(split.labels, len(split.images), split.location)]
        distinct_labels, labels = encode_labels(names)
        groups = self._arrays.groups
        metadata = {
            "labels": distinct_labels,
            "class_names": self._arrays.classes,
            "is_one_hot": any(is_one_hot(split.labels, len(split.images)) for split in splits),
            "shape": max(splits, key=lambda split: len(split.images)).shape,
            "values": dict(
                zip(_RANGE_KEYS, astuple(self._arrays.values or _infer_common_pixel_range(splits)), strict=True)
            ),
            "groups": {"name": groups.name, "values": list(groups.values)} if groups else None,
            "splits": [split.split for split in splits],
            "counts": [len(split.images) for split in splits],
            "sizes": [split.shape[1:] for split in splits],
        }
        (directory / "metadata.json").write_text(json.dumps(metadata))
        np.save(directory / "labels.npy", labels)

    def _decode_block(self, start: int, stop: int, shape: Shape) -> Block:
        chunks = []
        ids = []
        for split in self._arrays.splits:
            count = len(split.images)
            if max(start, 0) < min(stop, count):
                images = to_pixels(split.read(max(start, 0), min(stop, count)), self.metadata.values)
                ids += [compute_content_id(image.tobytes()) for image in images]
                if split.shape != shape:
                    height, width = compute_stored_sizes(split.shape[1:], shape, self._options.max_side_ratio).tolist()
                    images = np.stack([resize_to_cover(image, shape, (height, width)) for image in images])
                chunks.append(images)
            start -= count
            stop -= count
        if all(chunk.shape[1:3] == shape[1:] for chunk in chunks):
            return Block(np.concatenate(chunks), ids)
        return Block([image for chunk in chunks for image in chunk], ids)


def _infer_common_pixel_range(splits: list[SplitArrays]) -> PixelRange:
    if len({get_number_type(split.images.dtype) for split in splits}) > 1:
        dtypes = ", ".join(f"{split.location} is {split.images.dtype}" for split in splits)
        raise InputError(f"the splits may be on different scales: {dtypes}. Save them with one type.")

    def iter_slices() -> Iterator[np.ndarray]:
        for split in splits:
            length = 1 + _VALUES_PER_SLICE // math.prod(split.shape)
            yield from (split.read(start, start + length) for start in range(0, len(split.images), length))

    return infer_pixel_range(iter_slices(), splits[0].location)
