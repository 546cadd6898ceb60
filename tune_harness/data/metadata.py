"""The interface that all image sources implement, whatever their format."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tune_harness.data.groups import SampleGroups
from tune_harness.data.limits import MAX_STORED_SIDE_RATIO
from tune_harness.data.names import sort_class_names
from tune_harness.formats import FORMAT_VERSION
from tune_harness.messages import get_logger

if TYPE_CHECKING:
    from tune_harness.data.readers import Reader, ReaderContext

logger = get_logger(__name__)

Shape = tuple[int, int, int]
"""Channels, height and width."""
Size = tuple[int, int]
"""Height and width."""

NO_LABEL = -1


@dataclass(frozen=True)
class PixelRange:
    """The mapping from a source's values to the 0..1 scale."""

    max_value: float = 255.0
    """The divisor of the values."""
    unit_range: bool = True
    """False for measurements that follow no image convention and are not scaled."""
    fits_bytes: bool = True
    """Whether uint8 represents the values without loss."""


@dataclass
class SourceOptions:
    """The rules by which all sources of one data set are read."""

    format_version: int = FORMAT_VERSION
    first_label: int | None = None
    """The integer label of the first class name, 0 or 1, for a source whose own labels allow both.

    It comes from the trained model, or from the first source whose labels determine it.
    """
    user_transform: str | None = None
    """The trained model's note that it needs the transforms of the user's `Dataset`."""

    @classmethod
    def create_for_training(cls, format_version: int) -> SourceOptions:
        """Return the options for the data of a search. Format 1 reads ambiguous labels as zero-based."""
        return cls(format_version, 0 if format_version == 1 else None)

    @classmethod
    def create_for_evaluation(cls, format_version: int, preprocessing: Mapping[str, Any]) -> SourceOptions:
        """Return the options for new data, from the `preprocessing` of a trained model."""
        return cls(format_version, preprocessing.get("first_label"), preprocessing.get("user_transform"))

    @property
    def max_side_ratio(self) -> int:
        """The upper bound of a stored side, as a multiple of the input's side. Format 1 stores the center crop."""
        return 1 if self.format_version == 1 else MAX_STORED_SIDE_RATIO

    def warn_about_user_transform(self) -> None:
        """Warn, for a source that is not a `Dataset`, if the trained model needs the transforms of one."""
        if self.user_transform is not None:
            logger.warning(self.user_transform)

    def get_recorded_first_label(self) -> int | None:
        """Return the `first_label` that belongs in the preprocessing. Format 1 records none."""
        return None if self.format_version == 1 else self.first_label

    def compute_typical_size(self, shapes: Sequence[tuple[int, ...]]) -> Size:
        """Return the median height and the median width, which are the last two items of each of `shapes`.

        Format 1 uses the most common shape, which a single image determines if all shapes differ.
        """
        if self.format_version == 1:
            counts = Counter(shapes)
            *_, height, width = max(counts, key=lambda shape: (counts[shape], shape))
            return height, width
        return median_low(shape[-2] for shape in shapes), median_low(shape[-1] for shape in shapes)


@dataclass(frozen=True)
class SourceMetadata:
    classes: list[str]
    labels: np.ndarray
    """For each sample, its index in `classes`, or `NO_LABEL`."""
    splits: np.ndarray
    """For each sample, the split that the source assigns."""
    shape: Shape
    """The shape of a typical image."""
    values: PixelRange
    groups: SampleGroups | None = None


class ImageStorage(Protocol):
    """The location of a source's images. It is pickled for workers, so it holds no pixels and no cache paths."""

    @property
    def entries(self) -> tuple[str, ...]:
        """The keys of the cache entries that a reader needs."""

    def create_reader(self, rows: np.ndarray, context: ReaderContext) -> Reader:
        """Create a reader.

        Args:
            rows: The indices in the source of the images to read.
            context: The cache, the device, and the objects that the readers of one data set share.

        Returns:
            A reader whose index `i` is the image `rows[i]`.
        """

    def remove_augmentation(self, split_name: str) -> ImageStorage:
        """Return the same images without the source's own random transforms.

        Args:
            split_name: The held-out split that needs them, for the error message.

        Raises:
            InputError: If the random transforms cannot be removed.
        """

    def get_preprocessing(self) -> dict[str, Any]:
        """Return the keys that this source adds to, or replaces in, `ImageData.get_preprocessing()`."""


@dataclass(frozen=True)
class DecodedSource:
    """A source's images at one input shape."""

    pixels: ImageStorage
    ids: np.ndarray
    """Content hashes: equal for equal images, and independent of the input shape."""
    moments: np.ndarray
    """The mean and the mean square of each center crop on the 0..1 scale, as (samples, 2, channels)."""
    broken_rows: list[int] = field(default_factory=list)
    broken_causes: list[str] = field(default_factory=list)
    """For each of `broken_rows`, why it could not be decoded."""
    is_normalized: bool = False
    code_fingerprint: str = ""
    """The fingerprint of the user's code, if that produces the images."""


class Source(Protocol):
    @property
    def metadata(self) -> SourceMetadata:
        """The labels, splits and typical shape, which are known before decoding."""

    def prepare(self, shape: Shape) -> DecodedSource:
        """Decode the images, unless the cache has them.

        Args:
            shape: The input shape that each image is scaled to cover.

        Returns:
            The location, ids and statistics of the images.

        Raises:
            InputError: If the images cannot be read or do not fit in the cache.
        """


def encode_labels(names: Sequence[str | None]) -> tuple[list[str], np.ndarray]:
    """Return the sorted class names, and each sample's index among them."""
    classes = sort_class_names(name for name in set(names) if name is not None)
    indices = {None: NO_LABEL} | {name: index for index, name in enumerate(classes)}
    return classes, np.array([indices[name] for name in names], dtype=np.int64)
