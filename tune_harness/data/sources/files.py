"""Image files with their labels, as a directory or a table lists them."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tune_harness.cache import Cache
from tune_harness.data import image_io
from tune_harness.data.digests import compute_content_id, compute_digest, get_file_states, make_entry_key
from tune_harness.data.limits import MAX_BROKEN_FRACTION, MAX_PIXELS
from tune_harness.data.metadata import DecodedSource, PixelRange, Shape, SourceMetadata, SourceOptions, encode_labels
from tune_harness.data.names import format_truncated_list
from tune_harness.data.parallel import Runner, open_process_pool, run_in_process
from tune_harness.data.resizing import compute_stored_sizes, convert_dtype, resize_to_cover
from tune_harness.data.store import Block, DecodePlan, store_images
from tune_harness.errors import InputError
from tune_harness.messages import get_logger, show_progress

logger = get_logger(__name__)

# Below both thresholds, starting processes takes longer than they save.
_MIN_PARALLEL_FILES = 8000
_MIN_PARALLEL_BYTES = 16 * 2**20
_FILE_BYTES_PER_JOB = 16 * 2**20
_MAX_FILES_PER_JOB = 2048
_READ_BYTES = 2**16
_MAX_LISTED_FILES = 100
_MAX_LISTED_CAUSES = 10
_PIXEL_RANGES = {8: PixelRange(), 16: PixelRange(65535.0, True, False), 32: PixelRange(1.0, False, False)}
_DTYPE_NAMES = {8: "uint8", 16: "uint16", 32: "float32"}
_UNREADABLE_HEADER = image_io.Header(channels=0, height=1, width=1, bits=0)


@dataclass(frozen=True)
class Listing:
    paths: list[str]
    labels: list[str | None]
    splits: list[int]


class FileSource:
    """The `Source` of image files."""

    def __init__(
        self, name: str, listing: Listing, cache: Cache, resources: ExitStack, options: SourceOptions | None = None
    ) -> None:
        """Read the files' headers, unless `cache` has them. `resources` ends the worker processes."""
        self._name = name
        self._paths = listing.paths
        self._cache = cache
        self._resources = resources
        self._options = options or SourceOptions()
        self._options.warn_about_user_transform()
        states = get_file_states(self._paths)
        total_bytes = int(states[:, 0].sum())
        self._is_large = len(states) >= _MIN_PARALLEL_FILES or total_bytes >= _MIN_PARALLEL_BYTES
        self._files_per_job = min(_MAX_FILES_PER_JOB, 1 + _FILE_BYTES_PER_JOB * len(states) // (total_bytes + 1))
        self._runner: Runner | None = None

        key = make_entry_key("headers", self._options.format_version, "\0".join(self._paths), states)
        entry = cache.ensure_entry(key, self._scan_headers)
        self._digest = (entry / "digest").read_text()
        headers = np.load(entry / "headers.npy")
        channels, heights, widths, bits, has_extra_frames = headers.T
        self._is_readable = channels > 0
        self._sizes = np.stack([heights, widths], axis=1)
        self._check_channels(channels)
        self._check_frames(has_extra_frames)
        self._bit_depths = Counter(bits[self._is_readable].tolist())
        sizes = list(zip(heights[self._is_readable].tolist(), widths[self._is_readable].tolist(), strict=True))
        shape = int(channels.max()), *self._options.compute_typical_size(sizes)
        splits = np.array(listing.splits, dtype=np.int8)
        self.metadata = SourceMetadata(*encode_labels(listing.labels), splits, shape, self._get_pixel_range())

    def prepare(self, shape: Shape) -> DecodedSource:
        values = self.metadata.values
        format_version = self._options.format_version
        stored_sizes = compute_stored_sizes(self._sizes, shape, self._options.max_side_ratio)
        stored_sizes[~self._is_readable] = shape[1:]

        def create_job(start: int, stop: int) -> Callable[[], Block]:
            paths = self._paths[start:stop]
            return partial(_decode_files, paths, stored_sizes[start:stop], shape, values, format_version)

        plan = DecodePlan(
            source_name=self._name,
            identity=(self._digest, format_version),
            shape=shape,
            stored_sizes=stored_sizes,
            dtype=_get_stored_dtype(values),
            create_job=create_job,
            max_block_length=self._files_per_job,
            run=self._run_jobs,
            preprocessing=self._get_preprocessing(),
        )
        decoded = store_images(plan, self._cache)
        self._check_broken_files(decoded.broken_rows, decoded.broken_causes)
        return decoded

    def _run_jobs[Result](self, jobs: Sequence[Callable[[], Result]]) -> Iterator[Result]:
        """Run `jobs`. Scanning and decoding share one process pool, which ends when the data has been opened."""
        if self._is_large and self._runner is None:
            self._runner = self._resources.enter_context(open_process_pool())
        return (self._runner or run_in_process)(jobs)

    def _scan_headers(self, directory: Path) -> None:
        jobs = [
            partial(_read_headers, self._paths[start : start + self._files_per_job], self._options.format_version)
            for start in range(0, len(self._paths), self._files_per_job)
        ]
        file_ids: list[int] = []
        headers: list[np.ndarray] = []
        causes: list[str] = []
        with show_progress(f"Reading {self._name}", len(self._paths)) as advance:
            for job_ids, job_headers, job_causes in self._run_jobs(jobs):
                file_ids += job_ids
                headers.append(job_headers)
                causes += job_causes
                advance(len(job_ids))
        if len(causes) == len(self._paths):
            self._check_broken_files(range(len(causes)), causes)
        (directory / "digest").write_text(compute_digest(np.array(file_ids, dtype=np.uint64)))
        np.save(directory / "headers.npy", np.concatenate(headers))

    def _get_pixel_range(self) -> PixelRange:
        """Return the range of the most common bit depth, widened so that no file loses precision."""
        values = _PIXEL_RANGES[max(self._bit_depths, key=lambda bits: (self._bit_depths[bits], bits))]
        if len(self._bit_depths) == 1 or self._options.format_version == 1:
            return values
        return PixelRange(values.max_value, unit_range=True, fits_bytes=False)

    def _get_preprocessing(self) -> dict[str, Any]:
        if len(self._bit_depths) == 1 or self._options.format_version == 1:
            return {}
        return {"scale_by_dtype": {_DTYPE_NAMES[bits]: 1 / _PIXEL_RANGES[bits].max_value for bits in self._bit_depths}}

    def _check_channels(self, channels: np.ndarray) -> None:
        """Reject files with different channel counts, unless those are gray and RGB."""
        counts, first_rows = np.unique(channels, return_index=True)
        examples = {count: row for count, row in zip(counts.tolist(), first_rows, strict=True) if count}
        if len(examples) > 1 and examples.keys() != {1, 3}:
            details = ", ".join(f"'{self._paths[row]}' has {count}" for count, row in examples.items())
            raise InputError(f"the images in {self._name} have different numbers of channels: {details}.")

    def _check_frames(self, has_extra_frames: np.ndarray) -> None:
        """Name the files whose further pages or frames are ignored, and reject a source with many of them."""
        paths = [self._paths[row] for row in np.flatnonzero(has_extra_frames)]
        summary = f"{len(paths):,} of the {len(self._paths):,} images in {self._name} have several pages or frames"
        if len(paths) > MAX_BROKEN_FRACTION * len(self._paths):
            raise InputError(
                f"{summary}, and at most {MAX_BROKEN_FRACTION:.0%} may: {format_truncated_list(paths)}. Save each page "
                "as a file, or the pages of a sample as the channels of a multiband TIFF or of an array."
            )
        if paths:
            logger.warning(f"{summary}. Only the first is read: {format_truncated_list(paths, _MAX_LISTED_FILES)}")

    def _check_broken_files(self, rows: Sequence[int], causes: Sequence[str]) -> None:
        """Name the files that could not be decoded, with the causes, and reject a source with many of them."""
        paths_by_cause: dict[str, list[str]] = {}
        for row, cause in zip(rows, causes, strict=True):
            paths_by_cause.setdefault(cause, []).append(self._paths[row])
        count = len(self._paths)
        is_rejected = len(rows) > MAX_BROKEN_FRACTION * count
        max_causes = _MAX_LISTED_CAUSES if is_rejected else _MAX_LISTED_FILES
        max_files = max(1, (20 if is_rejected else _MAX_LISTED_FILES) // max(1, len(paths_by_cause)))
        listed = [f"{format_truncated_list(paths, max_files)} ({cause})" for cause, paths in paths_by_cause.items()]
        details = "; ".join(listed[:max_causes])
        if len(listed) > max_causes:
            details += "; and others"
        if is_rejected:
            raise InputError(
                f"{len(rows):,} of the {count:,} images in {self._name} are broken, "
                f"and at most {MAX_BROKEN_FRACTION:.0%} may be: {details}."
            )
        if rows:
            logger.warning(f"Skipping {len(rows):,} broken of the {count:,} images in {self._name}: {details}")


def _get_stored_dtype(values: PixelRange) -> type[np.generic]:
    return np.uint8 if values.fits_bytes else np.float32


def _read_file(path: str) -> bytes:
    """Return a file's content. For a small file, Python's `open` takes twice as long."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        parts = [os.read(descriptor, _READ_BYTES)]
        while parts[-1]:
            parts.append(os.read(descriptor, _READ_BYTES))
        return b"".join(parts)
    finally:
        os.close(descriptor)


def _read_headers(paths: list[str], format_version: int) -> tuple[list[int], np.ndarray, list[str]]:
    """Return each file's content id, each file's `Header` as a row, and the cause of each unreadable header."""
    file_ids = []
    headers = []
    causes = []
    for path in paths:
        content = _read_file(path)
        file_ids.append(compute_content_id(content))
        try:
            headers.append(image_io.read_header(content, format_version))
        except Image.DecompressionBombError:
            raise InputError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels.") from None
        except ImportError, MemoryError:
            raise
        except Exception as error:  # Decoding fails too, and reports the file with those whose pixels are damaged.
            headers.append(_UNREADABLE_HEADER)
            causes.append(image_io.describe_decoding_error(content, error))
    return file_ids, np.array(headers, dtype=np.int32), causes


def _decode_files(
    paths: list[str], stored_sizes: np.ndarray, shape: Shape, values: PixelRange, format_version: int
) -> Block:
    channels, height, width = shape
    dtype = _get_stored_dtype(values)
    images: np.ndarray | list[np.ndarray]
    if (stored_sizes == (height, width)).all():
        images = np.zeros((len(paths), height, width, channels), dtype)
    else:
        images = [np.zeros((*size, channels), dtype) for size in stored_sizes]
    ids = [0] * len(paths)
    broken = {}
    for index, (path, (stored_height, stored_width)) in enumerate(zip(paths, stored_sizes.tolist(), strict=True)):
        content = _read_file(path)
        try:
            image, ids[index] = image_io.decode_image(content, shape, format_version)
        except ImportError, MemoryError:
            raise
        except Exception as error:  # Decoders raise many exception types on damaged files.
            broken[index] = image_io.describe_decoding_error(content, error)
            continue
        if image.dtype != np.uint8:
            if not np.isfinite(image).all():
                broken[index] = "it has NaN or infinite values"
                continue
            if format_version > 1 and values.unit_range and (image.min() < 0 or image.max() > 1):
                raise InputError(
                    f"{path} has values from {image.min():g} to {image.max():g}, but other files are 8-bit or 16-bit "
                    "images, which are scaled to 0..1. Save all images with one type, or scale this one to 0..1."
                )
        images[index] = convert_dtype(resize_to_cover(image, shape, (stored_height, stored_width)), dtype)
    return Block(images, ids, broken)
