"""The class names and the groups of array files."""

from contextlib import ExitStack

import h5py
import numpy as np
import pytest

from tune_harness.data import DataRequirements, open_for_evaluation, open_images
from tune_harness.data.sources.array_files import load_array_file
from tune_harness.errors import InputError
from tune_harness.space.data import DataSpec

NAMES = ["ant", "bee", "cat", "dog"]


def write_arrays(path, labels, **arrays):
    images = np.random.default_rng(len(labels)).integers(256, size=(len(labels), 4, 4), dtype=np.uint8)
    np.savez(path, x=images, y=labels, classes=NAMES, **arrays)
    return path


def get_names(data, split):
    return {data.classes[label] for part in data.selections[split].values() for label in part.labels}


@pytest.mark.parametrize("first_label", [0, 1])
def test_partial_source_uses_training_numbering(tmp_path, cache, first_label):
    train = write_arrays(tmp_path / "train.npz", np.arange(40) % 4 + first_label)
    partial = write_arrays(tmp_path / "partial.npz", np.arange(10) % 2 + 1 + first_label)
    data = open_images(DataSpec(source=train, val=partial), cache)
    evaluated = open_for_evaluation(DataSpec(source=partial), cache, data.get_preprocessing(), data.classes)
    assert get_names(data, "val") == get_names(evaluated, "test") == {"bee", "cat"}


def test_ambiguous_numbering_is_rejected(tmp_path, cache):
    spec = DataSpec(source=write_arrays(tmp_path / "partial.npz", np.arange(20) % 2 + 1))
    message = r"label 1 may be 'bee' \(counting from 0\) or 'ant'"
    with pytest.raises(InputError, match=message):
        open_images(spec, cache)
    format_1_data = open_images(spec, cache, DataRequirements(format_version=1))
    assert format_1_data.classes == ["bee", "cat"]
    with pytest.raises(InputError, match=message):
        open_for_evaluation(spec, cache, format_1_data.get_preprocessing(), NAMES, format_version=1)


def test_one_hot_labels_count_from_zero(tmp_path, cache):
    path = write_arrays(tmp_path / "partial.npz", np.eye(4)[np.arange(20) % 2 + 1])
    assert open_images(DataSpec(source=path), cache).classes == ["bee", "cat"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("auto", ["7", "7", "", "9", ""]), ("train/siteCode", ["a", "b", "a", "", ""]), ("none", None)],
)
def test_load_array_file_reads_groups_of_each_split(tmp_path, setting, expected):
    with h5py.File(tmp_path / "scans.h5", "w") as file:
        for split, count in (("train", 3), ("val", 1), ("test", 1)):
            file[f"{split}/images"] = np.zeros((count, 4, 4), np.uint8)
        file["train/patient_id"] = [7, 7, np.nan]
        file["val/patient_id"] = [9]
        file["train/siteCode"] = ["a", "b", "a"]
    with ExitStack() as resources:
        groups = load_array_file(tmp_path / "scans.h5", DataSpec(source="", groups=setting), resources).groups
    assert (groups and groups.values) == expected


def test_load_array_file_rejects_groups_of_other_length(tmp_path):
    path = write_arrays(tmp_path / "set.npz", np.arange(8) % 4, subject=np.arange(3))
    with ExitStack() as resources, pytest.raises(InputError, match=r"data\.groups: 'subject' .* each of the 8 images"):
        load_array_file(path, DataSpec(source=""), resources)
