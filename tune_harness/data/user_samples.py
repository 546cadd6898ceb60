"""The samples of a user's `Dataset`, with its random transforms driven by the harness's seeds."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset

from tune_harness.cache import Cache
from tune_harness.data import image_io
from tune_harness.data.dataset_transforms import remove_random_transforms
from tune_harness.data.metadata import PixelRange
from tune_harness.data.names import SPLIT_WORDS
from tune_harness.data.resizing import convert_dtype
from tune_harness.data.sources.array_inference import is_channels_first, to_pixels
from tune_harness.errors import InputError, format_suggestion
from tune_harness.usercode import Code, describe_failure

_IMAGE_KEYS = ("image", "img", "x", "pixel_values", "input")
_LABEL_KEYS = ("label", "labels", "y", "target")


@contextmanager
def fork_rng() -> Iterator[Callable[[int], None]]:
    """Yield a function that seeds the global generators, which transforms use, and restore their states on exit.

    Meanwhile torch has one thread, as in a `DataLoader` worker, because the result of a sum depends on the count.
    """

    def set_seed(seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)

    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    if (thread_count := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield set_seed
    finally:
        if thread_count > 1:
            torch.set_num_threads(thread_count)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def convert_to_uint8_if_exact(image: np.ndarray, values: PixelRange) -> np.ndarray:
    """Return `image` as the bytes that `ToTensor` was given if that is lossless, and otherwise as float32 in 0..1."""
    if image.dtype == np.uint8:
        return image
    floats = to_pixels(image, replace(values, fits_bytes=False))
    if values.fits_bytes and np.array_equal((rounded := convert_dtype(floats, np.uint8)) / np.float32(255), floats):
        return rounded
    return floats


class UserSamples:
    """The user's `Dataset`, or their mapping from split names to `Dataset`s, as one sequence of samples."""

    def __init__(self, code: Code, layout: str | None, cache: Cache, args: Mapping[str, Any]) -> None:
        self._name = code.label
        self._layout = layout
        datasets = _create_datasets(code, cache, args)
        self.datasets = list(datasets.values())
        lengths = [len(dataset) for dataset in self.datasets]
        if not sum(lengths):
            raise InputError(f"'{code.label}' holds no samples.")
        self.splits = np.repeat(np.array([SPLIT_WORDS[name] for name in datasets], dtype=np.int8), lengths)
        self.joined: ConcatDataset[Any] = ConcatDataset(self.datasets)

    def __len__(self) -> int:
        return len(self.splits)

    @cached_property
    def unaugmented(self) -> ConcatDataset[Any]:
        """`joined` without torchvision's random transforms. It is `joined` itself if that has none."""
        dataset: ConcatDataset[Any] = remove_random_transforms(self.joined)
        return dataset

    def get_sample(self, row: int, is_augmented: bool = True) -> tuple[np.ndarray, Any]:
        """Return the image as (H, W, C) in its own dtype, and the label or None."""
        try:
            item = (self.joined if is_augmented else self.unaugmented)[row]
        except Exception as error:
            raise InputError(f"sample {row} of '{self._name}' failed: {describe_failure(error)}") from error
        if isinstance(item, Mapping):
            item = [next((item[key] for key in keys if key in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)]
        image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
        if isinstance(image, Image.Image):
            return image_io.to_array(image), label
        if isinstance(image, Tensor):
            image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        if not isinstance(image, np.ndarray) or image.ndim not in (2, 3):
            actual = f"the shape {image.shape}" if isinstance(image, np.ndarray) else f"a {type(image).__name__}"
            raise InputError(
                f"sample {row} of '{self._name}' has {actual} as its image. A sample must be (image, label), with a "
                "PIL image, or an array or a tensor of two or three dimensions."
            )
        is_planar = image.ndim == 3 and is_channels_first(image.shape, self._layout)
        return image.transpose(1, 2, 0) if is_planar else np.atleast_3d(image), label


@dataclass
class DatasetFactory:
    """Creates the samples once in each process, so that no two processes share an open file."""

    code: Code
    layout: str | None
    cache: Cache
    args: Mapping[str, Any]

    @cached_property
    def samples(self) -> UserSamples:
        return UserSamples(self.code, self.layout, self.cache, self.args)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "samples"}


def get_max_process_count(memory_fraction: float) -> int:
    """Return how many processes of this one's size fit into half of `memory_fraction` of the available memory."""
    return int(memory_fraction * psutil.virtual_memory().available / 2 // psutil.Process().memory_full_info().uss)


def _create_datasets(code: Code, cache: Cache, args: Mapping[str, Any]) -> Mapping[str, Any]:
    """Load `code`, call it with `args` unless it is a `Dataset`, and return the `Dataset`s by split name."""
    with fork_rng() as set_seed:
        set_seed(0)
        result: Any = code.load(cache)
        if isinstance(result, type) or (callable(result) and not hasattr(result, "__getitem__")):
            try:
                result = result(**args)
            except Exception as error:
                given = f" with data.args {dict(args)}" if args else ""
                raise InputError(f"calling '{code.label}'{given} failed: {describe_failure(error)}") from error
        elif args:
            raise InputError(f"data.args would have no effect, since '{code.label}' is not a function or a class.")
    datasets = result if isinstance(result, Mapping) else {"train": result}
    for name, dataset in datasets.items():
        _check_dataset(code.label, name, dataset)
    return datasets


def _check_dataset(source_name: str, split_name: str, dataset: Any) -> None:
    if split_name not in SPLIT_WORDS:
        raise InputError(
            f"'{source_name}' gives the split '{split_name}'. {format_suggestion(split_name, SPLIT_WORDS)}"
        )
    is_indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not is_indexable or isinstance(dataset, tuple | IterableDataset):
        raise InputError(
            f"'{source_name}' gives a {type(dataset).__name__}. It must give a Dataset with __len__ and "
            "__getitem__, or a dict of them under train, val and test."
        )
