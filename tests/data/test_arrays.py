import hashlib
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torchvision import datasets

from tune_harness.data import DataRequirements, open_for_evaluation
from tune_harness.errors import InputError
from tune_harness.space.data import DataSpec


def read_test_images(data, cache):
    parts = data.split("test", cache, torch.device("cpu")).parts.values()
    return torch.cat([images for part in parts for images, _ in part.batches(500)])


@pytest.mark.parametrize(
    "keys",
    ["x_train y_train x_test y_test", "trainX trainY testX testY", "train_set_x train_set_y test_set_x test_set_y"],
)
def test_array_names_determine_splits(samples, write_npz, load, contents, expected, keys):
    images, labels = samples
    arrays = dict(zip(keys.split(), [images[:45], labels[:45], images[45:], labels[45:]], strict=True))
    assert contents(load(write_npz(**arrays)), ["test"]) == expected(images[45:], labels[45:])


@pytest.mark.parametrize(
    ("relabel", "extra", "names"),
    [
        (lambda y: y + 1, {}, ["1", "2", "3"]),
        (lambda y: (y * 5.0)[:, None], {}, ["0", "5", "10"]),
        (lambda y: np.array([b"a", b"b", b"c"])[y], {}, ["a", "b", "c"]),
        (lambda y: y, {"class_names": ["z", "y", "x"]}, ["z", "y", "x"]),
        (lambda y: y + 1, {"classes": ["z", "y", "x"]}, ["z", "y", "x"]),
    ],
)
def test_array_labels_of_each_type_are_read(samples, write_npz, load, contents, expected, relabel, extra, names):
    data = load(write_npz(pics=samples[0], kinds=relabel(samples[1]), **extra), images="pics", labels="kinds")
    assert data.classes == names
    assert contents(data) == expected(samples[0], [names[label] for label in samples[1]])


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (0, 1e-7), (0, 255), (-1, 2), (5000, 300)])
def test_float_arrays_follow_recorded_preprocessing(write_npz, load, cache, offset, scale):
    images = (offset + scale * np.random.default_rng(0).random((40, 5, 6, 6))).astype(np.float32)
    file = write_npz(x=images, y=np.arange(40) % 2)
    preprocessing = load(file).get_preprocessing()
    actual = read_test_images(open_for_evaluation(DataSpec(source=file), cache, preprocessing, None), cache).numpy()
    expected_images = (images * preprocessing["scale"] - np.reshape(preprocessing["mean"], (5, 1, 1))) / np.reshape(
        preprocessing["std"], (5, 1, 1)
    )
    np.testing.assert_allclose(np.sort(actual, axis=0), np.sort(expected_images, axis=0), atol=1e-4)
    assert actual.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("arrays", "settings", "cause"),
    [
        (lambda x, y: {"pics": x, "y": y}, {}, r"'pics', 'y'.*data\.images"),
        (lambda x, y: {"pics": x, "y": y}, {"images": "pic"}, "Did you mean 'pics'"),
        (lambda x, y: {"x": x, "images": x, "y": y}, {}, "both"),
        (lambda x, y: {"x": x}, {}, "no labels"),
        (lambda x, y: {"x": x, "y": y[:-1]}, {}, r"60 images, but their labels have the shape \(59,\)"),
        (lambda x, y: {"x": x, "y": y / 2}, {}, "one is 0.5"),
        (lambda x, y: {"x": x, "y": np.ones((60, 3))}, {}, "not one 1 in each row"),
        (lambda x, y: {"x": x, "y": y.astype(object)}, {}, "plain array"),
        (lambda x, y: {"x": x * np.nan, "y": y}, {}, "NaN"),
        (lambda x, y: {"x": x.reshape(60, -1), "y": y}, {}, r"shape \(60, 360\)"),
        (lambda x, y: {"x": x[:, :3], "y": y}, {}, r"data\.layout"),
        (lambda x, y: {"x": x / 255, "y": y, "x_test": x, "y_test": y}, {}, "different scales"),
        (lambda x, y: {"x": x, "y": y}, {"encoding": "cp1252"}, r"data\.encoding: 'cp1252' has no effect"),
    ],
)
def test_ambiguous_arrays_are_rejected(samples, write_npz, load, arrays, settings, cause):
    with pytest.raises(InputError, match=cause):
        load(write_npz(**arrays(*samples)), **settings)


def test_evaluation_rejects_other_classes_and_scale(samples, write_npz, load, cache):
    file = write_npz(x=samples[0], y=samples[1])
    preprocessing = load(file).get_preprocessing()
    with pytest.raises(InputError, match="no class '2'"):
        open_for_evaluation(DataSpec(source=file), cache, preprocessing, ["0", "1"])
    with pytest.raises(InputError, match="values outside"):
        open_for_evaluation(DataSpec(source=write_npz(x=samples[0] - 9.0, y=samples[1])), cache, preprocessing, None)


def test_digits_follow_recorded_preprocessing(load, cache):
    preprocessing = load("digits").get_preprocessing()
    actual = read_test_images(open_for_evaluation(DataSpec(source="digits"), cache, preprocessing, None), cache)[:, 0]
    expected_images = (load_digits().images * preprocessing["scale"] - preprocessing["mean"][0]) / preprocessing["std"][
        0
    ]
    np.testing.assert_allclose(np.sort(actual, axis=0), np.sort(expected_images, axis=0), atol=1e-5)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address at which a loopback server offers `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def compute_md5(file):
    return hashlib.md5(file.read_bytes()).hexdigest()


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist"])
def test_mnist_sources_have_own_test_split(name, samples, cache, write_idx, load, contents, expected):
    images, labels = samples[0][..., 0], samples[1]
    raw = cache.root / "torchvision" / {"mnist": "MNIST", "fashion_mnist": "FashionMNIST"}[name] / "raw"
    for prefix, rows in [("train", slice(45)), ("t10k", slice(45, None))]:
        write_idx(raw / f"{prefix}-images-idx3-ubyte", images[rows])
        write_idx(raw / f"{prefix}-labels-idx1-ubyte", labels[rows])
    names = np.array(["0", "1", "2"] if name == "mnist" else ["T-shirt/top", "Trouser", "Pullover"])
    assert load(name).classes == list(names)
    assert contents(load(name), ["test"]) == expected(images[45:], names[labels[45:]])
    assert contents(load(raw.parent), ["test"]) == expected(images[45:], labels[45:])


@pytest.mark.parametrize(("name", "kind"), [("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)])
def test_cifar_is_downloaded_once(name, kind, tmp_path, server, load, contents, expected, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(30, 3, 32, 32), dtype=np.uint8)
    labels = [0, 1] * 15
    directory = tmp_path / kind.base_folder
    directory.mkdir(parents=True)
    for split, rows in [("train", slice(20)), ("test", slice(20, None))]:
        batch = {"data": images[rows].reshape(-1, 3072), "labels" if name == "cifar10" else "fine_labels": labels[rows]}
        (directory / split).write_bytes(pickle.dumps(batch))
        monkeypatch.setattr(kind, f"{split}_list", [[split, compute_md5(directory / split)]])
    (directory / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["ship", "cat"]}))
    monkeypatch.setitem(kind.meta, "md5", compute_md5(directory / kind.meta["filename"]))
    archive = tmp_path / shutil.make_archive(directory, "gztar", directory.parent, directory.name)
    monkeypatch.setattr(kind, "tgz_md5", compute_md5(archive))
    monkeypatch.setattr(kind, "url", f"{server}/nowhere")
    with pytest.raises(InputError, match="Without a network"):
        load(name)
    monkeypatch.setattr(kind, "url", f"{server}/{archive.name}")
    load(name)
    archive.unlink()
    assert load(name, size=8).shape == (3, 8, 8)
    assert contents(load(name), ["test"]) == expected(images[20:].transpose(0, 2, 3, 1), ["ship", "cat"] * 5)


def test_omniglot_evaluation_set_is_test_split(
    tmp_path, server, samples, write_image_directory, load, contents, monkeypatch
):
    for half, alphabets, rows in [("background", "ABC", slice(36)), ("evaluation", "DE", slice(36, None))]:
        labels = [f"{alphabet}/character0{number}" for alphabet in alphabets for number in (1, 2)] * 6
        directory = write_image_directory(tmp_path / f"images_{half}", samples[0][rows], labels)
        archive = tmp_path / shutil.make_archive(directory, "zip", tmp_path, directory.name)
        monkeypatch.setitem(datasets.Omniglot.zips_md5, directory.name, compute_md5(archive))
    monkeypatch.setattr(datasets.Omniglot, "download_url_prefix", server)
    data = load("omniglot", DataRequirements(split_by="class"))
    assert set(contents(data, ["test"]).values()) == set(labels)
