"""Decoding of one image file into a (height, width, channels) array: uint8, or float32 on the 0..1 scale."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from tune_harness.data import scientific_images
from tune_harness.data.digests import compute_content_id
from tune_harness.data.limits import MAX_PIXELS
from tune_harness.data.metadata import Shape
from tune_harness.formats import FORMAT_VERSION

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pillow detects the format from the content, and some of its other formats run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_LARGE_PHOTO_PIXELS = 1_000_000
# The markers of EXIF and XMP, which may rotate the image, and of Adobe's color transforms.
_JPEG_TAGS = re.compile(b"\xff[\xe1\xee]")
_JPEG_CHANNELS = {"Gray": 1, "YCbCr": 3}


class Header(NamedTuple):
    channels: int
    height: int
    width: int
    bits: int = 8
    """8 or 16 for unsigned integers up to that depth; 32 for other values, which are not scaled."""
    has_extra_frames: bool = False
    """Whether pages or frames follow the first one, which is the only one decoded."""


def read_header(content: bytes, format_version: int = FORMAT_VERSION) -> Header:
    """Return the properties of the upright image in `content`.

    Raises:
        DecompressionBombError: If the image has more than `MAX_PIXELS` pixels.
    """
    if (header := _read_plain_jpeg_header(content)) is not None:
        return header
    is_tiff = format_version > 1 and scientific_images.is_tiff(content)
    if is_tiff and (tiff := scientific_images.open_tiff(content)).requires_tifffile:
        return Header(*tiff.shape, tiff.bits, tiff.has_extra_pages)
    with _open_image(content, format_version) as image:
        # A PNG's own getexif() decodes the image, because the tags may follow the pixels.
        exif = image.getexif() if format_version > 1 and b"eXIf" in content else Image.Image.getexif(image)
        is_transposed = exif.get(ExifTags.Base.Orientation, 1) > 4 and image.format != "TIFF"
        height, width = image.size if is_transposed else image.size[::-1]
        header = Header(1 if _is_gray(image) else 3, height, width, _get_bit_depth(image))
        if format_version == 1:
            return header
        if is_tiff:
            return header._replace(has_extra_frames=tiff.has_extra_pages)
        if layout := scientific_images.get_16_bit_layout(content, image):
            header = header._replace(channels=layout.color_channels, bits=16)
        # The further frames of a camera's JPEG (MPO) are previews.
        return header._replace(has_extra_frames=image.format != "MPO" and getattr(image, "is_animated", False))


def decode_image(content: bytes, shape: Shape, format_version: int = FORMAT_VERSION) -> tuple[np.ndarray, int]:
    """Return the upright image, at a size that covers `shape` or at its own, and its content id."""
    if (header := _read_plain_jpeg_header(content)) is not None:
        # simplejpeg rejects some damage that Pillow tolerates, so Pillow is the fallback.
        with suppress(ValueError):
            pixels = simplejpeg.decode_jpeg(content, "GRAY" if header.channels == 1 else "RGB")
            return pixels, compute_content_id(pixels.tobytes())
    is_tiff = format_version > 1 and scientific_images.is_tiff(content)
    if is_tiff and (tiff := scientific_images.open_tiff(content)).requires_tifffile:
        pixels = tiff.decode()
        return pixels, compute_content_id(pixels.tobytes())
    with _open_image(content, format_version) as image:
        is_large_photo = image.format in ("JPEG", "MPO") and image.width * image.height > _LARGE_PHOTO_PIXELS
        if is_large_photo:
            # JPEG decodes several times faster at a reduced size. At 3 times the input size the error is negligible.
            image.draft(None, (3 * max(shape[1:]),) * 2)
        if format_version > 1 and (layout := scientific_images.get_16_bit_layout(content, image)):
            pixels = scientific_images.decode_16_bit_image(content, image, layout)
        else:
            ImageOps.exif_transpose(image, in_place=True)
            pixels = to_array(image)
    return pixels, compute_content_id(content if is_large_photo else pixels.tobytes())


def to_array(image: Image.Image) -> np.ndarray:
    """Convert a Pillow image to gray or RGB pixels, with transparency composited over white."""
    if image.mode == "F":
        return np.asarray(image)[..., None]
    if image.mode.startswith("I"):
        values = np.asarray(image)[..., None]
        return values.astype(np.float32) / 65535 if (values % 257).any() else (values // 257).astype(np.uint8)
    mode = "L" if _is_gray(image) else "RGB"
    if image.has_transparency_data:
        # Dropping the alpha channel would turn a black drawing on a transparent background into a black square.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(mode)))


def describe_decoding_error(content: bytes, error: Exception) -> str:
    """Return the cause of `error`, which was raised while decoding `content`, for a message."""
    if not content:
        return "the file is empty"
    if isinstance(error, UnidentifiedImageError):
        return f"damaged header or unsupported format; it starts with {content[:24]!r}"
    return " ".join(str(error).split())[:200] or type(error).__name__


@contextmanager
def _open_image(content: bytes, format_version: int) -> Iterator[Image.Image]:
    """Open `content` with Pillow, whose limit for one PNG color profile is raised to its limit for all metadata."""
    chunk_limit = PngImagePlugin.MAX_TEXT_CHUNK
    if format_version > 1:
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK = chunk_limit


def _get_bit_depth(image: Image.Image) -> int:
    if image.mode == "F":
        return 32
    return 16 if image.mode.startswith("I") else 8


def _is_gray(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        colors = image.getpalette() or []
        return colors[0::3] == colors[1::3] == colors[2::3]
    return Image.getmodebase(image.mode) == "L"


def _read_plain_jpeg_header(content: bytes) -> Header | None:
    """Return the header of a small JPEG without tags, which simplejpeg decodes faster than Pillow opens it."""
    if not content.startswith(b"\xff\xd8") or _JPEG_TAGS.search(content):
        return None
    try:
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(content)
    except ValueError, KeyError:  # A damaged file, or an unsupported subsampling.
        return None
    is_plain = color_space in _JPEG_CHANNELS and height * width <= _LARGE_PHOTO_PIXELS
    return Header(_JPEG_CHANNELS[color_space], height, width) if is_plain else None
