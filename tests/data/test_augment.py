import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import functional

from tune_harness.data import augment, augment_images
from tune_harness.space.data import Augment


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    ("flip", "crop"),
    [(augment.flip_by_copying, augment.crop_by_shifting), (augment.flip_by_masking, augment.crop_by_indexing)],
)
@given(st.tuples(*[st.integers(1, 6)] * 4), st.integers(1, 8), st.sampled_from([torch.uint8, torch.float32]))
def test_flip_and_crop_equal_torchvision(flip, crop, shape, padding, dtype):
    images = torch.randint(1, 256, shape, generator=create_generator()).to(dtype)
    count, height, width, _ = shape
    params = augment.sample_augmentation_params(
        count, height, width, Augment(crop=padding, flip=True), create_generator(padding)
    )
    actual = crop(flip(images, params.flips), params.crop_offsets, padding).permute(0, 3, 1, 2)
    for image, flips, (top, left), result in zip(
        images.permute(0, 3, 1, 2), params.flips, params.crop_offsets, actual, strict=True
    ):
        padded = functional.pad(functional.hflip(image) if flips else image, padding)
        assert torch.equal(result, functional.crop(padded, top, left, height, width))


def test_augment_images_samples_uniformly_per_image():
    images = torch.zeros(3600, 1, 5, 6)
    images[:, 0, 2, 1] = 1
    hit_counts = augment_images(images, Augment(crop=1, flip=True), create_generator()).sum(0)[0]
    assert hit_counts[[0, 4]].sum() == 0
    assert ((hit_counts[1:4] - 200).abs() < 50).all()


def test_cutout_zeroes_one_square_in_all_channels():
    images = torch.ones(300, 3, 9, 12)
    is_cut_out = augment_images(images, Augment(cutout=4), create_generator()) == 0
    rows, columns = is_cut_out.any(3, keepdim=True), is_cut_out.any(2, keepdim=True)
    assert torch.equal(is_cut_out, (rows & columns)[:, :1].expand_as(is_cut_out))
    assert set(rows[:, 0].sum((1, 2)).tolist()) == set(columns[:, 0].sum((1, 2)).tolist()) == {2, 3, 4}
    assert images.all()


def test_resized_crop_keeps_area_fraction_inside_image():
    side = 64
    ramps = torch.stack(torch.meshgrid(*[(torch.arange(side) + 0.5) / side] * 2, indexing="ij"))
    actual = augment_images(ramps.expand(300, -1, -1, -1), Augment(resized_crop=0.3), create_generator())
    # A crop that extended beyond the edge would flatten the ramp there.
    slopes = torch.stack([actual[:, 0, 1:-1, 0].diff(), actual[:, 1, 0, 1:-1].diff()]) * side
    torch.testing.assert_close(slopes.amin(2), slopes.amax(2), atol=1e-3, rtol=0)
    height_fractions, width_fractions = slopes.mean(2)
    assert ((height_fractions * width_fractions).min(), (height_fractions * width_fractions).max()) == pytest.approx(
        (0.3, 1), abs=0.02
    )
    assert ((width_fractions / height_fractions).min(), (width_fractions / height_fractions).max()) == pytest.approx(
        (3 / 4, 4 / 3), abs=0.03
    )
