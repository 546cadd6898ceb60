"""Batches of a user's `Dataset`. If loading is slow and the trial has spare cores, worker processes load them."""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import psutil
import torch
from joblib import cpu_count
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tune_harness.data.metadata import PixelRange, Shape, Size
from tune_harness.data.readers import Reader, ReaderContext, ReadRequest, upload
from tune_harness.data.resizing import convert_dtype, resize_and_crop
from tune_harness.data.user_samples import DatasetFactory, convert_to_uint8_if_exact, fork_rng, get_max_process_count
from tune_harness.errors import InputError
from tune_harness.usercode import Code

# Each worker imports torch, which pays off only if an epoch loads for at least this long.
_MIN_SECONDS_FOR_WORKERS = 1.0
_BATCHES_IN_FLIGHT = 3

Augmentation = Literal["none", "removable", "unremovable"]
"""Whether the training `Dataset` has random transforms, and whether `remove_random_transforms` removes them all."""


@dataclass(frozen=True)
class DatasetPixels:
    """The `ImageStorage` of a user's `Dataset`."""

    code: Code
    content_digest: str
    layout: str | None
    shape: Shape
    values: PixelRange
    max_side_ratio: int
    margins: np.ndarray | None
    """See `Reader.margins`."""
    augmentation: Augmentation
    preprocessing: Mapping[str, Any]
    args: Mapping[str, Any] | None
    """The `data.args` with which the samples were read and split. None for a source that does not get them."""
    is_augmented: bool = True

    @property
    def entries(self) -> tuple[str, ...]:
        return self.code.entries

    def create_reader(self, rows: np.ndarray, context: ReaderContext) -> Reader:
        # The splits of one source share its Dataset, which may be large, and its workers.
        key = self.code, self.content_digest, self.shape, self.args is None
        if key not in context.shared:
            args = self.args or {}
            if self.args is not None and context.dataset_args is not None:
                args = context.dataset_args
            factory = DatasetFactory(self.code, self.layout, context.cache, args)
            batches = BatchDataset(factory, self.shape, self.values, self.max_side_ratio)
            context.shared[key] = BatchLoader(batches, context.device)
        margins = None if self.margins is None else self.margins[rows]
        return DatasetReader(context.shared[key], rows, margins, self.is_augmented, context.device)

    def remove_augmentation(self, split_name: str) -> DatasetPixels:
        if self.augmentation == "unremovable":
            alternative = ", or set data.test to 0" if split_name == "test" else ""
            raise InputError(
                f"data.{split_name}: '{self.code.label}' has random transforms that cannot be removed, so a "
                f"{split_name} split taken from it would be scored on augmented images. Return a dict with 'train' "
                f"and a '{split_name}' Dataset without them, or give that Dataset as data.{split_name}{alternative}."
            )
        return replace(self, is_augmented=self.augmentation == "none")

    def get_preprocessing(self) -> dict[str, Any]:
        return dict(self.preprocessing)


class BatchRequest(NamedTuple):
    rows: list[int]
    origins: Sequence[Size | None]
    seed: int
    is_augmented: bool


class BatchDataset(Dataset[Tensor | InputError]):
    """Maps a `BatchRequest` to its batch, which is the same in whichever process it is loaded."""

    def __init__(self, factory: DatasetFactory, shape: Shape, values: PixelRange, max_side_ratio: int) -> None:
        self._factory = factory
        self._shape = shape
        self._values = values
        self._max_side_ratio = max_side_ratio

    def __getitem__(self, request: BatchRequest) -> Tensor | InputError:
        try:
            samples = self._factory.samples
            with fork_rng() as set_seed:
                set_seed(request.seed)
                images = [
                    convert_to_uint8_if_exact(samples.get_sample(row, request.is_augmented)[0], self._values).copy()
                    for row in request.rows
                ]
        except InputError as error:  # DataLoader would wrap a raised error in a traceback.
            return error
        dtype = np.uint8 if all(image.dtype == np.uint8 for image in images) else np.float32
        crops = [
            convert_dtype(resize_and_crop(image, self._shape, self._max_side_ratio, origin), dtype)
            for image, origin in zip(images, request.origins, strict=True)
        ]
        return torch.from_numpy(np.ascontiguousarray(np.stack(crops)))


class BatchLoader:
    """Loads in this process until a training epoch is slow. Workers then start, and serve later epochs and trials."""

    def __init__(self, batches: BatchDataset, device: torch.device) -> None:
        self._batches = batches
        self._device = device
        self._queue: list[BatchRequest] = []
        self._workers: DataLoader[Tensor | InputError] | None = None
        self._is_busy = False

    def load(self, requests: Sequence[BatchRequest], is_training: bool) -> Iterator[Tensor | InputError]:
        """Yield the batch of each request, in order."""
        may_start_workers = is_training
        seconds = 0.0
        for index, request in enumerate(requests):
            if self._workers is not None and not self._is_busy and len(requests) > 1:
                yield from self._load_in_workers(self._workers, requests[index:])
                return
            start_time = time.monotonic()
            batch = self._batches[request]
            if index > 0:  # The first batch may include the creation of the Dataset.
                seconds += time.monotonic() - start_time
            is_slow = seconds > _MIN_SECONDS_FOR_WORKERS
            if may_start_workers and is_slow and self._workers is None and isinstance(batch, Tensor):
                self._workers = self._start_loader_workers(batch.nbytes)
                may_start_workers = False
            yield batch

    def _load_in_workers(
        self, workers: DataLoader[Tensor | InputError], requests: Sequence[BatchRequest]
    ) -> Iterator[Tensor | InputError]:
        self._queue[:] = requests
        self._is_busy = True
        try:
            yield from workers
        except Exception:
            self._workers = None
            raise
        finally:
            self._is_busy = False

    def _start_loader_workers(self, batch_bytes: int) -> DataLoader[Tensor | InputError] | None:
        thread_count = torch.get_num_threads()
        node_fraction = min(1, thread_count / cpu_count())
        worker_count = min(thread_count - 1, get_max_process_count(node_fraction)) if thread_count > 1 else 0
        if psutil.LINUX:  # Batches are passed through shared memory, of which a container may have very little.
            shared_bytes = int(node_fraction * shutil.disk_usage("/dev/shm").free / 2)
            worker_count = min(worker_count, shared_bytes // (_BATCHES_IN_FLIGHT * batch_bytes))
        if not worker_count:
            return None
        return DataLoader(
            self._batches,
            batch_size=None,
            sampler=self._queue,
            num_workers=worker_count,
            persistent_workers=True,
            # A fork would share the Dataset's open files and their offsets.
            multiprocessing_context="spawn",
            pin_memory=self._device.type == "cuda",
            # Without its own generator, the loader would draw from the global one.
            generator=torch.Generator(),
        )


@dataclass
class DatasetReader:
    loader: BatchLoader
    rows: np.ndarray
    margins: np.ndarray | None
    is_augmented: bool
    device: torch.device
    reads_ahead: bool = False

    def read(self, request: ReadRequest) -> Iterator[Tensor]:
        rows = self.rows[request.indices.cpu().numpy()].tolist()
        origins = [None] * len(rows) if request.origins is None else request.origins.tolist()
        chunks = [slice(start, start + request.chunk_size) for start in range(0, len(rows), request.chunk_size)]
        seeds = np.random.SeedSequence(request.seed).generate_state(len(chunks)).tolist()
        batch_requests = [
            BatchRequest(rows[chunk], origins[chunk], seed, self.is_augmented)
            for chunk, seed in zip(chunks, seeds, strict=True)
        ]
        for batch in self.loader.load(batch_requests, request.is_training):
            if isinstance(batch, InputError):
                raise batch
            yield upload(batch, self.device)
