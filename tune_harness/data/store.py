"""The cache entry with a source's images at one input shape. It is written in blocks, so that decoding can resume.

`pixels.npy` is the concatenation of the flattened images, each scaled to cover the input shape. `index.npz` has each
image's stored size, id and moments.
"""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tune_harness.cache import Cache, sync_to_disk
from tune_harness.data.digests import make_entry_key
from tune_harness.data.limits import check_free_space
from tune_harness.data.metadata import DecodedSource, Shape
from tune_harness.data.parallel import Runner, run_in_process
from tune_harness.data.resizing import crop_image
from tune_harness.messages import get_logger, show_progress

if TYPE_CHECKING:
    from tune_harness.data.readers import Reader, ReaderContext

logger = get_logger(__name__)

_BLOCK_BYTES = 4 * 2**20
_MIN_UNREPORTED_CROP_FRACTION = 0.8


@dataclass(frozen=True)
class Block:
    """Consecutive decoded images."""

    images: np.ndarray | Sequence[np.ndarray]
    """Each at its stored size. An (N, H, W, C) array if all have the input shape."""
    ids: Sequence[int]
    broken: Mapping[int, str] = field(default_factory=dict)
    """Why an image could not be decoded, by its index in this block."""


@dataclass(frozen=True)
class StoredPixels:
    """The `ImageStorage` of files and arrays."""

    key: str
    shape: Shape
    preprocessing: Mapping[str, Any]

    @property
    def entries(self) -> tuple[str, ...]:
        return (self.key,)

    def create_reader(self, rows: np.ndarray, context: ReaderContext) -> Reader:
        from tune_harness.data.readers import create_stored_reader

        entry = context.cache.get_path(self.key)
        values = np.asarray(np.load(entry / "pixels.npy", mmap_mode="r"))
        with np.load(entry / "index.npz") as index:
            return create_stored_reader(values, index["sizes"], rows, self.shape, context.device)

    def remove_augmentation(self, split_name: str) -> StoredPixels:
        return self

    def get_preprocessing(self) -> dict[str, Any]:
        return dict(self.preprocessing)


@dataclass(frozen=True)
class DecodePlan:
    source_name: str
    identity: object
    """Everything besides `shape` that determines the decoded pixels."""
    shape: Shape
    stored_sizes: np.ndarray
    """The height and the width of each image in the cache."""
    dtype: type[np.generic]
    create_job: Callable[[int, int], Callable[[], Block]]
    """Takes a range of samples, and returns the function that decodes them."""
    max_block_length: int
    run: Runner = run_in_process
    preprocessing: Mapping[str, Any] = field(default_factory=dict)


def store_images(plan: DecodePlan, cache: Cache) -> DecodedSource:
    """Decode the images of `plan` into `cache`, unless it has them."""
    key = make_entry_key("images", plan.identity, plan.shape)
    _, height, width = plan.shape
    crop_fraction = np.mean(height * width / plan.stored_sizes.prod(axis=1))
    if crop_fraction < _MIN_UNREPORTED_CROP_FRACTION:
        logger.info(
            f"A center crop of {height}x{width} keeps {crop_fraction:.0%} of the average image in {plan.source_name}. "
            "With data.augment.crop or resized_crop, training crops come from the entire image."
        )
    with np.load(cache.ensure_entry(key, partial(_write_entry, plan)) / "index.npz") as index:
        storage = StoredPixels(key, plan.shape, plan.preprocessing)
        return DecodedSource(
            storage, index["ids"], index["moments"], index["broken_rows"].tolist(), index["broken_causes"].tolist()
        )


def compute_moments(pixels: np.ndarray) -> np.ndarray:
    """Return each image's mean and mean square by channel, from which any split's statistics follow."""
    count, height, width, channels = pixels.shape
    # Summing over rows first needs no copy of the pixels, and sums of bytes are exact in 32 bits.
    rows = pixels.reshape(count, height, -1)
    max_value, dtype = (255, np.uint32) if pixels.dtype == np.uint8 else (1, np.float64)
    column_sums = rows.sum(axis=1, dtype=dtype), np.einsum("nhx,nhx->nx", rows, rows, dtype=dtype)
    total, squares = (np.ones(width) @ sums.reshape(count, width, channels) for sums in column_sums)
    return np.stack([total / max_value, squares / max_value**2], axis=1) / (height * width)


def _write_entry(plan: DecodePlan, directory: Path) -> None:
    image_count = len(plan.stored_sizes)
    value_counts = plan.stored_sizes.prod(axis=1) * plan.shape[0]
    byte_offsets = [0, *(value_counts.cumsum() * np.dtype(plan.dtype).itemsize).tolist()]
    block_length = max(1, min(plan.max_block_length, _BLOCK_BYTES * image_count // byte_offsets[-1]))
    blocks = {start: min(start + block_length, image_count) for start in range(0, image_count, block_length)}
    missing = {start: stop for start, stop in blocks.items() if not _get_block_index_path(directory, start).exists()}
    check_free_space(directory, sum(byte_offsets[stop] - byte_offsets[start] for start, stop in missing.items()))

    mode = "w+" if len(missing) == len(blocks) else "r+"
    data_offset = np.lib.format.open_memmap(
        directory / "pixels.npy", mode, plan.dtype, (int(value_counts.sum()),)
    ).offset
    write_block = partial(_write_block, plan.shape, directory)
    jobs = [
        partial(write_block, plan.create_job(start, stop), start, data_offset + byte_offsets[start])
        for start, stop in missing.items()
    ]
    missing_count = sum(stop - start for start, stop in missing.items())
    with show_progress(f"Decoding {plan.source_name}", missing_count) as advance:
        for count in plan.run(jobs):
            advance(count)

    indices = [dict(np.load(io.BytesIO(_get_block_index_path(directory, start).read_bytes()))) for start in blocks]
    index = {name: np.concatenate([block_index[name] for block_index in indices]) for name in indices[0]}
    np.savez(directory / "index.npz", allow_pickle=False, sizes=plan.stored_sizes, **index)
    for path in directory.glob("[0-9]*.npz"):
        path.unlink()


def _write_block(shape: Shape, directory: Path, decode: Callable[[], Block], start: int, byte_offset: int) -> int:
    block = decode()
    if isinstance(block.images, np.ndarray):
        values = center_crops = np.ascontiguousarray(block.images)
    else:
        values = np.concatenate(block.images, axis=None)
        center_crops = np.stack([crop_image(image, shape) for image in block.images])
    # A write through a memory map would turn a full disk into SIGBUS instead of an OSError.
    with (directory / "pixels.npy").open("r+b") as file:
        file.seek(byte_offset)
        file.write(values.data)
        file.flush()
        os.fsync(file.fileno())
    temp_path = directory / f"{start}.{os.getpid()}.npz"
    np.savez(
        temp_path,
        ids=np.array(block.ids, dtype=np.uint64),
        moments=compute_moments(center_crops),
        broken_rows=start + np.array(list(block.broken), dtype=np.int64),
        broken_causes=np.array(list(block.broken.values()), dtype=str),
    )
    sync_to_disk(temp_path)
    temp_path.replace(_get_block_index_path(directory, start))
    return len(block.ids)


def _get_block_index_path(directory: Path, start: int) -> Path:
    return directory / f"{start}.npz"
