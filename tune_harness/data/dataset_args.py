"""The check that searched values of `data.args` change only the training images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tune_harness.cache import Cache
from tune_harness.data.dataset_reader import DatasetPixels
from tune_harness.data.digests import compute_digest
from tune_harness.data.image_data import ImageData
from tune_harness.data.names import TRAIN
from tune_harness.data.sources.dataset_probe import map_samples, select_probed_rows
from tune_harness.data.user_samples import UserSamples
from tune_harness.errors import InputError


def check_dataset_args(data: object, variants: Sequence[Mapping[str, Any]], cache: Cache) -> None:
    """Compare a few samples of each split between the arguments that `data` was opened with and each of `variants`.

    A variant is skipped if each of its values has occurred before, because creating a `Dataset` may take seconds.

    Raises:
        InputError: The callable fails, or a variant changes more than the pixels of the training images.
    """
    names = {name for args in variants for name in args}
    if not names:
        return
    selections = data.selections if isinstance(data, ImageData) else {"train": {}}
    storages = {
        name: part.pixels for name, part in selections["train"].items() if isinstance(part.pixels, DatasetPixels)
    }
    if not storages:
        raise InputError("data.args would have no effect, since data.source is not a callable that returns images.")
    for source_name, storage in storages.items():
        rows = {split: parts[source_name].rows for split, parts in selections.items() if source_name in parts}
        opened_args = storage.args or {}
        seen_values = {(name, repr(opened_args.get(name, ...))) for name in names}
        expected = None
        for args in variants:
            values = {(name, repr(args.get(name, ...))) for name in names}
            if storage.args is None or values <= seen_values:
                continue
            seen_values |= values
            expected = expected or _describe_samples(storage, opened_args, rows, cache)
            actual = _describe_samples(storage, args, rows, cache)
            if aspect := next((name for name in expected if actual.get(name) != expected[name]), None):
                raise InputError(
                    f"data.args: {dict(args)} and {dict(opened_args)} give different {aspect}, so trials would not be "
                    f"comparable. '{storage.code.label}' must return a dict of Datasets under train, val and test, in "
                    "which the searched arguments change only the pixels of train."
                )


def _describe_samples(
    storage: DatasetPixels, args: Mapping[str, Any], rows_by_split: Mapping[str, np.ndarray], cache: Cache
) -> dict[str, Any]:
    """Return what must not depend on `args`, by the name that an error message uses."""
    samples = UserSamples(storage.code, storage.layout, cache, args)
    description: dict[str, Any] = {"sample counts": [len(dataset) for dataset in samples.datasets]}
    for split, all_rows in rows_by_split.items():
        rows = select_probed_rows(all_rows[all_rows < len(samples)])
        description[f"{split} labels, shapes or dtypes"] = map_samples(
            samples, rows, lambda row, image, label: (np.asarray(label).tolist(), image.shape, image.dtype), True
        )
        if split != "train":
            description[f"{split} images"] = [
                map_samples(samples, [row], lambda _, image, label: compute_digest(image), samples.splits[row] != TRAIN)
                for row in rows
            ]
    return description
