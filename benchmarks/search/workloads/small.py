"""A convnet so small that hundreds of its curves can be recorded on a CPU."""

from itertools import pairwise

from torch import nn


def convnet(num_classes: int, in_channels: int, image_size: int, norm: bool = True) -> nn.Module:
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise([in_channels, 16, 32, 64]):
        layers += [nn.Conv2d(input_width, output_width, 3, padding=1, bias=not norm), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(output_width) if norm else nn.Identity(), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * (image_size // 8) ** 2, num_classes))
