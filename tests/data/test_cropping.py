"""The default size, and crops of images whose aspect ratio differs from the input's."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import functional

from tune_harness.data import DataRequirements, open_images, readers
from tune_harness.space.data import Augment, DataSpec

CPU = torch.device("cpu")
SIZES = [(8, 8), (8, 13), (19, 8), (20, 31), (5, 7), (9, 34)] * 3


def write_images(directory, images):
    for index, image in enumerate(images):
        (directory / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / str(index % 2) / f"{index:03}.png")
    return directory


def create_noise(sizes):
    generator = np.random.default_rng(0)
    return [generator.integers(1, 256, (*size, 3), dtype=np.uint8) for size in sizes]


def open_data(source, cache, format_version=2, **settings):
    spec = DataSpec(source=source, val=2, test=0, **settings)
    return open_images(spec, cache, DataRequirements(format_version=format_version))


def open_part(data, cache, device=CPU):
    (part,) = data.split("train", cache, device).parts.values()
    return part


def read_epochs(part, augment, count):
    batches = (batch for seed in range(count) for batch, _ in part.shuffled(len(part), augment, seed, seed, False))
    return (torch.cat(list(batches)) * 255).round().byte()


def resize(image, side):
    return functional.pil_to_tensor(functional.resize(Image.fromarray(image), side))


@pytest.fixture(params=["files", "dataset"])
def create_source(request, tmp_path):
    def create(images):
        directory = write_images(tmp_path / "images", images)
        return directory if request.param == "files" else datasets.ImageFolder(directory)

    return create


def test_default_size_ignores_outlier(create_source, cache):
    sizes = [(height, width) for height in (10, 11, 12) for width in (14, 15, 16)]
    assert open_data(create_source(create_noise([*sizes, (60, 15)])), cache).shape == (3, 11, 15)


@pytest.mark.parametrize(("size", "expected"), [((12, 5000), (12, 5000)), ((128, 1000), (64, 500))])
def test_default_size_keeps_rows_of_elongated_array(tmp_path, cache, size, expected):
    np.savez(tmp_path / "signals.npz", x=np.random.default_rng(0).normal(size=(6, *size)), y=np.arange(6) % 2)
    assert open_data(tmp_path / "signals.npz", cache).shape == (1, *expected)


def test_format_1_keeps_size_and_center_crops_beside_format_2_entries(create_source, cache):
    source = create_source(create_noise([(8, 12), (8, 13), (8, 14), (8, 15), (9, 16), (30, 8)]))
    assert open_data(source, cache).shape == (3, 8, 13)
    assert open_data(source, cache, format_version=1).shape == (3, 30, 8)
    open_data(source, cache, size=8)
    part = open_part(open_data(source, cache, format_version=1, size=8), cache)
    centers = functional.pad((part.read_images(torch.arange(4)) * 255).round().byte(), 1)
    windows = centers.unfold(2, 8, 1).unfold(3, 8, 1).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    assert all((windows == crop).flatten(1).all(1).any() for crop in read_epochs(part, Augment(crop=1), 5))


def test_center_crop_equals_torchvision(create_source, cache):
    images = create_noise([*SIZES, (6, 100), (77, 5)])
    part = open_part(open_data(create_source(images), cache, size=8), cache)
    expected = torch.stack([functional.center_crop(resize(image, 8), 8) for image in images]).float()
    validation_images = next(part.batches(100, normalise=False))[0] * 255
    for actual in (validation_images, read_epochs(part, Augment(), 1)):
        errors, indices = (actual[:, None] - expected).abs().flatten(2).amax(2).min(1)
        assert errors.max() <= 1.001
        assert len(indices.unique()) == len(images) - 2


@pytest.mark.slow
@pytest.mark.parametrize("flip", [False, True])
def test_crop_is_uniform_over_padded_image(create_source, cache, flip):
    images = create_noise([(4, 7), (6, 4)] * 3)
    part = open_part(open_data(create_source(images), cache, size=4), cache)
    origins = {}
    for image in images:
        tensor = resize(image, 4)
        for is_flipped, view in ((False, tensor), (True, functional.hflip(tensor))):
            padded = functional.pad(view, 1)
            for top, left in np.ndindex(padded.shape[1] - 3, padded.shape[2] - 3):
                crop = functional.crop(padded, top, left, 4, 4)
                origins[crop.numpy().tobytes()] = image.shape[0], is_flipped, top, left
    actual = [origins[crop.numpy().tobytes()] for crop in read_epochs(part, Augment(crop=1, flip=flip), 200)]
    assert set(actual) == {origin for origin in origins.values() if flip or not origin[1]}
    left_counts = np.bincount([left for height, _, _, left in actual if height == 4])
    assert left_counts.tolist() == pytest.approx([left_counts.mean()] * 6, rel=0.35)


@pytest.mark.slow
def test_resized_crop_and_take_reach_both_ends_of_long_side(create_source, cache):
    ramp = np.broadcast_to(np.arange(0, 240, 5, dtype=np.uint8)[None, :, None], (16, 48, 3))
    part = open_part(open_data(create_source([ramp + index for index in range(6)]), cache, size=16), cache)
    resized_crops = read_epochs(part, Augment(resized_crop=0.3), 100)
    taken = part.read_images(torch.arange(4).repeat(100), torch.Generator().manual_seed(0)) * 255
    for crops in (resized_crops.float(), taken):
        assert crops.min() < 8
        assert crops.max() > 232
        assert crops.mean() == pytest.approx(120, abs=8)
        assert (crops[:, 0, 0].diff() > 0).all()


def test_stored_length_is_bounded(tmp_path, cache):
    data = open_data(write_images(tmp_path / "images", create_noise([(2, 400)] * 6)), cache, size=16)
    assert np.load(cache.get_path(data.entries[0]) / "pixels.npy").size == 6 * 16 * 64 * 3


@pytest.mark.parametrize(
    ("device", "resident_fraction"),
    [("cpu", 1), pytest.param("cuda", 0.25, marks=pytest.mark.gpu), pytest.param("cuda", 0, marks=pytest.mark.gpu)],
)
def test_cropping_reader_on_device_equals_memory_map(tmp_path, cache, monkeypatch, device, resident_fraction):
    monkeypatch.setattr(readers, "RESIDENT_FRACTION", resident_fraction)
    monkeypatch.setattr(readers, "_UPLOAD_BYTES", 2000)
    directory = write_images(tmp_path / "images", create_noise(SIZES))
    part = open_part(open_data(directory, cache, size=8), cache, torch.device(device))
    if device == "cpu":
        part._reader = part._reader.copy_to_device()
    assert isinstance(part._reader._values, torch.Tensor) == (resident_fraction > 0)

    def read_batches(part):
        return [*part.batches(5), *part.shuffled(4, Augment(crop=2, flip=True, cutout=2), 1, 2, True)]

    expected = read_batches(open_part(open_data(directory, cache, size=8), cache))
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        actual = read_batches(part)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0, atol=1e-6)
