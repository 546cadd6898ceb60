import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision import datasets, transforms

from tune_harness.data import dataset_reader
from tune_harness.data.sources import dataset as dataset_source
from tune_harness.errors import InputError
from tune_harness.space.data import Augment

NOISY = """
import random, numpy, torch
own = numpy.random.default_rng()
class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 40
    def __getitem__(self, row):
        return {{"image": torch.tensor([[row / 40, {noise}]]).float(), "label": row % 2}}
class Plain(Noisy):
    def __getitem__(self, row):
        return {{"image": torch.full_like(super().__getitem__(row)["image"], row / 41), "label": row % 2}}
make = lambda: {{"train": torch.utils.data.Subset(Noisy(), range(28)), "val": Plain(), "test": Plain()}}
"""
GLOBAL_NOISE = "random.random(), numpy.random.rand(), torch.rand(())"


def read_epoch(data, cache, seed, device="cpu"):
    split = data.split("train", cache, torch.device(device))
    return torch.cat(
        [x for x, _ in split.train_batches(8, Augment(), order_seed=0, augment_seed=seed, normalise=False)]
    )


@pytest.fixture
def noisy(tmp_path):
    def write(noise):
        (tmp_path / "own.py").write_text(NOISY.format(noise=noise))
        return f"{tmp_path / 'own.py'}:make"

    return write


def test_random_transforms_follow_seed_and_restore_global_state(noisy, load, cache):
    def get_rng_states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before = get_rng_states()
    data = load(noisy(GLOBAL_NOISE))
    first, other = read_epoch(data, cache, 1), read_epoch(data, cache, 2)
    assert get_rng_states() == before
    torch.rand(3)
    assert torch.equal(read_epoch(data, cache, 1), first)
    assert torch.equal(first[..., 0], other[..., 0])
    assert len(torch.cat([first, other])[..., 1:].unique()) == 2 * 24 * 3


def test_unseeded_generator_is_reported_and_keeps_fingerprint(noisy, load, capsys):
    source = noisy("own.random()")
    assert load(source).fingerprint == load(source).fingerprint
    assert "can't be repeated exactly" in capsys.readouterr().err


def test_dataset_object_keeps_class_names_and_normalization(tmp_path, samples, write_image_directory, load, cache):
    directory = write_image_directory(tmp_path / "set", samples[0], np.array(["a", "b", "c"])[samples[1]])
    dataset = datasets.ImageFolder(
        directory, transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.1)])
    )
    data = load(dataset)
    (part,) = data.split("val", cache, torch.device("cpu")).parts.values()
    assert data.classes == ["a", "b", "c"]
    own = {image.numpy().tobytes(): label for image, label in dataset}
    assert [own[image.numpy().tobytes()] for image in next(part.batches(9))[0]] == part.labels.tolist()


def test_missing_class_in_one_split_shifts_no_label(tmp_path, samples, write_image_directory, load, contents, expected):
    images, names = samples[0], np.array(["a", "b", "c"])[samples[1]]
    val = np.flatnonzero(names != "a")[:10]
    train_directory = write_image_directory(tmp_path / "train", np.delete(images, val, 0), np.delete(names, val))
    val_directory = write_image_directory(tmp_path / "val", images[val], names[val])
    data = load(lambda: {"train": datasets.ImageFolder(train_directory), "val": datasets.ImageFolder(val_directory)})
    assert contents(data) == expected(images, names)


def test_dataset_dict_determines_splits(samples, load, contents, expected):
    images, labels = samples
    splits = {
        "train": list(zip(images[:45], labels[:45], strict=True)),
        "test": TensorDataset(*map(torch.tensor, (images[45:], labels[45:]))),
    }
    assert contents(load(lambda: splits), ["test"]) == expected(images[45:], labels[45:])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: 3, "gives a int"),
        (lambda: {"trian": []}, "Did you mean 'train'"),
        (lambda: [("text", 0)], "a str as its image"),
        (lambda: [(torch.zeros(4, 4), 0.5)], "whole numbers or text"),
    ],
)
def test_invalid_dataset_raises_input_error(load, source, cause):
    with pytest.raises(InputError, match=f"^data.source: .*{cause}"):
        load(source)


def test_identical_source_files_read_own_data(tmp_path, samples, load, contents, expected):
    code = "import numpy\nmake = lambda: list(zip(*numpy.load(__file__[:-2] + 'npz').values()))\n"
    for name, half in (("first", slice(30)), ("second", slice(30, None))):
        (tmp_path / name).mkdir()
        (tmp_path / name / "own.py").write_text(code)
        np.savez(tmp_path / name / "own.npz", samples[0][half], samples[1][half])
        assert contents(load(f"{tmp_path / name / 'own.py'}:make")) == expected(samples[0][half], samples[1][half])


PHOTOS = """
import os, pathlib, numpy, torch
here = pathlib.Path(__file__).parent
arrays = numpy.load(here / "photos.npz")  # Its position would be shared across a fork.
jitter = lambda image: image.lerp(image.mean(), torch.rand(()))
class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 60
    def __getitem__(self, row):
        (here / f"{os.getpid()}.reader").touch()
        if (here / "broken").exists():
            raise OSError("the disk is gone")
        return jitter(torch.from_numpy(arrays[str(row % 4)]) * (row + 1) / 60), row % 2
def make():
    rows = {"train": range(42), "val": range(42, 51), "test": range(51, 60)}
    return {name: torch.utils.data.Subset(Photos(), indices) for name, indices in rows.items()}
"""


@pytest.fixture
def photos(tmp_path):
    """Large enough for torch to split a sum among threads. Yields the source and `pop_reader_pids`."""
    np.savez(tmp_path / "photos.npz", **dict(zip("0123", torch.rand(4, 3, 200, 200).numpy(), strict=True)))
    (tmp_path / "photos.py").write_text(PHOTOS)

    def pop_reader_pids():
        return {int(file.stem) for file in list(tmp_path.glob("*.reader")) if not file.unlink()}

    threads = torch.get_num_threads()
    yield f"{tmp_path / 'photos.py'}:make", pop_reader_pids
    torch.set_num_threads(threads)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loader_workers_equal_serial_loading(photos, load, cache, monkeypatch, tmp_path, device):
    source, pop_reader_pids = photos
    monkeypatch.setattr(dataset_reader, "_MIN_SECONDS_FOR_WORKERS", 0)
    data = load(source)
    val = next(iter(data.split("val", cache, torch.device(device)).parts.values()))
    torch.set_num_threads(1)
    serial, serial_val = [read_epoch(data, cache, seed, device) for seed in (1, 2)], [x for x, _ in val.batches(4)]
    assert pop_reader_pids() == {os.getpid()}

    torch.set_num_threads(2)
    assert torch.equal(read_epoch(data, cache, 1, device), serial[0])
    (worker,) = pop_reader_pids() - {os.getpid()}
    abandoned = val.batches(4)
    next(abandoned)
    assert torch.equal(read_epoch(data, cache, 1, device), serial[0])  # while the workers serve another pass
    abandoned.close()
    pop_reader_pids()
    assert torch.equal(read_epoch(data, cache, 2, device), serial[1])
    assert torch.equal(torch.cat([x for x, _ in val.batches(4)]), torch.cat(serial_val))
    assert pop_reader_pids() == {worker}

    (tmp_path / "broken").touch()
    with pytest.raises(InputError, match=r"^sample \d+ of .* failed: OSError: the disk is gone \(.*\)$"):
        read_epoch(data, cache, 1, device)


@pytest.mark.slow
def test_parallel_scan_equals_serial_scan(photos, load, monkeypatch):
    source, pop_reader_pids = photos
    serial = load(source)
    monkeypatch.setattr(dataset_source, "_MIN_PARALLEL_SECONDS", 0)
    monkeypatch.setattr(dataset_source, "cpu_count", lambda: 2)
    parallel = load(source)
    assert pop_reader_pids() - {os.getpid()}
    assert (parallel.fingerprint, parallel.normalization) == (serial.fingerprint, serial.normalization)


@pytest.mark.gpu
def test_gpu_batches_equal_cpu_batches(noisy, load, cache):
    data = load(noisy(GLOBAL_NOISE))
    assert torch.equal(read_epoch(data, cache, 1, "cuda").cpu(), read_epoch(data, cache, 1))
