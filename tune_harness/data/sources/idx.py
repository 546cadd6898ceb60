"""A directory of IDX files, the format of MNIST and its variants."""

import gzip
import math
import os
import re
import zlib
from pathlib import Path

import numpy as np

from tune_harness.data.limits import check_expansion
from tune_harness.data.names import SPLIT_WORDS, TRAIN, format_truncated_list
from tune_harness.data.sources.arrays import Arrays, SplitArrays
from tune_harness.data.sources.directory_tree import is_ignored_file
from tune_harness.errors import InputError

IdxFiles = dict[tuple[int, str], Path]
"""By split, and by "images" or "labels"."""

_FILE_NAME = re.compile(r"(?P<prefix>.*?)(?P<role>images|labels)[-._]idx\d(?:[-._]\w+?)?(?:\.gz)?", re.IGNORECASE)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def find_idx_files(directory: Path) -> IdxFiles:
    """Return the IDX files in `directory`, recognized by their names."""
    files: IdxFiles = {}
    prefixes: dict[tuple[int, str], str] = {}
    for name in sorted(os.listdir(directory)):
        if (match := _FILE_NAME.fullmatch(name)) and not is_ignored_file(name) and (directory / name).is_file():
            words = re.split(r"[-._]", match["prefix"].lower())
            key = next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), TRAIN), match["role"].lower()
            # A file and its own .gz are one file; two prefixes are two data sets.
            if prefixes.setdefault(key, match["prefix"]) != match["prefix"]:
                raise InputError(
                    f"{directory} holds more than one IDX data set: {format_truncated_list([files[key].name, name])}."
                )
            files.setdefault(key, directory / name)
    return files


def load_idx(files: IdxFiles) -> Arrays:
    """Read the images and labels of each split."""
    split_arrays = []
    for (split, role), file in sorted(files.items()):
        if role == "images":
            label_file = files.get((split, "labels"))
            labels = _read_idx_file(label_file) if label_file else None
            split_arrays.append(SplitArrays(str(file), split, _read_idx_file(file), labels))
        elif (split, "images") not in files:
            raise InputError(f"{file} has no file of images beside it.")
    return Arrays(split_arrays)


def _read_idx_file(file: Path) -> np.ndarray:
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            magic = stream.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not magic[3]:
                raise InputError(f"{file} is not an IDX file.")
            dtype = np.dtype(_DTYPES[magic[2]])
            shape = [int.from_bytes(stream.read(4)) for _ in range(magic[3])]
            size = math.prod(shape) * dtype.itemsize
            check_expansion(file, size)
            content = stream.read(size + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{file} is corrupt: {error}.") from None
    if len(content) != size:
        raise InputError(f"{file} is corrupt: its length doesn't fit the shape {tuple(shape)} in its header.")
    return np.frombuffer(content, dtype).reshape(shape)
