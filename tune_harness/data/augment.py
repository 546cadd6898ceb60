"""Batched augmentation with independent parameters for each image. Images are (N, H, W, C), uint8 or float."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tune_harness.data.readers import upload
from tune_harness.space.data import Augment

_MAX_ASPECT_RATIO_CHANGE = 4 / 3


@dataclass(frozen=True)
class AugmentationParams:
    """The random parameters for a sequence of images. A field is None if its augmentation is disabled."""

    crop_boxes: Tensor | None = None
    """The resized crop: its fractions of the width and the height, and its center in -1..1."""
    flips: Tensor | None = None
    crop_offsets: Tensor | None = None
    """The top and the left of the crop in the padded image."""
    cutout_offsets: Tensor | None = None
    """The top and the left of the cutout, which may extend beyond the image."""

    def map(self, transform: Callable[[Tensor], Tensor]) -> AugmentationParams:
        """Return a copy with `transform` applied to each tensor."""
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        return AugmentationParams(**{name: transform(tensor) for name, tensor in tensors.items() if tensor is not None})


def augment_images(images: Tensor, augment: Augment, generator: torch.Generator) -> Tensor:
    """Augment a batch of images.

    Args:
        images: (N, C, H, W), on the 0..1 scale. They are not modified.
        augment: The augmentations to apply.
        generator: A CPU generator, whatever the device of `images`.

    Returns:
        The augmented images, with the same shape and device.
    """
    count, _, height, width = images.shape
    params = sample_augmentation_params(count, height, width, augment, generator)
    params = params.map(lambda tensor: upload(tensor, images.device))
    return apply_augmentation(images.permute(0, 2, 3, 1), augment, params).permute(0, 3, 1, 2)


def sample_augmentation_params(
    count: int, height: int, width: int, augment: Augment, generator: torch.Generator
) -> AugmentationParams:
    """Sample the parameters for `count` images of the size `height` x `width`."""

    def sample_integers(end: int, *shape: int) -> Tensor:
        return torch.randint(end, (count, *shape), generator=generator)

    tensors = {}
    if augment.resized_crop < 1:
        area, aspect_ratio, x, y = torch.rand(4, count, generator=generator)
        area = augment.resized_crop + (1 - augment.resized_crop) * area
        # A large area restricts the aspect ratio, because the crop must lie inside the image.
        aspect_ratio = (1 / area).clamp(max=_MAX_ASPECT_RATIO_CHANGE) ** (2 * aspect_ratio - 1)
        box_width = (area * aspect_ratio).sqrt()
        box_height = (area / aspect_ratio).sqrt()
        tensors["crop_boxes"] = torch.stack(
            [box_width, box_height, (1 - box_width) * (2 * x - 1), (1 - box_height) * (2 * y - 1)], dim=1
        )
    if augment.flip:
        tensors["flips"] = sample_integers(2).bool()
    if augment.crop:
        tensors["crop_offsets"] = sample_integers(2 * augment.crop + 1, 2)
    if augment.cutout:
        centers = torch.stack([sample_integers(height), sample_integers(width)], dim=1)
        tensors["cutout_offsets"] = centers - augment.cutout // 2
    return AugmentationParams(**tensors)


def sample_crop_origins(
    params: AugmentationParams, margins: np.ndarray, augment: Augment, generator: torch.Generator
) -> tuple[AugmentationParams, np.ndarray | None]:
    """Distribute the random crops uniformly over images that exceed the input size by `margins`.

    A reader crops each image to the input size at its origin, and `apply_augmentation` does the rest. So a chunk is
    one dense tensor, and no pixel outside the crop is copied.

    Returns:
        The parameters relative to the origins, and the origins. Those are None if no random crop is enabled.
    """
    if params.crop_boxes is None and params.crop_offsets is None:
        return params, None
    max_origins = torch.from_numpy(margins).long()
    quantiles = torch.rand(max_origins.shape, generator=generator, dtype=torch.float64)
    if params.crop_boxes is not None:
        # The origin and the box move by the same quantile of their ranges, so their sum is uniform in the image.
        box_sizes = params.crop_boxes[:, :2]
        centers = (1 - box_sizes) * (2 * quantiles.flip(1).float() - 1)
        origins = (quantiles * (max_origins + 1)).long()
        return replace(params, crop_boxes=torch.cat([box_sizes, centers], dim=1)), origins.numpy()
    # The offset in the padded image is the origin plus a shift, which is nonzero only where padding is visible.
    offsets = (quantiles * (max_origins + 2 * augment.crop + 1)).long()
    origins = (offsets - augment.crop).clamp(min=0).minimum(max_origins)
    params = replace(params, crop_offsets=offsets - origins)
    if params.flips is not None:
        origins[:, 1] = torch.where(params.flips, max_origins[:, 1] - origins[:, 1], origins[:, 1])
    return params, origins.numpy()


def apply_augmentation(images: Tensor, augment: Augment, params: AugmentationParams) -> Tensor:
    """Apply the resized crop, the flip, the crop and the cutout, in that order, without modifying `images`.

    Padding and cutouts are 0.
    """
    # A GPU needs few kernels and no synchronization. A CPU is several times faster when it copies entire images.
    flip = flip_by_copying if images.is_cpu else flip_by_masking
    crop = crop_by_shifting if images.is_cpu else crop_by_indexing
    if params.crop_boxes is not None:
        images = _resize_boxes(images, params.crop_boxes)
    if params.flips is not None:
        images = flip(images, params.flips)
    if params.crop_offsets is not None:
        images = crop(images, params.crop_offsets, augment.crop)
    if params.cutout_offsets is not None:
        images = _apply_cutout(images, params.cutout_offsets, augment.cutout)
    return images


def flip_by_masking(images: Tensor, flips: Tensor) -> Tensor:
    """Mirror the images where `flips` is true, without synchronizing with the device."""
    return torch.where(flips[:, None, None, None], images.flip(2), images)


def flip_by_copying(images: Tensor, flips: Tensor) -> Tensor:
    """Mirror the images where `flips` is true, and copy the others as contiguous blocks."""
    candidates = torch.cat([images, images.index_select(0, flips.nonzero()[:, 0]).flip(2)])
    indices = torch.where(flips, flips.cumsum(0) + (len(images) - 1), torch.arange(len(images)))
    return candidates.index_select(0, indices)


def crop_by_shifting(images: Tensor, offsets: Tensor, padding: int) -> Tensor:
    """Pad and crop by copying one range of each flattened image and zeroing the columns that wrapped around."""
    count, height, width, channels = images.shape
    value_count = height * width * channels
    flat_padding = padding * (width + 1) * channels
    padded = F.pad(images.reshape(count, value_count), (flat_padding, flat_padding))
    tops, lefts = offsets.unbind(1)
    starts = torch.arange(0, padded.numel(), value_count + 2 * flat_padding).add_(tops, alpha=width * channels)
    shifted = padded.view(-1).unfold(0, value_count, 1).index_select(0, starts.add_(lefts, alpha=channels))
    return shifted.mul_(_compute_column_masks(height, width, channels, padding).index_select(0, lefts)).view(
        images.shape
    )


def crop_by_indexing(images: Tensor, offsets: Tensor, padding: int) -> Tensor:
    """Pad and crop with one indexing kernel."""
    count, height, width, _ = images.shape
    padded = F.pad(images, (0, 0, padding, padding, padding, padding))
    windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    return windows[torch.arange(count, device=images.device), offsets[:, 0], offsets[:, 1]].contiguous()


def _compute_column_masks(height: int, width: int, channels: int, padding: int) -> Tensor:
    """Return, for each left offset of a crop, a flattened image that is 0 in the padding's columns and 1 elsewhere."""
    padded_row = np.zeros((width + 2 * padding) * channels, np.uint8)
    padded_row[padding * channels : -padding * channels] = 1
    rows = np.ndarray((2 * padding + 1, height, width * channels), np.uint8, padded_row, strides=(channels, 0, 1))
    return torch.from_numpy(rows.copy()).flatten(1)


def _resize_boxes(images: Tensor, boxes: Tensor) -> Tensor:
    _, height, width, _ = images.shape
    x, y = ((2 * torch.arange(side, device=images.device) + 1) / side - 1 for side in (width, height))
    x = x * boxes[:, 0:1] + boxes[:, 2:3]
    y = y * boxes[:, 1:2] + boxes[:, 3:4]
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
    resized = F.grid_sample(images.permute(0, 3, 1, 2).float(), grid, padding_mode="border", align_corners=False)
    if not images.is_floating_point():
        resized.round_()
    return resized.permute(0, 2, 3, 1).to(images.dtype).contiguous()


def _apply_cutout(images: Tensor, offsets: Tensor, side: int) -> Tensor:
    count, height, width, channels = images.shape
    y = torch.arange(height, device=images.device) - offsets[:, :1]
    x = torch.arange(width * channels, device=images.device) - offsets[:, 1:] * channels
    # The masks are bytes, because the CPU kernels for booleans are not vectorized.
    row_mask = ((y < 0) | (y >= side)).byte()
    column_mask = ((x < 0) | (x >= side * channels)).byte()
    return images * (row_mask[:, :, None] | column_mask[:, None, :]).view(count, height, width, channels)
