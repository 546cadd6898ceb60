"""Drawing few-shot episodes from the classes of one source."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class EpisodeSize:
    ways: int
    shots: int
    queries: int


class Episodes(NamedTuple):
    """A meta-batch. Images are (episodes, ways * shots or queries, C, H, W), and labels run from 0 to ways - 1."""

    support: Tensor
    support_labels: Tensor
    queries: Tensor
    query_labels: Tensor


class ClassPool:
    def __init__(self, labels: np.ndarray, views: int = 1) -> None:
        """Group the samples by label. Each of a class's first `views` views counts as a separate class."""
        self._members = np.split(np.argsort(labels, kind="stable"), np.unique_counts(labels).counts.cumsum()[:-1])
        self._views = views

    def __len__(self) -> int:
        return len(self._members) * self._views

    def draw(self, count: int, size: EpisodeSize, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw `count` episodes. They consume `generator` in sequence, so batching does not change them.

        Returns:
            Sample indices as (count, ways, shots + queries), and views as (count, ways). A class's label is its index
            in the second dimension.
        """
        indices = np.empty((count, size.ways, size.shots + size.queries), dtype=np.int64)
        views = np.empty((count, size.ways), dtype=np.int64)
        for episode in range(count):
            classes, views[episode] = np.divmod(generator.choice(len(self), size.ways, replace=False), self._views)
            for way, chosen in enumerate(classes):
                indices[episode, way] = generator.choice(self._members[chosen], indices.shape[2], replace=False)
        return indices, views


def create_view_table(height: int, width: int, rotations: bool, reflections: bool) -> Tensor:
    """Return for each view the indices of its pixels in the flattened image. The first view is the identity."""
    pixels = torch.arange(height * width).view(height, width)
    views = [pixels.rot90(turns) for turns in range(4 if rotations else 1)]
    return torch.stack(views + [view.flip(1) for view in views if reflections]).flatten(1)


def apply_views(images: Tensor, pixel_indices: Tensor) -> Tensor:
    """Rearrange (episodes, ways, N, C, H, W) images by one row of a `create_view_table` for each episode and way."""
    pixels = images.flatten(4)
    return pixels.gather(4, pixel_indices[:, :, None, None].expand_as(pixels)).view(images.shape)


def as_episodes(images: Tensor, shots: int) -> Episodes:
    """Split into support and query sets the (episodes, ways, shots + queries, C, H, W) images."""
    count, ways, images_per_class = images.shape[:3]
    labels = torch.arange(ways, device=images.device)[:, None].expand(count, ways, images_per_class)
    support = slice(shots)
    queries = slice(shots, None)
    return Episodes(
        *(
            tensor[:, :, side].flatten(1, 2).clone(memory_format=torch.contiguous_format)
            for side in (support, queries)
            for tensor in (images, labels)
        )
    )
