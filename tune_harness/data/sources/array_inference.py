"""Inference of the layout, the value range and the class names of arrays."""

from collections.abc import Iterable, Sequence

import numpy as np

from tune_harness.data.metadata import PixelRange, SourceOptions
from tune_harness.data.names import format_truncated_list, normalize_class_name
from tune_harness.errors import InputError

# Resampling overshoots slightly, so a maximum just above 1 does not imply the 0..255 scale.
_MIN_BYTE_SCALE_MAXIMUM = 16


def is_channels_first(shape: Sequence[int], layout: str | None) -> bool:
    """Return whether a 3-dimensional `shape` is (C, H, W). Raise `InputError` if that is ambiguous without `layout`."""
    if layout is not None:
        return layout == "channels_first"
    first, middle, last = shape
    if (first in (1, 3)) != (last in (1, 3)):
        return first in (1, 3)
    if (first <= 4) != (last <= 4):
        return first <= 4
    if (first == middle) != (middle == last):
        return middle == last
    raise InputError(
        f"images of the shape {tuple(shape)} could have their channels first or last. "
        "Set data.layout to channels_first or channels_last."
    )


def get_number_type(dtype: np.dtype) -> str:
    """Return a name that is equal for the dtypes whose images share one scale."""
    return "float" if dtype.kind == "f" else dtype.name


def infer_pixel_range(slices: Iterable[np.ndarray], location: str) -> PixelRange:
    """Infer the scale of the values in `slices`. `location` names them in errors."""
    minimum = np.inf
    maximum = -np.inf
    is_float = False
    is_integral = True
    is_byte_fraction = True
    for values in slices:
        if values.dtype.kind not in "buif":
            raise InputError(f"{location} holds {values.dtype}, and images must be numbers.")
        if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
            return PixelRange() if values.dtype.itemsize == 1 else PixelRange(65535.0, fits_bytes=False)
        if not np.isfinite(values).all():
            raise InputError(f"{location} holds NaN or infinite values.")
        minimum = min(minimum, float(values.min()))
        maximum = max(maximum, float(values.max()))
        if values.dtype.kind in "fb":
            is_float = True
            floats = values.astype(np.float32, copy=False)
            is_integral = is_integral and _is_integral(floats)
            is_byte_fraction = is_byte_fraction and _is_integral(floats * 255)
    if minimum >= 0 and maximum <= 1 and is_float:
        return PixelRange(1.0, fits_bytes=is_byte_fraction)
    if minimum >= 0 and maximum <= 255 and (is_integral or maximum >= _MIN_BYTE_SCALE_MAXIMUM):
        return PixelRange(255.0, fits_bytes=is_integral)
    return PixelRange(1.0, unit_range=False, fits_bytes=False)


def to_pixels(array: np.ndarray, values: PixelRange) -> np.ndarray:
    """Convert `array` to uint8 if that is lossless, and otherwise to float32 on the 0..1 scale."""
    if values.fits_bytes and array.dtype == np.uint8:
        return array
    floats = array.astype(np.float32)
    return (
        np.rint(floats * (255 / values.max_value)).astype(np.uint8) if values.fits_bytes else floats / values.max_value
    )


def get_label_names(labels: np.ndarray | None, count: int, location: str) -> Sequence[str | None]:
    """Return the label of each of `count` samples as text. `labels` holds integers, text or one-hot rows."""
    if labels is None:
        return [None] * count
    if labels.shape == (1, count):
        labels = labels.T
    if labels.shape[:1] != (count,) or labels.ndim > 2:
        raise InputError(f"{location} has {count:,} images, but their labels have the shape {labels.shape}.")
    if labels.ndim == 2 and labels.shape[1] != 1:
        if not (((labels == 1).sum(axis=1) == 1).all() and ((labels == 0) | (labels == 1)).all()):
            raise InputError(
                f"the labels of {location} have the shape {labels.shape}, but not one 1 in each row of 0s."
            )
        labels = labels.argmax(axis=1)
    distinct, indices = np.unique(labels.ravel(), return_inverse=True)
    if distinct.dtype.kind == "f" and (fractions := distinct[~(distinct == np.rint(distinct))]).size:
        raise InputError(f"the labels of {location} must be whole numbers or text, and one is {fractions[0]}.")
    names = [normalize_class_name(label) for label in distinct.tolist()]
    return [names[index] for index in indices.tolist()]


def is_one_hot(labels: np.ndarray | None, count: int) -> bool:
    """Return whether `get_label_names` reads the `labels` of `count` samples as one-hot rows, which count from 0."""
    return labels is not None and labels.ndim == 2 and len(labels) == count and labels.shape[1] != 1


def resolve_class_names(
    labels: list[str], names: list[str] | None, options: SourceOptions, location: str, is_zero_based: bool = False
) -> list[str]:
    """Return the name of each of the distinct `labels`, which count from 0 or from 1. Other labels are kept.

    If the labels include neither 0 nor the number of names, both numberings fit and `options.first_label` decides.
    Otherwise they set `options.first_label` for the sources that follow.

    Args:
        labels: The distinct labels, as text.
        names: The source's class names, if it has any.
        options: The options of the data set.
        location: The source's name, for the error message.
        is_zero_based: Whether the source's format implies that labels count from 0.

    Raises:
        InputError: If both numberings fit and nothing decides between them.
    """
    if not labels or not names or len(set(names)) < len(names):
        return labels
    mappings = {first: {str(number): name for number, name in enumerate(names, first)} for first in (0, 1)}
    candidates = [first for first, mapping in mappings.items() if mapping.keys() >= set(labels)]
    if not candidates:
        return labels
    if len(candidates) == 1 or is_zero_based:
        first_label = candidates[0]
    elif options.first_label is not None:
        first_label = options.first_label
    else:
        raise InputError(
            f"{location} has {len(names)} class names and only the labels {format_truncated_list(labels)}, so the "
            f"label {labels[0]} may be '{mappings[0][labels[0]]}' (counting from 0) or '{mappings[1][labels[0]]}' "
            "(counting from 1). Store the class names as the labels, or remove the unused names."
        )
    if options.first_label is None and not is_zero_based:
        options.first_label = first_label
    return [mappings[first_label][label] for label in labels]


def _is_integral(values: np.ndarray) -> bool:
    # The tolerance is relative, so that small measurements are not taken for zeros.
    return bool((np.abs(values - np.rint(values)) <= 1e-6 * np.abs(values)).all())
