"""Interleave the batches of several sources."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np


def interleave[Batch](
    sources: Sequence[Iterable[Batch]], lengths: Sequence[int], seed: Sequence[int]
) -> Iterator[Batch]:
    """Yield each next batch from a source with a probability proportional to its remaining batches.

    A uniform shuffle of one source index per batch has exactly those probabilities.
    """
    source_order = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(lengths)), lengths))
    iterators = [iter(source) for source in sources]
    for index in source_order.tolist():
        try:
            yield next(iterators[index])
        except StopIteration:
            raise ValueError(f"source {index} yielded fewer batches than its length of {lengths[index]}") from None


class JoinedLoader:
    """One epoch over several `DataLoader`s, in which no batch mixes them and each batch comes once.

    The order of the loaders depends on `seed` and the epoch. Each iteration advances to the next epoch.

    Args:
        loaders: The loaders, as separate arguments or as one list. Each must have a length.
        seed: The seed of the order.
    """

    def __init__(self, *loaders: Any, seed: int = 0) -> None:
        is_one_list = len(loaders) == 1 and isinstance(loaders[0], list | tuple)
        self.loaders = list(loaders[0] if is_one_list else loaders)
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration use the order of `epoch`, for example after a resume."""
        self.epoch = epoch

    def __len__(self) -> int:
        return sum(map(len, self.loaders))

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        return interleave(self.loaders, [len(loader) for loader in self.loaders], [self.seed, self.epoch - 1])
