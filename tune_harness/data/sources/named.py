"""Data sets by name: scikit-learn's digits, and torchvision's, which are downloaded once."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

from tune_harness.cache import Cache
from tune_harness.data.metadata import PixelRange, Source, SourceOptions
from tune_harness.data.names import TEST, TORCHVISION_SETS, TRAIN
from tune_harness.data.sources.archive import unpack_archive
from tune_harness.data.sources.arrays import Arrays, ArraySource, SplitArrays
from tune_harness.data.sources.directory_layout import infer_layout
from tune_harness.data.sources.directory_tree import scan_directory
from tune_harness.data.sources.files import FileSource, Listing
from tune_harness.data.sources.listing import create_listing
from tune_harness.errors import InputError
from tune_harness.formats import FORMAT_VERSION
from tune_harness.messages import get_logger

logger = get_logger(__name__)

_OMNIGLOT_ARCHIVES = ("images_background", "images_evaluation")


def open_named(name: str, cache: Cache, resources: ExitStack, options: SourceOptions) -> Source:
    """Open one of `NAMED_SOURCES`."""
    if name == "omniglot":
        return FileSource(name, _list_omniglot(cache), cache, resources, options)
    load = _load_digits if name == "digits" else partial(_load_torchvision, name, cache)
    return ArraySource(name, name, load, cache, options)


def _load_digits() -> Arrays:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Arrays(
        [SplitArrays("digits", TRAIN, digits.images, digits.target)], values=PixelRange(16.0, fits_bytes=False)
    )


def _load_torchvision(name: str, cache: Cache) -> Arrays:
    import torchvision

    dataset_class = getattr(torchvision.datasets, TORCHVISION_SETS[name])
    with _wrap_download(name, cache) as root:
        datasets = {split: dataset_class(root, train=split == TRAIN, download=True) for split in (TRAIN, TEST)}
    split_arrays = [
        SplitArrays(name, split, np.asarray(dataset.data), np.asarray(dataset.targets))
        for split, dataset in datasets.items()
    ]
    # torchvision calls MNIST's classes "0 - zero" and so on, which no other source of digits would match.
    return Arrays(split_arrays, None if name == "mnist" else list(datasets[TRAIN].classes))


def _list_omniglot(cache: Cache) -> Listing:
    def fetch_archives(directory: Path) -> None:
        from torchvision.datasets import Omniglot, utils

        # Only the archives, as torchvision takes an interrupted unpacking for a finished one.
        with _wrap_download("omniglot", cache) as root:
            for archive_name in _OMNIGLOT_ARCHIVES:
                url = f"{Omniglot.download_url_prefix}/{archive_name}.zip"
                utils.download_url(url, root / Omniglot.folder, md5=Omniglot.zips_md5[archive_name])
                shutil.copy(root / Omniglot.folder / f"{archive_name}.zip", directory)

    directory = cache.ensure_entry("omniglot", fetch_archives)
    records = []
    for split, archive_name in zip((TRAIN, TEST), _OMNIGLOT_ARCHIVES, strict=True):
        tree = scan_directory(unpack_archive(directory / f"{archive_name}.zip", cache), cache.root)
        layout = infer_layout(tree, needs_labels=True, format_version=FORMAT_VERSION)
        records += [record._replace(split=split) for record in layout.commit_records()]
    return create_listing(records)


@contextmanager
def _wrap_download(name: str, cache: Cache) -> Iterator[Path]:
    """Yield torchvision's root directory, redirect its progress output, and convert its errors to `InputError`."""
    root = cache.get_path("torchvision")
    logger.info(f"Fetching {name} into {root}")
    try:
        with redirect_stdout(sys.stderr):
            yield root
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} can't be fetched: {' '.join(str(error).split()).rstrip('.')}. "
            f"Without a network, copy what torchvision downloads for it into {root}."
        ) from None
