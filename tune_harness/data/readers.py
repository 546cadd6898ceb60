"""Readers that move a split's images to the device: (N, H, W, C), as uint8 or as float32 on the 0..1 scale."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from tune_harness.cache import Cache
from tune_harness.data.metadata import Shape

RESIDENT_FRACTION = 0.25
"""The fraction of a GPU's free memory that one source's split may occupy. A larger one is streamed."""
_UPLOAD_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ReaderContext:
    cache: Cache
    device: torch.device
    shared: dict[object, Any] = field(default_factory=dict)
    """The objects that the readers of one data set share, such as a `Dataset` and its worker processes."""
    dataset_args: Mapping[str, Any] | None = field(default=None, kw_only=True)
    """A trial's values of `data.args`, which replace those that a `Dataset` was opened with."""


@dataclass(frozen=True)
class ReadRequest:
    indices: Tensor
    chunk_size: int
    seed: int = 0
    """The seed of a source that has random transforms."""
    is_training: bool = False
    """Whether this is a training epoch, which many more will follow."""
    origins: np.ndarray | None = None
    """The top and the left of each image's crop, between 0 and its margins. By default the center is cropped."""


class Reader(Protocol):
    reads_ahead: bool
    """Whether reading many batches at once is cheaper than reading each."""
    margins: np.ndarray | None
    """By how many rows and columns each image exceeds the input size, as (N, 2). None if no image does."""

    def read(self, request: ReadRequest) -> Iterator[Tensor]:
        """Read images.

        Args:
            request: The images, and where to crop them.

        Returns:
            The crops on the device, `request.chunk_size` at a time.

        Raises:
            InputError: If the user's `Dataset` fails.
        """


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device` asynchronously. PyTorch keeps the pinned buffer until the copy is complete."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def create_stored_reader(
    values: np.ndarray, sizes: np.ndarray, rows: np.ndarray, shape: Shape, device: torch.device
) -> Reader:
    """Create the fastest reader of the images `rows` of a cache entry.

    Args:
        values: The concatenation of all flattened images.
        sizes: The height and the width of each of them.
        rows: The images that the reader provides.
        shape: The shape of a crop.
        device: The destination of the crops.
    """
    channels, height, width = shape
    value_counts = sizes.prod(axis=1) * channels
    byte_count = value_counts[rows].sum() * values.itemsize
    is_resident = device.type == "cuda" and byte_count <= RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]
    if (sizes == (height, width)).all():
        reader = MappedReader(values.reshape(-1, height, width, channels), rows, device)
        return reader.copy_to_device() if is_resident else reader
    offsets = (value_counts.cumsum() - value_counts)[rows]
    cropping_reader = CroppingReader(values, offsets, sizes[rows], shape, device)
    return cropping_reader.copy_to_device() if is_resident else cropping_reader


class MappedReader:
    """Reads images that have the input shape from the memory map that all trials of a node share."""

    reads_ahead = True
    margins: np.ndarray | None = None

    def __init__(self, pixels: np.ndarray, rows: np.ndarray, device: torch.device) -> None:
        self._pixels = pixels
        self._rows = rows
        self._device = device
        self._dtype = _get_torch_dtype(pixels)

    def copy_to_device(self) -> ResidentReader:
        """Return a reader of the same images, which are copied to the device."""
        count = len(self._rows)
        resident = torch.empty((count, *self._pixels.shape[1:]), dtype=self._dtype, device=self._device)
        chunk_size = 1 + _UPLOAD_BYTES // self._pixels[0].nbytes
        chunks = self.read(ReadRequest(torch.arange(count), chunk_size))
        for target, images in zip(resident.split(chunk_size), chunks, strict=True):
            target.copy_(images)
        return ResidentReader(resident)

    def read(self, request: ReadRequest) -> Iterator[Tensor]:
        rows = self._rows[request.indices.cpu().numpy()]
        for start in range(0, len(rows), request.chunk_size):
            chunk = rows[start : start + request.chunk_size]
            shape = (len(chunk), *self._pixels.shape[1:])
            images = torch.empty(shape, dtype=self._dtype, pin_memory=self._device.type == "cuda")
            # In the default mode NumPy would copy through a second buffer.
            np.take(self._pixels, chunk, axis=0, out=images.numpy(), mode="clip")
            yield upload(images, self._device)


class ResidentReader:
    """Reads images that have the input shape from a copy on the GPU."""

    reads_ahead = True
    margins: np.ndarray | None = None

    def __init__(self, pixels: Tensor) -> None:
        self._pixels = pixels

    def read(self, request: ReadRequest) -> Iterator[Tensor]:
        indices = upload(request.indices, self._pixels.device)
        return (self._pixels[chunk] for chunk in indices.split(request.chunk_size))


class CroppingReader:
    """Reads crops of images of various sizes, from the memory map or from a copy on the GPU.

    Each row of a crop is a contiguous range of `values`, so one indexing operation gathers a chunk.
    """

    reads_ahead = True

    def __init__(
        self, values: np.ndarray | Tensor, offsets: np.ndarray, sizes: np.ndarray, shape: Shape, device: torch.device
    ) -> None:
        """The image with index `i` starts at `values[offsets[i]]` and has the size `sizes[i]`."""
        self._values = values
        self._offsets = offsets
        self._sizes = sizes
        self._shape = shape
        self._device = device
        self.margins: np.ndarray | None = sizes - shape[1:]

    def copy_to_device(self) -> CroppingReader:
        """Return a reader of the same images, which are copied to the device."""
        assert isinstance(self._values, np.ndarray)
        value_counts = self._sizes.prod(axis=1) * self._shape[0]
        offsets = value_counts.cumsum() - value_counts
        resident = torch.empty(int(value_counts.sum()), dtype=_get_torch_dtype(self._values), device=self._device)
        images = [self._values[start : start + count] for start, count in zip(self._offsets, value_counts, strict=True)]
        chunk_size = 1 + _UPLOAD_BYTES // (int(value_counts.max()) * self._values.itemsize)
        for start in range(0, len(images), chunk_size):
            chunk = torch.from_numpy(np.concatenate(images[start : start + chunk_size]))
            resident.narrow(0, int(offsets[start]), len(chunk)).copy_(upload(chunk, self._device))
        return CroppingReader(resident, offsets, self._sizes, self._shape, self._device)

    def read(self, request: ReadRequest) -> Iterator[Tensor]:
        channels, height, width = self._shape
        indices = request.indices.cpu().numpy()
        sizes = self._sizes[indices]
        origins = request.origins
        if origins is None:
            origins = np.rint((sizes - (height, width)) / 2).astype(np.int64)
        row_strides = sizes[:, 1] * channels
        crop_starts = self._offsets[indices] + origins[:, 0] * row_strides + origins[:, 1] * channels
        index_device = self._device if isinstance(self._values, Tensor) else torch.device("cpu")
        crops = upload(torch.from_numpy(np.stack([crop_starts, row_strides], axis=1)), index_device)
        row_indices = torch.arange(height, device=index_device)
        for chunk in crops.split(request.chunk_size):
            row_starts = chunk[:, :1] + chunk[:, 1:] * row_indices
            yield self._gather_rows(row_starts, width * channels).view(-1, height, width, channels)

    def _gather_rows(self, row_starts: Tensor, row_length: int) -> Tensor:
        if isinstance(self._values, Tensor):
            return self._values.unfold(0, row_length, 1)[row_starts]
        rows = sliding_window_view(self._values, row_length)[row_starts.numpy()]
        return upload(torch.from_numpy(rows), self._device)


def _get_torch_dtype(pixels: np.ndarray) -> torch.dtype:
    return torch.uint8 if pixels.dtype == np.uint8 else torch.float32
