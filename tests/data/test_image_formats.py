"""Files with more than 8 bits, more than 3 bands or more than one page."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps, PngImagePlugin

from tune_harness.data import DataRequirements, image_io, open_images
from tune_harness.errors import InputError
from tune_harness.space.data import DataSpec


def create_pixels(channels, dtype=np.uint16, seed=0):
    values = np.random.default_rng(seed).random((6, 9, channels))
    return values.astype(dtype) if dtype == np.float32 else (values * np.iinfo(dtype).max).astype(dtype)


def encode_tiff(pixels, **options):
    stream = io.BytesIO()
    options = {"photometric": "minisblack", "planarconfig": "contig"} | options
    tifffile.imwrite(stream, pixels, **options)
    return stream.getvalue()


def encode_with_pillow(pixels, image_format, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, image_format, **options)
    return stream.getvalue()


def decode_image(content):
    pixels, _ = image_io.decode_image(content, (3, 8, 8))
    header = image_io.read_header(content)
    assert pixels.shape == (header.height, header.width, header.channels)
    assert (header.bits == 8) == (pixels.dtype == np.uint8)
    return pixels


@pytest.fixture
def open_files(tmp_path, cache):
    """Return a function that writes the given files after `plain_count` 8-bit RGB PNGs, and opens them all."""

    def open_files(contents, plain_count=8, format_version=2):
        plain = [encode_with_pillow(create_pixels(3, np.uint8, seed), "PNG") for seed in range(plain_count)]
        for index, content in enumerate([*plain, *contents]):
            (tmp_path / "images" / str(index % 2)).mkdir(parents=True, exist_ok=True)
            (tmp_path / "images" / str(index % 2) / f"file{index}.tif").write_bytes(content)
        spec = DataSpec(source=tmp_path / "images", val=2, test=0)
        return open_images(spec, cache, DataRequirements(format_version=format_version))

    return open_files


def read_all_images(data, cache):
    parts = [part for name in ("train", "val") for part in data.split(name, cache, torch.device("cpu")).parts.values()]
    return torch.cat([part.read_images(torch.arange(len(part))) for part in parts]).permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.png_encode,
        lambda pixels: encode_tiff(pixels, photometric="rgb", compression="lzw", byteorder=">"),
        lambda pixels: encode_tiff(pixels.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        lambda pixels: b"P6 9 6 65535\n" + pixels.astype(">u2").tobytes(),
    ],
)
def test_decode_image_keeps_16_bit_color(encode):
    pixels = create_pixels(3)
    assert np.array_equal(np.rint(decode_image(bytes(encode(pixels))) * 65535), pixels)


@pytest.mark.parametrize(
    ("channels", "encode"),
    [
        (2, imagecodecs.png_encode),
        (4, imagecodecs.png_encode),
        (4, lambda pixels: encode_tiff(pixels, photometric="rgb", extrasamples=["unassalpha"])),
    ],
)
def test_decode_image_composites_16_bit_alpha_over_white(channels, encode):
    pixels = create_pixels(channels)
    alpha = pixels[..., -1:] / 65535
    expected = pixels[..., :-1] / 65535 * alpha + 1 - alpha
    np.testing.assert_allclose(decode_image(bytes(encode(pixels))), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("channels", "dtype", "divisor"),
    [(2, np.uint8, 1), (4, np.uint8, 1), (13, np.uint16, 65535), (5, np.int16, 1), (3, np.float32, 1)],
)
def test_decode_image_keeps_all_tiff_bands(channels, dtype, divisor):
    pixels = create_pixels(channels, dtype)
    np.testing.assert_allclose(decode_image(encode_tiff(pixels)), pixels / divisor, rtol=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_image_orients_tiff_as_pillow_does(orientation):
    pixels = create_pixels(3, np.uint8)
    image = Image.fromarray(pixels)
    image.getexif()[0x0112] = orientation
    content = encode_tiff(pixels, extratags=[(0x0112, "H", 1, orientation)], photometric="minisblack")
    assert np.array_equal(decode_image(content), ImageOps.exif_transpose(image))


def test_decode_image_reads_large_color_profile_and_restores_limit():
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    pixels = create_pixels(3, np.uint8)
    assert np.array_equal(decode_image(encode_with_pillow(pixels, "PNG", icc_profile=bytes(2 * limit))), pixels)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_mixed_bit_depths_keep_precision(open_files, cache):
    integers = create_pixels(3)
    floats = create_pixels(3, np.float32, seed=99)
    data = open_files([bytes(imagecodecs.png_encode(integers)), encode_tiff(floats, photometric="rgb")])
    images = read_all_images(data, cache)
    for expected in (integers / 65535, floats, create_pixels(3, np.uint8, seed=1) / 255):
        assert np.abs(images - expected).max(axis=(1, 2, 3)).min() < 1e-6
    assert data.get_preprocessing()["scale_by_dtype"] == {"uint8": 1 / 255, "uint16": 1 / 65535, "float32": 1}


def test_format_1_keeps_8_bit_decoding(open_files, cache):
    pixels = create_pixels(3, seed=99)
    contents = [bytes(imagecodecs.png_encode(pixels))]
    open_files(contents)
    images = read_all_images(open_files(contents, format_version=1), cache)
    assert np.abs(images - (pixels >> 8) / 255).max(axis=(1, 2, 3)).min() < 1e-6


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.full((6, 9, 1), 300, np.float32), r"file8\.tif has values from 300 to 300"),
        (create_pixels(5), r"different numbers of channels: .* has 3, .*file8\.tif' has 5"),
    ],
)
def test_incompatible_file_is_rejected(open_files, pixels, message):
    with pytest.raises(InputError, match=message):
        open_files([encode_tiff(pixels)])


@pytest.mark.parametrize("image_format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_extra_frames_are_named_or_rejected(open_files, capsys, image_format):
    second_frame = Image.fromarray(create_pixels(3, np.uint8, seed=98))
    first_pixels = create_pixels(3, np.uint8, seed=99)
    content = encode_with_pillow(first_pixels, image_format, save_all=True, append_images=[second_frame])
    open_files([content])
    assert "file8.tif" in capsys.readouterr().err.partition("several pages or frames")[2]
    with pytest.raises(InputError, match="3 of the 11 images in images have several pages or frames"):
        open_files([content] * 3)


def test_read_header_ignores_tiff_thumbnail():
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream) as writer:
        writer.write(create_pixels(3), photometric="rgb")
        writer.write(create_pixels(3)[::3, ::3], photometric="rgb", subfiletype=1)
    assert image_io.read_header(stream.getvalue()) == image_io.Header(3, 6, 9, bits=16, has_extra_frames=False)


def test_broken_files_are_reported_with_causes(open_files, capsys):
    truncated = encode_with_pillow(create_pixels(3, np.uint8), "PNG")[:120]
    contents = [b"", truncated, b"<html>Not found", encode_tiff(np.full((6, 9, 1), np.nan, np.float32))]
    for _ in range(2):
        open_files(contents, plain_count=12)
        _, *reports = capsys.readouterr().err.partition("broken")[2].split("/file")
        causes = {report[:2]: report for report in reports}
        for index, cause in {"12": "empty", "13": "truncated", "14": "<html>Not found", "15": "NaN"}.items():
            assert cause in causes[index]
