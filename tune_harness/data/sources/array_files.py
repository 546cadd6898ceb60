"""`.npz` and HDF5 files."""

import re
import zipfile
import zlib
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tune_harness.data.groups import SampleGroups, find_group_name
from tune_harness.data.limits import check_expansion
from tune_harness.data.names import SPLIT_WORDS, TRAIN, format_truncated_list, normalize_class_name
from tune_harness.data.sources.arrays import Arrays, SplitArrays
from tune_harness.errors import InputError, format_suggestion
from tune_harness.space.data import DataSpec

SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf")

_IMAGE_NAMES = ("x", "images", "image", "imgs", "img", "data", "inputs", "features", "pixels", "arr 0")
_LABEL_NAMES = ("y", "labels", "label", "targets", "target", "arr 1")
_CLASS_NAMES = ("classes", "class names", "label names", "target names", "list classes")


def load_array_file(file: Path, spec: DataSpec, resources: ExitStack) -> Arrays:
    """Open the arrays of `file`. It stays open, in this process only, until `resources` is closed."""
    try:
        keys, read = (_open_npz if file.suffix.lower() == ".npz" else _open_hdf5)(file, resources)
        images = _find_keys(keys, spec.images, _IMAGE_NAMES, file, "data.images")
        labels = _find_keys(keys, spec.labels, _LABEL_NAMES, file, "data.labels")
        if not images:
            raise InputError(
                f"{file} holds {format_truncated_list(keys, 20)}. Name the array of images with data.images."
            )
        splits = []
        for split, key in sorted(images.items()):
            split_labels = np.asarray(read(labels[split])) if split in labels else None
            splits.append(SplitArrays(f"'{key}' in {file}", split, read(key), split_labels, spec.layout))
            if not splits[-1].images.shape:
                raise InputError(f"'{key}' in {file} is a single value, not an array of images.")
        other_keys = [key for key in keys if key not in labels.values()]
        names = [np.asarray(read(key)) for key in other_keys if _parse_key(key)[1] in _CLASS_NAMES]
        groups = _read_groups([key for key in other_keys if key not in images.values()], read, splits, spec, file)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file} can't be read: {error}") from None
    class_names = None
    if names and names[0].dtype.kind in "SUO":
        class_names = [normalize_class_name(name) for name in names[0].ravel().tolist()]
    return Arrays(splits, class_names, groups=groups)


def _read_groups(
    keys: list[str], read: Callable[[str], Any], splits: list[SplitArrays], spec: DataSpec, file: Path
) -> SampleGroups | None:
    """Return the values of the array among `keys` that `data.groups` selects, or None if it selects none."""
    # A split word in data.groups is ignored, as in data.images and data.labels.
    setting = _parse_key(spec.groups)[1] if spec.groups in keys else spec.groups
    name = find_group_name(
        list(dict.fromkeys(_parse_key(key)[1].replace(" ", "_") for key in keys)), setting.replace(" ", "_")
    )
    if name is None:
        return None
    keys_by_split = _find_keys(keys, None, [name.replace("_", " ")], file, "data.groups")
    values: list[str] = []
    for split in splits:
        count = len(split.images)
        if (key := keys_by_split.get(split.split)) is None:
            values += [""] * count
            continue
        array = np.asarray(read(key))
        if array.size != count:
            raise InputError(
                f"data.groups: '{key}' in {file} has the shape {array.shape}, but must have one value for each of "
                f"the {count:,} images. Set data.groups to another array, or to none."
            )
        is_missing = np.isnan(array) if array.dtype.kind == "f" else np.zeros(count, bool)
        values += [
            "" if missing else normalize_class_name(value)
            for value, missing in zip(array.ravel().tolist(), is_missing.ravel(), strict=True)
        ]
    return SampleGroups(name, values)


def _open_npz(file: Path, resources: ExitStack) -> tuple[list[str], Callable[[str], Any]]:
    archive = resources.enter_context(zipfile.ZipFile(file))
    check_expansion(file, sum(member.file_size for member in archive.infolist()))

    def read(key: str) -> np.ndarray:
        with archive.open(f"{key}.npy") as stream:
            try:
                return np.lib.format.read_array(stream, allow_pickle=False)
            except (ValueError, MemoryError) as error:
                raise InputError(
                    f"'{key}' in {file} can't be read: {error}. It must be a plain array of numbers or text "
                    "(`.astype(str)`) that fits in memory."
                ) from None

    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")], read


def _open_hdf5(file: Path, resources: ExitStack) -> tuple[list[str], Callable[[str], Any]]:
    import h5py

    root = resources.enter_context(h5py.File(file, "r"))
    names: list[str] = []
    root.visit(names.append)

    def read(key: str) -> Any:
        if root[key].is_virtual or root[key].external:
            raise InputError(f"'{key}' in {file} is stored in other files, whose changes go undetected. Copy it in.")
        check_expansion(file, root[key].nbytes)
        return root[key]

    return [name for name in names if isinstance(root[name], h5py.Dataset)], read


def _parse_key(key: str) -> tuple[int, str]:
    """Return the split and the remaining words of a name such as `x_train`, `valImages` or `test/labels`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())
    split = next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), TRAIN)
    return split, " ".join(word for word in words if word not in SPLIT_WORDS and word != "set")


def _find_keys(
    keys: list[str], requested: str | None, default_names: Collection[str], file: Path, setting: str
) -> dict[int, str]:
    """Return, by split, the key of the array that `requested` names, or else that has one of `default_names`."""
    if (
        requested is not None
        and requested.strip("/") not in keys
        and _parse_key(requested)[1] not in (_parse_key(k)[1] for k in keys)
    ):
        raise InputError(f"{setting}: {file} has no array '{requested}'. {format_suggestion(requested, keys)}")
    expected_names = default_names if requested is None else [_parse_key(requested)[1]]
    keys_by_split: dict[int, str] = {}
    for key in keys:
        split, name = _parse_key(key)
        if name in expected_names and keys_by_split.setdefault(split, key) != key:
            raise InputError(
                f"{file} holds both {format_truncated_list([keys_by_split[split], key])}. Choose one with {setting}."
            )
    return keys_by_split
