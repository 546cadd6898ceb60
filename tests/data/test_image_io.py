import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import functional

from tune_harness.data import image_io, resizing

NOISE = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
COLOR_IMAGE = Image.fromarray(NOISE[:16, :24])


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def decode_image(content):
    pixels, _ = image_io.decode_image(content, (3, 8, 8))
    header = image_io.read_header(content)
    assert pixels.shape == (header.height, header.width, header.channels)
    return pixels


@given(
    st.sampled_from(["L", "RGB"]),
    st.integers(1, 40),
    st.integers(1, 40),
    st.booleans(),
    st.integers(0, 2),
    st.booleans(),
)
def test_decode_image_simplejpeg_equals_pillow(mode, height, width, progressive, subsampling, keep_rgb):
    image = Image.fromarray(NOISE[:height, :width]).convert(mode)
    options = {"keep_rgb": True} if keep_rgb else {"subsampling": subsampling}
    content = encode_image(image, "JPEG", progressive=progressive, **options)
    assert np.array_equal(decode_image(content), np.atleast_3d(Image.open(io.BytesIO(content))))


def test_decode_image_tolerates_stray_jpeg_bytes():
    content = encode_image(COLOR_IMAGE, "JPEG")
    for marker in (b"\xff\xda", b"\xff\xd9"):
        damaged = content.replace(marker, b"stray bytes" * 3 + marker)
        assert np.array_equal(decode_image(damaged), Image.open(io.BytesIO(content)))


@pytest.mark.parametrize(
    ("mode", "image_format", "expected_mode"),
    [("1", "PNG", "L"), ("L", "GIF", "L"), ("LA", "PNG", "L"), ("P", "PNG", "RGB"), ("CMYK", "JPEG", "RGB"),
     ("RGB", "BMP", "RGB"), ("RGB", "WEBP", "RGB"), ("RGBA", "TIFF", "RGB")],
)  # fmt: skip
def test_decode_image_converts_modes_to_gray_or_rgb(mode, image_format, expected_mode):
    content = encode_image(COLOR_IMAGE.convert(mode), image_format)
    assert np.array_equal(decode_image(content), np.atleast_3d(Image.open(io.BytesIO(content)).convert(expected_mode)))


def test_decode_image_composites_transparency_over_white():
    drawing = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    assert decode_image(encode_image(drawing, "PNG"))[0, :, 0].tolist() == [0, 255]


def test_decode_image_scales_16_bit_gray():
    values = np.array([[0, 300, 30000, 65535]], dtype=np.uint16)
    np.testing.assert_allclose(
        decode_image(encode_image(Image.fromarray(values), "PNG"))[..., 0], values / 65535, rtol=1e-6
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, -1), (8, 1)])
def test_decode_image_applies_exif_rotation(image_format, orientation, rotation_count):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(
        decode_image(encode_image(COLOR_IMAGE, image_format, exif=exif)),
        np.rot90(decode_image(encode_image(COLOR_IMAGE, image_format)), rotation_count),
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_decode_image_rejects_truncated_file(image_format):
    content = encode_image(Image.fromarray(NOISE), image_format)
    with pytest.raises((OSError, ValueError)):
        decode_image(content[: len(content) * 3 // 4])


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 30))
def test_resize_and_crop_equals_torchvision(height, width, side):
    image = NOISE[:height, :width]
    expected = functional.center_crop(functional.resize(Image.fromarray(image), side), side)
    assert np.abs(resizing.resize_and_crop(image, (3, side, side)).astype(int) - np.asarray(expected)).max() <= 2
    floats = resizing.resize_and_crop(image / np.float32(255), (3, side, side))
    assert np.abs(floats * 255 - np.asarray(expected)).max() <= 1.01


def test_decode_image_reduces_large_jpeg_and_keeps_id():
    content = encode_image(Image.fromarray(NOISE).resize((1200, 900)), "JPEG")
    (small, small_id), (_, other_id) = (
        image_io.decode_image(content, (3, 32, 32)),
        image_io.decode_image(content, (3, 224, 224)),
    )
    expected = functional.center_crop(functional.resize(Image.open(io.BytesIO(content)), 32), 32)
    assert small.shape[0] < 900
    assert small_id == other_id
    assert np.abs(resizing.resize_and_crop(small, (3, 32, 32)).astype(int) - np.asarray(expected)).mean() < 4
