"""WebDataset shards: tar files in which `KEY.cls` or `KEY.json` holds the label of the image `KEY.jpg`."""

import json
import os
import re
from pathlib import Path

from tune_harness.data.names import format_truncated_list, normalize_class_name
from tune_harness.data.sources.directory_tree import DirectoryTree
from tune_harness.data.sources.listing import ImageRecord
from tune_harness.errors import InputError

_SHARD_RANGE = re.compile(r"\{(\d{1,6})\.\.(\d{1,6})\}")
_JSON_LABEL_KEYS = ("label", "cls", "class")


def expand_shard_range(pattern: str) -> list[Path]:
    """Return the files of a pattern such as `train-{000..012}.tar`, or an empty list if it has no range."""
    match = _SHARD_RANGE.search(pattern)
    if not match:
        return []
    prefix, suffix = pattern[: match.start()], pattern[match.end() :]
    numbers = range(int(match[1]), int(match[2]) + 1)
    return [Path(os.path.abspath(f"{prefix}{number:0{len(match[1])}}{suffix}")) for number in numbers]


def read_sample_labels(tree: DirectoryTree, has_classes: bool = False) -> dict[str, str]:
    """Return each image's label from the file with the same stem. The result is empty if no image has one.

    Args:
        tree: The images and label files.
        has_classes: Whether the directories look like classes. JSON files are then taken for other metadata.

    Raises:
        InputError: Only some images have a label, or a label file is invalid.
    """
    files = tree.find_files((".cls",))
    if not files and not has_classes:
        files = tree.find_files((".json",))
    if not files:
        return {}
    files_by_stem = {os.path.splitext(file)[0]: file for file in files}
    paths = [path for paths in tree.images.values() for path in paths]
    labels = {}
    for path in paths:
        if (file := files_by_stem.get(os.path.splitext(path)[0])) and (label := _read_label(file)):
            labels[path] = label
    if labels and (unlabeled_paths := [path for path in paths if path not in labels]):
        raise InputError(
            f"{len(unlabeled_paths):,} of {len(paths):,} images have no label in a .cls or .json file of the same "
            f"name: {format_truncated_list(unlabeled_paths)}."
        )
    return labels


def list_shard(tree: DirectoryTree, split: int) -> list[ImageRecord]:
    """Return the records of one unpacked shard."""
    labels = read_sample_labels(tree)
    return [ImageRecord(path, labels.get(path), split) for paths in tree.images.values() for path in paths]


def _read_label(file: str) -> str | None:
    try:
        text = Path(file).read_text("utf-8-sig")
        if file.lower().endswith(".cls"):
            return normalize_class_name(text)
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not a valid label file: {error}.") from None
    if not isinstance(values, dict):
        return None
    labels = (values[key] for key in _JSON_LABEL_KEYS if isinstance(values.get(key), str | int))
    return next(map(normalize_class_name, labels), None)
