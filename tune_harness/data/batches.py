"""Batches from a split: float32 (N, C, H, W) images with channels-last strides, and int64 labels."""

import math
from collections.abc import Iterator
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tune_harness.data.augment import apply_augmentation, sample_augmentation_params, sample_crop_origins
from tune_harness.data.joined import interleave
from tune_harness.data.readers import ReaderContext, ReadRequest, upload
from tune_harness.space.data import Augment

if TYPE_CHECKING:
    from tune_harness.data.image_data import Normalization, Selection

Batches = Iterator[tuple[Tensor, Tensor]]

# On a CPU a chunk should fit in the processor's cache. On a GPU it should make kernel launches negligible.
_CPU_CHUNK_VALUES = 2**19
_GPU_CHUNK_VALUES = 2**24


class SourceSplit:
    """The samples that one source contributes to a split."""

    def __init__(self, selection: Selection, normalization: Normalization, context: ReaderContext) -> None:
        self.labels = selection.labels
        self.shape = selection.shape
        self._device = context.device
        self._reader = selection.pixels.create_reader(selection.rows, context)
        self._labels = torch.tensor(selection.labels, dtype=torch.int64, device=self._device)
        channels, height, width = self.shape
        mean, std = (
            torch.tensor(values, dtype=torch.float64).expand(height, width, channels) for values in normalization
        )
        # These have an image's shape, because broadcasting over 3 channels prevents vectorization on a CPU.
        self._offset = (-mean / std).float().contiguous().to(self._device)
        self._float_gain = (1 / std).float().contiguous().to(self._device)
        self._byte_gain = (1 / (255 * std)).float().contiguous().to(self._device)

    def __len__(self) -> int:
        return len(self.labels)

    def steps(self, batch_size: int) -> int:
        """Return the number of training batches. The last partial batch is dropped, unless it is the only one."""
        return max(1, len(self) // batch_size)

    def batches(self, batch_size: int, *, normalise: bool = True) -> Batches:
        """Iterate over all samples in order, cropped at the center and without augmentation.

        Args:
            batch_size: The number of samples in each batch but the last.
            normalise: Whether to apply the mean and the standard deviation. Otherwise images are on the 0..1 scale.

        Returns:
            The images and the labels of each batch.
        """
        chunk_size = self._compute_chunk_size(batch_size)
        chunks = self._reader.read(ReadRequest(torch.arange(len(self)), chunk_size))
        for images, labels in zip(chunks, self._labels.split(chunk_size), strict=True):
            yield from self._split_chunk(images, labels, batch_size, normalise)

    def read_images(self, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Read images by index.

        Args:
            rows: Indices into this split, of any shape.
            generator: A CPU generator. If given, an image that exceeds the input size is cropped at a random position
                instead of at the center.

        Returns:
            The images on the 0..1 scale, with the shape (*rows.shape, C, H, W).
        """
        indices = rows.flatten()
        if not len(indices):
            return torch.empty((*rows.shape, *self.shape), device=self._device)
        seed = 0 if self._reader.reads_ahead else int(indices.sum())
        origins = None
        if generator is not None and self._reader.margins is not None:
            margins = self._reader.margins[indices.cpu().numpy()]
            quantiles = torch.rand(margins.shape, generator=generator, dtype=torch.float64).numpy()
            origins = (quantiles * (margins + 1)).astype(np.int64)
        (images,) = self._reader.read(ReadRequest(indices, len(indices), seed, origins=origins))
        floats = self._to_floats(images, normalize=False)
        return floats if rows.ndim == 1 else floats.view(*rows.shape, *self.shape)

    def shuffled(
        self, batch_size: int, augment: Augment, order_seed: int, augment_seed: int, normalise: bool
    ) -> Batches:
        """Iterate over one training epoch of this source. `ImageSplit.train_batches` describes the arguments."""
        order = np.random.default_rng(order_seed).permutation(len(self))[: self.steps(batch_size) * batch_size]
        labels = upload(torch.from_numpy(self.labels[order]), self._device)
        generator = torch.Generator().manual_seed(augment_seed)
        params = sample_augmentation_params(len(order), *self.shape[1:], augment, generator)
        origins = None
        if self._reader.margins is not None:
            params, origins = sample_crop_origins(params, self._reader.margins[order], augment, generator)
        params = params.map(lambda tensor: upload(tensor, self._device))
        chunk_size = self._compute_chunk_size(batch_size)
        request = ReadRequest(torch.from_numpy(order), chunk_size, augment_seed, is_training=True, origins=origins)
        for chunk_index, images in enumerate(self._reader.read(request)):
            get_chunk = itemgetter(slice(chunk_index * chunk_size, (chunk_index + 1) * chunk_size))
            augmented = apply_augmentation(images, augment, params.map(get_chunk))
            yield from self._split_chunk(augmented, get_chunk(labels), batch_size, normalise)

    def _compute_chunk_size(self, batch_size: int) -> int:
        if not self._reader.reads_ahead:
            return batch_size
        value_count = _CPU_CHUNK_VALUES if self._device.type == "cpu" else _GPU_CHUNK_VALUES
        return batch_size * max(1, value_count // (batch_size * math.prod(self.shape)))

    def _split_chunk(self, images: Tensor, labels: Tensor, batch_size: int, normalize: bool) -> Batches:
        if self._device.type == "cpu":
            # Floats are 4 times as large as bytes, so each batch is converted just before the model reads it.
            floats = (self._to_floats(batch, normalize) for batch in images.split(batch_size))
            return zip(floats, labels.split(batch_size), strict=True)
        return zip(self._to_floats(images, normalize).split(batch_size), labels.split(batch_size), strict=True)

    def _to_floats(self, images: Tensor, normalize: bool) -> Tensor:
        is_uint8 = images.dtype == torch.uint8
        floats = torch.empty((len(images), *self._offset.shape), dtype=torch.float32, device=self._device).copy_(images)
        if normalize:
            torch.addcmul(self._offset, floats, self._byte_gain if is_uint8 else self._float_gain, out=floats)
        elif is_uint8:
            floats.mul_(1 / 255)
        return floats.permute(0, 3, 1, 2)


class ImageSplit:
    """The training, validation or test split. `parts` has its samples by source name."""

    def __init__(self, parts: dict[str, SourceSplit]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return sum(map(len, self.parts.values()))

    def steps(self, batch_size: int) -> int:
        """Return the number of batches in a training epoch, summed over the sources."""
        return sum(part.steps(batch_size) for part in self.parts.values())

    def train_batches(
        self, batch_size: int, augment: Augment, *, order_seed: int, augment_seed: int, normalise: bool = True
    ) -> Batches:
        """Iterate over one training epoch, which is a pure function of the arguments. No batch mixes sources.

        Args:
            batch_size: The number of samples in a batch.
            augment: The augmentations to apply.
            order_seed: The seed of the order of the samples.
            augment_seed: The seed of the augmentation, and of a `Dataset`'s own random transforms.
            normalise: Whether to apply the mean and the standard deviation. Otherwise images are on the 0..1 scale.

        Returns:
            The images and the labels of each batch.
        """
        parts = list(self.parts.values())
        order_seeds = np.random.SeedSequence(order_seed).generate_state(len(parts)).tolist()
        augment_seeds = np.random.SeedSequence(augment_seed).generate_state(len(parts)).tolist()
        epochs = [
            part.shuffled(batch_size, augment, part_order_seed, part_augment_seed, normalise)
            for part, part_order_seed, part_augment_seed in zip(parts, order_seeds, augment_seeds, strict=True)
        ]
        return interleave(epochs, [part.steps(batch_size) for part in parts], [order_seed])
