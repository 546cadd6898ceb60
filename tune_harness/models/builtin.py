"""The built-in models. Each is sized for `image_size`, and accepts images of other sizes too."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import Field, validate_call
from torch import Tensor, nn
from torch.nn import functional

from tune_harness.models.autoencoder import VariationalAutoencoder
from tune_harness.models.shapes import conv_output_shape, same_padding
from tune_harness.space.section import NonNegative, NonNegativeInt, PositiveInt

ImageSize = PositiveInt | tuple[PositiveInt, PositiveInt]
Dropout = Annotated[NonNegative, Field(lt=1)]

# Larger images are reduced to this side first, which bounds a model's cost.
_MAX_FEATURE_SIDE = 48
_GRID_SIDE = 4


@validate_call
def mlp(
    num_classes: PositiveInt,
    in_channels: PositiveInt,
    image_size: ImageSize,
    width: PositiveInt = 256,
    depth: NonNegativeInt = 2,
    dropout: Dropout = 0.0,
) -> nn.Module:
    """Create a multilayer perceptron.

    Args:
        num_classes: The number of logits.
        in_channels: The number of image channels.
        image_size: The side of a square image, or its height and width.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers. 0 gives logistic regression.
        dropout: The dropout probability after each hidden layer.

    Returns:
        The model, whose last layer is named `head`.
    """
    grid = _reduce_size(_to_pair(image_size), _MAX_FEATURE_SIDE)
    features = in_channels * math.prod(grid)
    layers: list[nn.Module] = [_AdaptiveAveragePool(grid), nn.Flatten()]
    for _ in range(depth):
        layers += [nn.Linear(features, width), nn.ReLU(inplace=True), nn.Dropout(dropout)]
        features = width
    return _create_sequential(body=nn.Sequential(*layers), head=nn.Linear(features, num_classes))


@validate_call
def convnet(
    num_classes: PositiveInt,
    in_channels: PositiveInt,
    image_size: ImageSize,
    width: PositiveInt = 32,
    depth: PositiveInt = 3,
    dropout: Dropout = 0.1,
) -> nn.Module:
    """Create a network of blocks of convolution, max pooling, batch norm and ReLU.

    Args:
        num_classes: The number of logits.
        in_channels: The number of image channels.
        image_size: The side of a square image, or its height and width.
        width: The channels of the first block. They double in each block, up to 8 times `width`.
        depth: The number of blocks.
        dropout: The dropout probability before the head.

    Returns:
        The model, whose last layer is named `head`.
    """
    stem, channels, size = _create_stem(in_channels, _to_pair(image_size), width)
    blocks = []
    for index in range(depth):
        out_channels = width * 2 ** min(index, 3)
        is_pooled = max(size) > _GRID_SIDE
        # Pooling first leaves a quarter of the work to the norm and the ReLU.
        pool = nn.MaxPool2d(2, ceil_mode=True) if is_pooled else nn.Identity()
        convolution = _create_convolution(channels, out_channels, size)
        blocks.append(
            _create_sequential(
                conv=convolution, pool=pool, norm=nn.BatchNorm2d(out_channels), relu=nn.ReLU(inplace=True)
            )
        )
        channels = out_channels
        if is_pooled:
            size = _compute_half_size(size)
    return _create_classifier(stem, blocks, channels, _reduce_size(size, _GRID_SIDE), dropout, num_classes)


@validate_call
def resnet(
    num_classes: PositiveInt,
    in_channels: PositiveInt,
    image_size: ImageSize,
    width: PositiveInt = 16,
    depth: PositiveInt = 1,
    dropout: Dropout = 0.0,
) -> nn.Module:
    """Create a residual network of three stages, with 1, 2 and 4 times `width` channels.

    Args:
        num_classes: The number of logits.
        in_channels: The number of image channels.
        image_size: The side of a square image, or its height and width.
        width: The channels of the first stage.
        depth: The number of residual blocks in each stage. 3 gives ResNet-20.
        dropout: The dropout probability before the head.

    Returns:
        The model, whose last layer is named `head`.
    """
    stem, channels, size = _create_stem(in_channels, _to_pair(image_size), width)
    stem = stem or [_create_conv_block(channels, width, size)]
    channels = width
    blocks = []
    for stage in range(3):
        for index in range(depth):
            strided = stage > 0 and index == 0 and max(size) > _GRID_SIDE
            blocks.append(_Residual(channels, width * 2**stage, size, stride=2 if strided else 1))
            channels = width * 2**stage
            if strided:
                size = _compute_half_size(size)
    return _create_classifier(stem, blocks, channels, (1, 1), dropout, num_classes)


@validate_call
def conv4(
    num_classes: PositiveInt,
    in_channels: PositiveInt,
    image_size: ImageSize,
    width: PositiveInt = 64,
    strided: bool = False,
    dropout: Dropout = 0.0,
    pool_first: bool = False,
) -> nn.Module:
    """Create MAML's network of four blocks, each of which halves the image size.

    Args:
        num_classes: The number of logits.
        in_channels: The number of image channels.
        image_size: The side of a square image, or its height and width.
        width: The channels of each block.
        strided: Whether to use strided convolutions and a final average in place of max pooling.
        dropout: The dropout probability before the head.
        pool_first: Whether to pool before the norm, whose second derivative is much of MAML's cost.

    Returns:
        The model, whose last layer is named `head`.
    """
    channels = in_channels
    size = _to_pair(image_size)
    blocks = []
    for _ in range(4):
        convolution = _create_convolution(channels, width, size, stride=2 if strided else 1)
        window = tuple(min(2, side) for side in size)
        pool = nn.Identity() if strided else _FloorPool()
        norm = nn.BatchNorm2d(width)
        middle = {"pool": pool, "norm": norm} if pool_first else {"norm": norm, "pool": pool}
        blocks.append(_create_sequential(conv=convolution, **middle, relu=nn.ReLU(inplace=True)))
        channels = width
        size = _compute_half_size(size) if strided else conv_output_shape(size, window, stride=window)
    return _create_classifier([], blocks, width, (1, 1) if strided else size, dropout, num_classes)


@validate_call
def vae(
    in_channels: PositiveInt,
    image_size: ImageSize,
    width: PositiveInt = 16,
    hidden: PositiveInt = 256,
    latents: PositiveInt = 16,
) -> nn.Module:
    """Create a convolutional variational autoencoder.

    Args:
        in_channels: The number of image channels.
        image_size: The side of a square image, or its height and width.
        width: The channels of the first strided convolution.
        hidden: The number of units in the hidden layers of the encoder and the decoder.
        latents: The dimension of the latent space.

    Returns:
        The model, with the methods `loss` and `sample`.
    """
    return VariationalAutoencoder(in_channels, _to_pair(image_size), width, hidden, latents)


CLASSIFIERS: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "convnet": convnet, "resnet": resnet, "conv4": conv4}
BUILT_IN: dict[str, Callable[..., nn.Module]] = {**CLASSIFIERS, "vae": vae}


class _AdaptiveAveragePool(nn.AdaptiveAvgPool2d):
    """Adaptive average pooling that is skipped if the features already have the output size."""

    def __init__(self, grid: Sequence[int]) -> None:
        super().__init__((grid[0], grid[1]))

    def forward(self, features: Tensor) -> Tensor:
        return features if features.shape[-2:] == self.output_size else super().forward(features)


class _FloorPool(nn.Module):
    """2x2 max pooling that leaves a side of 1 as it is."""

    def forward(self, features: Tensor) -> Tensor:
        return functional.max_pool2d(features, [min(2, side) for side in features.shape[-2:]])


class _Residual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, size: Sequence[int], stride: int) -> None:
        super().__init__()
        self.first = _create_conv_block(in_channels, out_channels, size, stride)
        self.second = _create_sequential(
            conv=_create_convolution(out_channels, out_channels, size), norm=nn.BatchNorm2d(out_channels)
        )
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels or stride > 1:
            self.shortcut = _create_sequential(
                conv=nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), norm=nn.BatchNorm2d(out_channels)
            )

    def forward(self, features: Tensor) -> Tensor:
        return (self.second(self.first(features)) + self.shortcut(features)).relu_()


def _create_stem(channels: int, size: tuple[int, ...], width: int) -> tuple[list[nn.Module], int, tuple[int, ...]]:
    """Return strided layers that reduce an image to `_MAX_FEATURE_SIDE`, and their output channels and size."""
    layers = []
    while max(size) > _MAX_FEATURE_SIDE:
        layers.append(_create_conv_block(channels, width, size, stride=2))
        channels = width
        size = _compute_half_size(size)
    return layers, channels, size


def _create_classifier(
    stem: list[nn.Module], blocks: Sequence[nn.Module], channels: int, grid: Sequence[int], dropout: float, classes: int
) -> nn.Module:
    return _create_sequential(
        stem=nn.Sequential(*stem),
        blocks=nn.Sequential(*blocks),
        features=nn.Sequential(_AdaptiveAveragePool(grid), nn.Flatten(), nn.Dropout(dropout)),
        head=nn.Linear(channels * math.prod(grid), classes),
    )


def _create_conv_block(in_channels: int, out_channels: int, size: Sequence[int], stride: int = 1) -> nn.Module:
    convolution = _create_convolution(in_channels, out_channels, size, stride)
    return _create_sequential(conv=convolution, norm=nn.BatchNorm2d(out_channels), relu=nn.ReLU(inplace=True))


def _create_convolution(in_channels: int, out_channels: int, size: Sequence[int], stride: int = 1) -> nn.Module:
    height, width = same_padding(size, 3, stride)
    return nn.Conv2d(in_channels, out_channels, 3, stride, (height, width), bias=False)


def _create_sequential(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _to_pair(size: int | tuple[int, int]) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else size


def _compute_half_size(size: Sequence[int]) -> tuple[int, ...]:
    return conv_output_shape(size, 3, stride=2, padding=1)


def _reduce_size(size: Sequence[int], limit: int) -> tuple[int, ...]:
    """Divide each side by the smallest integer that brings it within `limit`."""
    return tuple(math.ceil(side / math.ceil(side / limit)) for side in size)
