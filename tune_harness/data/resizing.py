"""Resizing, cropping and type conversion of one (height, width, channels) image: uint8, or float32 in 0..1."""

import numpy as np
from PIL import Image

from tune_harness.data.metadata import Shape, Size

_LUMA = np.array([[0.299], [0.587], [0.114]], dtype=np.float32)


def compute_stored_sizes(sizes: np.ndarray | Size, shape: Shape, max_side_ratio: int) -> np.ndarray:
    """Return the size of each image after it is scaled to cover `shape`, as by torchvision's `Resize`.

    Args:
        sizes: The heights and widths of the images, as (..., 2).
        shape: The input shape.
        max_side_ratio: The upper bound of each side, as a multiple of that side of `shape`.
    """
    sizes = np.asarray(sizes, dtype=np.int64)
    input_size = np.array(shape[1:])
    return np.clip(sizes * input_size[::-1] // sizes[..., ::-1], input_size, max_side_ratio * input_size)


def resize_to_cover(pixels: np.ndarray, shape: Shape, stored_size: Size) -> np.ndarray:
    """Scale `pixels` until they cover `shape`, keep the center of `stored_size`, and convert the channels."""
    channels, height, width = shape
    row_count, column_count = pixels.shape[:2]
    if (row_count, column_count) != stored_size:
        top, bottom = _compute_interval(row_count, row_count * width // column_count, stored_size[0], height)
        left, right = _compute_interval(column_count, column_count * height // row_count, stored_size[1], width)
        is_rgb = pixels.shape[2] == 3 and pixels.dtype == np.uint8
        planes = [pixels] if is_rgb else list(pixels.transpose(2, 0, 1))
        box = left, top, right, bottom
        scaled = [Image.fromarray(plane).resize(stored_size[::-1], Image.Resampling.BILINEAR, box) for plane in planes]
        pixels = np.dstack([np.asarray(plane) for plane in scaled])
    if pixels.shape[2] == channels:
        return pixels
    if pixels.shape[2] == 1:
        return pixels.repeat(channels, axis=2)
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    return pixels @ _LUMA


def resize_and_crop(
    pixels: np.ndarray, shape: Shape, max_side_ratio: int = 1, origin: Size | None = None
) -> np.ndarray:
    """Scale `pixels` until they cover `shape`, and crop them to it.

    Without `origin` this equals torchvision's `Resize` and `CenterCrop`. Otherwise `origin` is the top and the left
    of the crop in the image as it would be stored with `max_side_ratio`.
    """
    if pixels.shape[:2] == shape[1:]:
        return resize_to_cover(pixels, shape, shape[1:])
    height, width = compute_stored_sizes(pixels.shape[:2], shape, max_side_ratio).tolist()
    return crop_image(resize_to_cover(pixels, shape, (height, width)), shape, origin)


def crop_image(pixels: np.ndarray, shape: Shape, origin: Size | None = None) -> np.ndarray:
    """Return the view of `pixels` with the size of `shape` at `origin`, or at the center."""
    _, height, width = shape
    max_top = pixels.shape[0] - height
    max_left = pixels.shape[1] - width
    top, left = origin or (round(max_top / 2), round(max_left / 2))
    return pixels[min(top, max_top) :, min(left, max_left) :][:height, :width]


def convert_dtype(pixels: np.ndarray, dtype: type[np.generic]) -> np.ndarray:
    """Convert between uint8 and float32 on the 0..1 scale."""
    if pixels.dtype == dtype:
        return pixels
    if dtype == np.uint8:
        return np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    return pixels.astype(np.float32) / 255


def _compute_interval(length: int, scaled_length: int, stored_length: int, input_length: int) -> tuple[float, float]:
    """Return the stored interval of one axis, in the original pixels. It preserves the center crop's position."""
    scaled_length = max(scaled_length, stored_length)
    start = round((scaled_length - input_length) / 2) - round((stored_length - input_length) / 2)
    return start * length / scaled_length, (start + stored_length) * length / scaled_length
