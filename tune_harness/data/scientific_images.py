"""Decoding of the images that Pillow would reduce to 8 bits or to 3 channels.

tifffile and imagecodecs are imported only when such a file occurs.
"""

import io
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from tune_harness.data.limits import MAX_PIXELS
from tune_harness.data.metadata import Shape

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_COLOR_TYPE_OFFSET = 25
# The color channels of the PNG color types gray with alpha, RGB, and RGB with alpha.
_PNG_COLOR_CHANNELS = {4: 1, 2: 3, 6: 3}
# The values of the TIFF tags PhotometricInterpretation and ExtraSamples.
_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_ASSOCIATED_ALPHA = 1
_UNASSOCIATED_ALPHA = 2
_TIFF_COLOR_CHANNELS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3}


class SampleLayout(NamedTuple):
    color_channels: int
    max_value: int


@dataclass(frozen=True)
class TiffImage:
    """The first full-resolution page of a TIFF file."""

    page: Any
    has_extra_pages: bool

    @property
    def requires_tifffile(self) -> bool:
        """False for palette, CMYK and YCbCr images and for 8-bit gray or RGB, which Pillow reads without loss."""
        if self._color_channels is None:
            return False
        return self.bits > 8 or self.shape[0] != self._color_channels

    @property
    def shape(self) -> Shape:
        channels = self.page.samplesperpixel - self._has_alpha
        if self._orientation > 4:
            return channels, self.page.imagewidth, self.page.imagelength
        return channels, self.page.imagelength, self.page.imagewidth

    @property
    def bits(self) -> int:
        if self.page.dtype.kind not in "ub" or self.page.dtype.itemsize > 2:
            return 32
        return 8 * self.page.dtype.itemsize

    def decode(self) -> np.ndarray:
        """Return the upright pixels, with all bands except an alpha channel."""
        # The axes are: planar samples, depth, height, width, interleaved samples. One of the sample axes has length 1.
        samples = self.page.asarray(squeeze=False)[:, 0].transpose(1, 2, 0, 3)
        pixels = samples.reshape(*samples.shape[:2], -1)
        if self.bits < 32:
            max_value = 2**self.page.bitspersample - 1
            pixels = pixels.astype(np.float32) / max_value
            if self.page.photometric == _WHITE_IS_ZERO:
                pixels[..., 0] = 1 - pixels[..., 0]
            if self._has_alpha:
                pixels = _apply_white_background(pixels, self.page.extrasamples[0] == _ASSOCIATED_ALPHA)
            if self.bits == 8:
                pixels = np.rint(pixels * 255).astype(np.uint8)
        else:
            pixels = pixels.astype(np.float32)
        return _apply_orientation(pixels, self._orientation)

    @property
    def _color_channels(self) -> int | None:
        return _TIFF_COLOR_CHANNELS.get(self.page.photometric)

    @property
    def _has_alpha(self) -> bool:
        """Whether the only extra sample is an integer alpha channel. Any other extra sample is a band."""
        return self.bits < 32 and self.page.extrasamples in ((_ASSOCIATED_ALPHA,), (_UNASSOCIATED_ALPHA,))

    @property
    def _orientation(self) -> int:
        return int(self.page.tags.valueof("Orientation", 1))


def is_tiff(content: bytes) -> bool:
    return content.startswith(_TIFF_SIGNATURES)


def open_tiff(content: bytes) -> TiffImage:
    """Parse the pages of a TIFF file. Thumbnails, overviews and masks do not count as pages.

    Raises:
        DecompressionBombError: If the image has more values than an RGBA image of `MAX_PIXELS` pixels.
    """
    import tifffile

    file = tifffile.TiffFile(io.BytesIO(content))
    all_pages = (frame.aspage() for frame in file.pages)
    pages = (page for page in all_pages if not page.is_reduced and not page.is_mask)
    if (page := next(pages, None)) is None:
        raise ValueError("the TIFF file has no full-resolution page")
    if page.imagelength * page.imagewidth > MAX_PIXELS or page.size > 4 * MAX_PIXELS:
        raise Image.DecompressionBombError
    return TiffImage(page, page.imagedepth > 1 or next(pages, None) is not None)


def get_16_bit_layout(content: bytes, image: Image.Image) -> SampleLayout | None:
    """Return the layout of a multi-channel PNG or binary PPM with more than 8 bits, and None for any other image."""
    if image.format == "PNG" and content[_PNG_BIT_DEPTH_OFFSET] == 16:
        color_channels = _PNG_COLOR_CHANNELS.get(content[_PNG_COLOR_TYPE_OFFSET])
        return SampleLayout(color_channels, 65535) if color_channels else None
    if content.startswith(b"P6") and image.tile[0].codec_name == "ppm":  # type: ignore[attr-defined]
        _, max_value = image.tile[0].args  # type: ignore[attr-defined]
        return SampleLayout(3, max_value) if max_value > 255 else None
    return None


def decode_16_bit_image(content: bytes, image: Image.Image, layout: SampleLayout) -> np.ndarray:
    """Return the upright float32 pixels of an image for which `get_16_bit_layout` returned `layout`."""
    if image.format == "PPM":
        offset = image.tile[0].offset  # type: ignore[attr-defined]
        samples = np.frombuffer(content, ">u2", 3 * image.height * image.width, offset)
    else:
        import imagecodecs

        samples = imagecodecs.png_decode(content)
    pixels = samples.reshape(image.height, image.width, -1).astype(np.float32) / layout.max_value
    if pixels.shape[2] > layout.color_channels:
        pixels = _apply_white_background(pixels, is_premultiplied=False)
    exif = image.getexif() if b"eXIf" in content else Image.Image.getexif(image)
    return _apply_orientation(pixels, exif.get(ExifTags.Base.Orientation, 1))


def _apply_white_background(pixels: np.ndarray, is_premultiplied: bool) -> np.ndarray:
    colors = pixels[..., :-1]
    alpha = pixels[..., -1:]
    if not is_premultiplied:
        colors = colors * alpha
    return np.minimum(colors + (1 - alpha), 1)


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return the upright image for an EXIF `orientation` from 1 to 8."""
    if orientation > 4:
        pixels = pixels.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
