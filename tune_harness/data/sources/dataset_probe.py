"""Checks on a few samples of a user's `Dataset`: whether it is random, and whether image files reproduce it."""

from collections.abc import Callable, Iterable
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tune_harness.data import image_io
from tune_harness.data.dataset_reader import Augmentation
from tune_harness.data.dataset_transforms import find_original_image
from tune_harness.data.digests import compute_digest
from tune_harness.data.metadata import PixelRange
from tune_harness.data.names import TRAIN
from tune_harness.data.resizing import convert_dtype, resize_to_cover
from tune_harness.data.user_samples import UserSamples, convert_to_uint8_if_exact, fork_rng
from tune_harness.errors import InputError

SampleFunction = Callable[[int, np.ndarray, Any], Any]
"""Computes a result from a row, its image and its label."""

_PROBED_SAMPLE_COUNT = 64
# The number of differently seeded reads. A transform with probability 0.03 is detected in 99.9% of launches.
_PROBED_DRAW_COUNT = 256


def select_probed_rows(rows: np.ndarray) -> list[int]:
    """Return evenly spaced elements of `rows`."""
    if not len(rows):
        return []
    probed_rows: list[int] = rows[np.unique(np.linspace(0, len(rows) - 1, _PROBED_SAMPLE_COUNT).astype(int))].tolist()
    return probed_rows


def map_samples(samples: UserSamples, rows: Iterable[int], function: SampleFunction, is_augmented: bool) -> list[Any]:
    """Apply `function` to the samples at `rows`. All get one seed, so that copies of an image stay identical."""
    results = []
    with fork_rng() as set_seed:
        for row in rows:
            set_seed(0)
            results.append(function(row, *samples.get_sample(row, is_augmented)))
    return results


def detect_augmentation(samples: UserSamples) -> Augmentation:
    """Return whether the training samples are random, and whether they are verifiably not once that is removed."""
    rows = select_probed_rows(np.flatnonzero(samples.splits == TRAIN))
    has_known_augmentation = samples.unaugmented is not samples.joined
    try:
        digests = map_samples(samples, rows, lambda row, image, label: compute_digest(image), is_augmented=False)
        with fork_rng() as set_seed:
            for seed, (row, digest) in zip(
                range(1, _PROBED_DRAW_COUNT + 1), cycle(zip(rows, digests, strict=True)), strict=False
            ):
                set_seed(seed)
                if compute_digest(samples.get_sample(row, is_augmented=False)[0]) != digest:
                    return "unremovable"
    except InputError:
        if not has_known_augmentation:
            raise
        return "unremovable"
    return "removable" if has_known_augmentation else "none"


def is_equal_to_original_images(samples: UserSamples, values: PixelRange) -> bool:
    """Return whether the unaugmented samples of each split equal their originals as the harness decodes them."""

    def is_equal_to_original(row: int, image: np.ndarray, label: Any) -> bool:
        pixels = convert_to_uint8_if_exact(image, values)
        height, width, channels = pixels.shape
        original = _decode_original(find_original_image(samples.joined, row), (channels, height, width))
        if original is None or original.dtype != np.uint8 or original.shape[:2] != (height, width):
            return False
        if not {channels, original.shape[2]} <= {1, 3}:
            return False
        expected = resize_to_cover(original, (channels, height, width), (height, width))
        # v2.ToDtype multiplies by 1/255, which differs from a division in the last bit.
        return np.allclose(convert_dtype(pixels, np.float32), convert_dtype(expected, np.float32), rtol=0, atol=1e-6)

    rows = [
        row
        for split in np.unique(samples.splits)
        for row in select_probed_rows(np.flatnonzero(samples.splits == split))
    ]
    return all(map_samples(samples, [row], is_equal_to_original, is_augmented=False)[0] for row in rows)


def _decode_original(original: Any, shape: tuple[int, int, int]) -> np.ndarray | None:
    if isinstance(original, Image.Image):
        return image_io.to_array(original)
    if not isinstance(original, str):
        return None
    try:
        return image_io.decode_image(Path(original).read_bytes(), shape)[0]
    except Exception:  # The Dataset's own loader reads a file that the harness cannot.
        return None
