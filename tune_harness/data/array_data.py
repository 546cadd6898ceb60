"""Data that is not images: named arrays with one row for each sample."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tune_harness.cache import Cache
from tune_harness.data.readers import upload

Standardization = dict[str, dict[str, Any]]
"""For some arrays, the `mean` and the `std` of each of their columns."""


class ArraySplit:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(next(iter(self._tensors.values())))

    def __getitem__(self, name: str) -> Tensor:
        """Return all rows of one array. Later trials get the same tensor, so it must not be modified."""
        return self._tensors[name]

    def steps(self, batch_size: int) -> int:
        """Return the number of batches that `shuffled` yields."""
        return max(1, len(self) // batch_size)

    def batches(self, batch_size: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield all rows in order, with one tensor for each array."""
        return self._iter_batches(torch.arange(len(self)), batch_size)

    def shuffled(self, batch_size: int, seed: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield the rows in the order of `seed`. A last partial batch is dropped unless it is the only one."""
        order = np.random.default_rng(seed).permutation(len(self))[: self.steps(batch_size) * batch_size]
        return self._iter_batches(torch.from_numpy(order), batch_size)

    def _iter_batches(self, rows: Tensor, batch_size: int) -> Iterator[tuple[Tensor, ...]]:
        tensors = self._tensors.values()
        for batch_rows in upload(rows, next(iter(tensors)).device).split(batch_size):
            yield tuple(tensor.index_select(0, batch_rows) for tensor in tensors)


@dataclass(frozen=True, eq=False)
class ArrayData:
    fingerprint: str
    entry: str
    shapes: dict[str, tuple[int, ...]]
    """The shape of one row of each array."""
    rows: dict[str, np.ndarray]
    """The row indices of each split."""
    standardisation: Standardization
    split_digests: dict[str, str] = field(default_factory=dict)
    """The digest of the rows of "val" and of "test". Empty for evaluation data."""

    def __getstate__(self) -> dict[str, Any]:
        """Omit the open splits, which belong to this process."""
        return {data_field.name: getattr(self, data_field.name) for data_field in fields(self)}

    @property
    def entries(self) -> tuple[str, ...]:
        return (self.entry,)

    def get_summary(self) -> dict[str, Any]:
        counts = {split: len(rows) for split, rows in self.rows.items()}
        return {**counts, "arrays": {name: list(shape) for name, shape in self.shapes.items()}}

    def get_preprocessing(self) -> dict[str, Any]:
        return {"standardise": self.standardisation}

    def merge_val_into_train(self) -> ArrayData:
        rows = self.rows | {"train": np.concatenate([self.rows["train"], self.rows["val"]])}
        return replace(self, fingerprint=f"{self.fingerprint}+val", rows=rows)

    def split(self, name: str, cache: Cache, device: torch.device) -> ArraySplit:
        """Open "train", "val" or "test". It stays open as long as this object, so trials share one upload."""
        key = name, cache, device
        if key not in self._open_splits:
            self._open_splits[key] = _read_split(self, name, cache, device)
        return self._open_splits[key]

    @cached_property
    def _open_splits(self) -> dict[tuple[str, Cache, torch.device], ArraySplit]:
        return {}


def get_array_path(directory: Path, index: int) -> Path:
    return directory / f"{index}.npy"


def _read_split(data: ArrayData, split: str, cache: Cache, device: torch.device) -> ArraySplit:
    tensors = {}
    for index, name in enumerate(data.shapes):
        values = np.load(get_array_path(cache.get_path(data.entry), index), mmap_mode="r")[data.rows[split]]
        if scale := data.standardisation.get(name):
            values = (values - np.array(scale["mean"])) / np.array(scale["std"])
        tensor = torch.from_numpy(values)
        tensors[name] = (tensor.float() if tensor.is_floating_point() else tensor).to(device)
    return ArraySplit(tensors)
