import numpy as np
import pytest
import torch
from PIL import Image

from tune_harness.data import DataRequirements, open_images
from tune_harness.space.data import DataSpec


@pytest.fixture
def samples():
    """60 color images of 10x12, and the labels 0, 1 and 2 in no order."""
    rng = np.random.default_rng(0)
    return rng.integers(256, size=(60, 10, 12, 3), dtype=np.uint8), rng.permutation(np.repeat([0, 1, 2], [30, 20, 10]))


@pytest.fixture
def write_image_directory():
    def write(directory, images, labels):
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            (directory / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / str(label) / f"{index}.png")
        return directory

    return write


@pytest.fixture
def write_npz(tmp_path):
    def write(name="set.npz", **arrays):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return write


@pytest.fixture
def write_idx():
    def write(file, array):
        file.parent.mkdir(parents=True, exist_ok=True)
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        file.write_bytes(header + array.astype(np.uint8).tobytes())
        return file

    return write


@pytest.fixture
def load(cache):
    def load(source, needs=None, **settings):
        return open_images(DataSpec(source=source, **settings), cache, needs or DataRequirements())

    return load


@pytest.fixture
def contents(cache):
    """A function that returns the class name of each image in the splits, by the image's (H, W, C) bytes."""

    def get_contents(data, splits=("train", "val", "test")):
        found = {}
        for split in splits:
            for part in data.split(split, cache, torch.device("cpu")).parts.values():
                for images, labels in part.batches(32, normalise=False):
                    for image, label in zip((images * 255).round().byte(), labels.tolist(), strict=True):
                        found[image.permute(1, 2, 0).numpy().tobytes()] = data.classes[label] if label >= 0 else None
        return found

    return get_contents


@pytest.fixture
def expected():
    return lambda images, labels: {image.tobytes(): str(label) for image, label in zip(images, labels, strict=True)}
