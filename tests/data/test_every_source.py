"""One data set, written in every format, must give the same numbers."""

import gzip
import os
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from tune_harness.cache import Cache
from tune_harness.data import open_for_evaluation, open_images
from tune_harness.space.data import Augment, DataSpec

CPU = torch.device("cpu")
FORMATS = [
    "directory",
    "cluttered",
    "zip",
    "gztar",
    "xztar",
    "csv",
    "idx",
    "npz",
    "npz_float_planar",
    "hdf5",
    "dataset",
]
DATASET = """
import numpy as np, torch
def make():
    arrays = np.load({file!r})
    images = torch.tensor(arrays["x"]).permute(0, 3, 1, 2) / 255
    return torch.utils.data.TensorDataset(images, torch.tensor(arrays["y"]))
"""


def add_clutter(directory):
    for name in [".ipynb_checkpoints/a.png", "__MACOSX/0/a.png", "0/.ipynb_checkpoints/a.png", "cover.png"]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 5)).save(directory / name)
    for name in ["0/._1.png", ".DS_Store", "1/Thumbs.db", "1/notes.txt", "2/broken.jpg"]:
        (directory / name).write_bytes(b"clutter")
    first, second, third = sorted((directory / "0").glob("[0-9]*.png"))[:3]
    first.rename(first.with_name("café [1] (copy).PNG"))
    second.symlink_to(second.rename(directory.parent / "elsewhere.png"))
    Image.open(third).convert("RGBA").save(third)
    (directory / "2").symlink_to((directory / "2").rename(directory.parent / "linked class"))
    (directory / "1" / "loop").symlink_to(directory)
    (directory / "empty").mkdir()


@pytest.fixture(params=FORMATS)
def write(request, write_image_directory, write_idx):
    def write(root, images, labels):
        root.mkdir(exist_ok=True)
        match kind := request.param:
            case "idx":
                file = write_idx(root / "set" / "train-labels-idx1-ubyte", labels)
                file.with_suffix(".gz").write_bytes(gzip.compress(file.read_bytes()))
                file.unlink()
                return write_idx(root / "set" / "train-images.idx4-ubyte", images).parent
            case "npz" | "dataset":
                np.savez(root / "set.npz", x=images, y=labels)
                (root / "own.py").write_text(DATASET.format(file=str(root / "set.npz")))
                return root / "set.npz" if kind == "npz" else f"{root / 'own.py'}:make"
            case "npz_float_planar":
                np.savez_compressed(root / "set.npz", images.transpose(0, 3, 1, 2) / 255, np.eye(3)[labels])
                return root / "set.npz"
            case "hdf5":
                with h5py.File(root / "set.h5", "w") as file:
                    file["train/images"], file["train/labels"] = images.astype("f4"), [str(label) for label in labels]
                return root / "set.h5"
        shutil.rmtree(root)
        directory = write_image_directory(root / "set", images, labels)
        if kind == "csv":
            rows = [f"{file.relative_to(root)},{file.parent.name}\n" for file in directory.rglob("*.png")]
            (root / "set.csv").write_text("path,label\n" + "".join(rows))
            return root / "set.csv"
        if kind == "cluttered":
            add_clutter(directory)
        return directory if kind in ("directory", "cluttered") else shutil.make_archive(directory, kind, root, "set")

    write.is_code = request.param == "dataset"
    return write


def test_source_yields_images_with_labels(write, tmp_path, samples, load, contents, expected):
    data = load(write(tmp_path / "a", *samples))
    assert contents(data) == expected(*samples)
    assert data.get_summary() == {"train": 42, "val": 9, "test": 9, "classes": ["0", "1", "2"], "shape": [3, 10, 12]}


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 7])
def test_batches_are_independent_of_format(write, tmp_path, samples, load, cache, write_npz, size):
    def list_batches(source):
        split = load(source, size=size).split("train", cache, CPU)
        return list(split.train_batches(8, Augment(crop=1, flip=True), order_seed=1, augment_seed=2))

    reversed_order = write_npz(x=samples[0][::-1], y=samples[1][::-1])
    torch.testing.assert_close(
        list_batches(write(tmp_path / "a", *samples)), list_batches(reversed_order), rtol=0, atol=0
    )


@pytest.mark.slow
def test_fingerprint_depends_on_content_not_location(write, tmp_path, samples, load):
    images, labels = samples
    original = load(write(tmp_path / "a", images, labels)).fingerprint
    assert load(write(tmp_path / ("a" if write.is_code else "b"), images, labels)).fingerprint == original
    images[31, 0, 0, 0] ^= 1
    one_pixel_off = load(write(tmp_path / "a", images, labels)).fingerprint
    labels[31] = (labels[31] + 1) % 3
    assert len({original, one_pixel_off, load(write(tmp_path / "a", images, labels)).fingerprint}) == 3


def test_worker_needs_only_cache_entries(write, tmp_path, samples, contents, cache, expected):
    driver_cache = Cache(tmp_path / "driver")
    data = open_images(DataSpec(source=write(tmp_path / "a", *samples)), driver_cache)
    for key in data.entries:
        shutil.copytree(driver_cache.get_path(key), cache.get_path(key))
    shutil.rmtree(driver_cache.root)
    message = pickle.dumps(data)
    assert len(message) < samples[0].nbytes / 4
    assert contents(pickle.loads(message)) == expected(*samples)


def test_evaluation_uses_all_samples_and_matches_classes_by_name(
    write, tmp_path, samples, load, cache, contents, expected
):
    source = write(tmp_path / "a", *samples)
    recorded = load(source).get_preprocessing()
    data = open_for_evaluation(DataSpec(source=source), cache, recorded, ["2", "other", "0", "1"])
    assert contents(data, ["test"]) == expected(*samples)
    assert data.get_preprocessing() == recorded


def test_fingerprint_detects_change_with_same_size_and_mtime(tmp_path, samples, load, write_idx):
    images, labels = samples
    write_idx(tmp_path / "set" / "train-labels-idx1-ubyte", labels)
    file = write_idx(tmp_path / "set" / "train-images-idx4-ubyte", images)
    before, state = load(file.parent).fingerprint, file.stat()
    write_idx(file, 255 - images)
    os.utime(file, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert load(file.parent).fingerprint != before


@pytest.mark.slow
def test_cached_open_imports_no_heavy_module(load, cache):
    load("digits")
    script = f"""
import sys
from tune_harness.cache import Cache
from tune_harness.data import open_images
from tune_harness.space.data import DataSpec
assert open_images(DataSpec(source="digits"), Cache.open({str(cache.root)!r})).get_summary()["train"] == 1257
print(sorted({{"sklearn", "torch", "torchvision", "h5py", "pandas", "joblib"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
