"""The transforms of a user's `Dataset` in held-out splits and in the recorded preprocessing."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

from tune_harness.data import DataRequirements, open_for_evaluation, open_images
from tune_harness.errors import InputError
from tune_harness.space.data import Augment, DataSpec

CPU = torch.device("cpu")
TO_TENSOR = transforms.ToTensor()
NORMALIZE = transforms.Normalize(0.5, 0.2)
V2_TO_TENSOR = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


@pytest.fixture
def create_dataset(tmp_path):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(20, 8, 12, 3), dtype=np.uint8)):
        (tmp_path / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "images" / str(index % 2) / f"{index}.png")
    return lambda *steps: datasets.ImageFolder(tmp_path / "images", transforms.Compose(steps))


def open_data(source, cache, format_version=2, **settings):
    return open_images(DataSpec(source=source, **settings), cache, DataRequirements(format_version=format_version))


def read_split(data, cache, name, normalise=False):
    (part,) = data.split(name, cache, CPU).parts.values()
    return next(part.batches(100, normalise=normalise))[0]


def count_matches(images, dataset):
    return sum(any(torch.allclose(image, expected, atol=1e-6) for expected, _ in dataset) for image in images)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training_steps", "evaluation_steps"),
    [
        ([TO_TENSOR, transforms.RandomErasing(p=0.9, scale=(0.3, 0.5)), NORMALIZE], [TO_TENSOR, NORMALIZE]),
        ([transforms.RandomInvert(p=1), transforms.ColorJitter(0.5), TO_TENSOR], [v2.RandomInvert(1), TO_TENSOR]),
        ([transforms.RandomCrop(6, padding=2), TO_TENSOR], [transforms.CenterCrop(6), TO_TENSOR]),
        (
            [v2.Compose([v2.RandomResizedCrop(4), v2.RandomRotation(20), v2.RandomHorizontalFlip()]), V2_TO_TENSOR],
            [v2.Resize(4), v2.CenterCrop(4), TO_TENSOR],
        ),
    ],
)
def test_held_out_splits_have_no_augmentation(create_dataset, cache, training_steps, evaluation_steps):
    dataset = create_dataset(*training_steps)
    data = open_data(ConcatDataset([Subset(dataset, range(10)), Subset(dataset, range(10, 20))]), cache)
    expected = list(create_dataset(*evaluation_steps))
    for name in ("val", "test"):
        assert count_matches(read_split(data, cache, name), expected) == 3
    batches = data.split("train", cache, CPU).train_batches(
        14, Augment(), order_seed=0, augment_seed=0, normalise=False
    )
    assert count_matches(next(batches)[0], expected) < 7


def test_unremovable_augmentation_requires_own_splits(create_dataset, cache):
    noisy = create_dataset(TO_TENSOR, lambda image: image / 2 if torch.rand(()) < 0.05 else image)
    plain = create_dataset(TO_TENSOR)
    with pytest.raises(InputError, match=r"^data\.val: .* a 'val' Dataset without them"):
        open_data(noisy, cache)
    with pytest.raises(InputError, match=r"^data\.test: .* set data\.test to 0"):
        open_data(noisy, cache, val=plain)
    assert open_data(noisy, cache, val=plain, test=0).get_summary()["val"] == 20
    assert open_data(noisy, cache, format_version=1).get_summary()["val"] == 3


def test_format_1_keeps_augmentation_and_scale(create_dataset, cache):
    data = open_data(create_dataset(transforms.ColorJitter(0.5), TO_TENSOR), cache, format_version=1)
    assert count_matches(read_split(data, cache, "val"), list(create_dataset(TO_TENSOR))) == 0
    assert data.get_preprocessing()["scale"] == 1


@pytest.mark.parametrize(
    "steps", [[], [TO_TENSOR], [transforms.RandomHorizontalFlip(), V2_TO_TENSOR], [transforms.Grayscale(), TO_TENSOR]]
)
def test_preprocessing_reproduces_input_from_files(create_dataset, cache, steps):
    dataset = create_dataset(*steps)
    data = open_data(dataset, cache)
    preprocessing = data.get_preprocessing()
    assert "requires_user_transform" not in preprocessing
    mode = "L" if preprocessing["shape"][0] == 1 else "RGB"
    pixels = np.stack([np.atleast_3d(Image.open(path).convert(mode)) for path, _ in dataset.samples])
    inputs = (pixels * preprocessing["scale"] - preprocessing["mean"]) / preprocessing["std"]
    expected = [(image, None) for image in torch.from_numpy(inputs).float().permute(0, 3, 1, 2)]
    assert count_matches(read_split(data, cache, "val", normalise=True), expected) == 3


@pytest.mark.parametrize(
    "steps",
    [
        [TO_TENSOR, NORMALIZE],
        [transforms.Resize((8, 8)), TO_TENSOR],
        [transforms.RandomInvert(p=1), TO_TENSOR],
        [TO_TENSOR, lambda image: image.flip(0)],
    ],
)
def test_preprocessing_marks_user_transform(create_dataset, cache, steps):
    assert open_data(create_dataset(*steps), cache).get_preprocessing()["requires_user_transform"] is True


def test_preprocessing_marks_custom_loader_and_tensors(create_dataset, cache, capsys):
    dataset = create_dataset(TO_TENSOR)
    tensors = TensorDataset(torch.stack([image for image, _ in dataset]), torch.tensor(dataset.targets))
    dataset.loader = lambda path: Image.open(path).rotate(180)
    for source in (dataset, tensors):
        preprocessing = open_data(source, cache).get_preprocessing()
        assert preprocessing["requires_user_transform"] is True
    open_for_evaluation(DataSpec(source=dataset.root), cache, preprocessing, ["0", "1"])
    assert preprocessing["user_transform"] in capsys.readouterr().err
