"""What the training loop requires of a task."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from tune_harness.seeds import EpochSeeds

Batch = Sequence[Any]
"""Usually a tuple of tensors that have one row for each sample."""


class TaskProtocol(Protocol):
    """The members of `tune_harness.Task` that the loop uses. That class documents them."""

    @property
    def fast_paths(self) -> bool: ...
    def steps_per_epoch(self) -> int: ...
    def batches(self, seeds: EpochSeeds) -> Iterable[Batch]: ...
    def loss(self, model: Any, batch: Batch) -> Tensor: ...
    def evaluate(self, model: Any, split: str) -> Mapping[str, float]: ...
    def artifacts(self, model: Any) -> Mapping[str, bytes]: ...
