"""Samples of a generative model as one image."""

import math

import imageio.v3 as iio
import torch
from torch import Tensor
from torch.nn import functional

SAMPLES_FILE = "samples.png"
"""The grid's name in a checkpoint."""

_MIN_CELL_SIDE = 48


def render_grid_png(images: Tensor) -> bytes:
    """Render (N, C, H, W) images on the 0..1 scale in rows. Small ones are enlarged by repeating their pixels."""
    count, channels, height, width = images.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    zoom = math.ceil(_MIN_CELL_SIDE / max(height, width))
    images = images.float().cpu() if channels == 3 else images.float().cpu().mean(1, keepdim=True)
    cells = images.nan_to_num().clamp(0, 1).mul(255).round().to(torch.uint8)
    cells = cells.repeat_interleave(zoom, dim=2).repeat_interleave(zoom, dim=3)
    cells = functional.pad(cells, (1, 1, 1, 1, 0, 0, 0, rows * columns - count), value=128)
    grid = cells.unflatten(0, (rows, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).squeeze(2)
    return iio.imwrite("<bytes>", grid.numpy(), extension=".png", compress_level=1)
