"""Exports of a real search on image files, against torchvision's preprocessing and the search's own scores."""

import json
import runpy
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torchvision import datasets, transforms

import tune_harness as th

pytestmark = pytest.mark.slow

MODEL_SOURCE = """
import numpy as np
import torch
from torch import nn


def draw_unseeded(*shape):
    return torch.from_numpy(np.random.default_rng().standard_normal(shape, dtype=np.float32))


class Model(nn.Module):
    def __init__(self, num_classes, image_size):
        super().__init__()
        self.register_buffer("projection", draw_unseeded(3 * image_size**2, 32) / 20, persistent=False)
        self.phase = draw_unseeded(32)
        self.head = nn.Linear(32, num_classes)

    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        self.version = state["version"]

    def forward(self, images):
        return self.head(torch.tanh(images.flatten(1) @ self.projection + self.phase))
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds smooth color images of mixed shapes, whose class is their brightest channel, and the model's file."""
    root = tmp_path_factory.mktemp("export")
    generator = np.random.default_rng(0)
    for split, count in (("train", 90), ("val", 15), ("test", 15)):
        for index in range(count):
            pixels = generator.integers(0, 160, (3, 3, 3), dtype=np.uint8)
            pixels[..., index % 3] += 90
            (class_directory := root / "images" / split / f"class{index % 3}").mkdir(parents=True, exist_ok=True)
            size = [(48, 24), (24, 36), (30, 30), (24, 48)][index % 4]
            Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(class_directory / f"{index}.png")
    (root / "model.py").write_text(MODEL_SOURCE)
    return root


@pytest.fixture(scope="module")
def experiment(directory):
    space = {"data": {"source": str(directory / "images"), "size": 12}, "epochs": 2, "batch_size": 16, "lr": 0.05}
    return th.run(space, model=f"{directory}/model.py:Model", out=directory / "run")


@pytest.fixture
def model_class(directory):
    return runpy.run_path(str(directory / "model.py"))["Model"]


def compute_test_loss(run_model, export_path, directory, is_graph):
    """Score the test images as the card says, with torchvision."""
    card = json.loads(export_path.with_name(f"{export_path.name}.json").read_text())
    side = card["input_shape"][-1]
    steps = transforms.Compose([transforms.Resize(side), transforms.CenterCrop(side), transforms.PILToTensor()])
    dataset = datasets.ImageFolder(directory / "images/test", steps)
    assert card["classes"] == dataset.classes
    images = torch.stack([image for image, _ in dataset]) * card["preprocessing"]["scale"]
    if not is_graph:
        images = transforms.Normalize(card["preprocessing"]["mean"], card["preprocessing"]["std"])(images)
    return cross_entropy(torch.as_tensor(run_model(images)), torch.tensor(dataset.targets)).item()


def test_search_scores_test_split_with_trained_buffers(experiment):
    assert experiment.best.test["accuracy"] > 0.8
    assert th.evaluate(experiment.path) == pytest.approx(experiment.best.test)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_graph_reproduces_test_loss_from_image_files(experiment, directory, tmp_path, suffix):
    path = experiment.export(tmp_path / f"best{suffix}")

    def run_graph(images):
        if suffix == ".pt2":
            return torch.export.load(path).module()(images)
        return onnxruntime.InferenceSession(path).run(None, {"input": images.numpy()})[0]

    assert compute_test_loss(run_graph, path, directory, True) == pytest.approx(experiment.best.test["loss"], abs=5e-3)


def test_weights_reproduce_test_loss_from_image_files(experiment, directory, model_class, tmp_path):
    path = experiment.export(tmp_path / "best.pt")
    assembled = model_class(3, 12)
    assembled.load_state_dict(torch.load(path, weights_only=True), strict=True)
    for name, value in torch.load(f"{path}.attributes.pt", weights_only=True).items():
        setattr(assembled, name, value)
    assert assembled.version == 2
    for model in (assembled, th.load(path, model=model_class), th.load(experiment.path)):
        assert compute_test_loss(model, path, directory, False) == pytest.approx(experiment.best.test["loss"], abs=5e-3)
    assert th.evaluate(path, model=model_class) == pytest.approx(experiment.best.test)


def test_load_refuses_model_with_other_outputs(experiment, directory, model_class, tmp_path):
    path = experiment.export(tmp_path / "best.pt")
    (tmp_path / "edited.py").write_text(MODEL_SOURCE.replace("torch.tanh", "torch.relu"))
    edited = f"{tmp_path}/edited.py:Model"
    edited_class = runpy.run_path(str(tmp_path / "edited.py"))["Model"]
    for operation in (
        lambda: th.load(path, model=edited_class),
        lambda: th.evaluate(path, model=edited_class),
        lambda: experiment.export(tmp_path / "best.pt2", model=edited),
    ):
        with pytest.raises(th.InputError, match="not the model that was scored"):
            operation()
    (tmp_path / "best.pt.attributes.pt").unlink()
    with pytest.raises(th.InputError, match="not the model that was scored"):
        th.load(path, model=model_class)


def test_load_warns_and_continues_with_code_known_to_be_edited(experiment, tmp_path, capsys):
    (tmp_path / "edited.py").write_text(MODEL_SOURCE.replace("torch.tanh", "torch.relu"))
    edited = f"{tmp_path}/edited.py:Model"
    assert not th.load(experiment.path, model=edited).training
    assert th.evaluate(experiment.path, model=edited)["loss"] != experiment.best.test["loss"]
    assert capsys.readouterr().err.count("is not the code that was trained") == 2


def test_weights_export_needs_no_user_code(experiment, directory, tmp_path):
    shutil.move(directory / "model.py", tmp_path / "moved.py")
    try:
        experiment.export(tmp_path / "best.pt")
        with pytest.raises(th.InputError, match=r"'_extra_state', but \.safetensors stores only tensors"):
            experiment.export(tmp_path / "best.safetensors")
    finally:
        shutil.move(tmp_path / "moved.py", directory / "model.py")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.pt", "best.pt.attributes.pt", "best.pt.json"]
