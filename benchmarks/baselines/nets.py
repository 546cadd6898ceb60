"""The models of the sweep, in plain PyTorch. The harness and its baselines train the same ones."""

import os
import time
from itertools import pairwise
from pathlib import Path

from torch import Tensor, nn

PROBE_BATCH_SIZE = 8
"""The harness probes a model on this many samples, which is not a training step."""


def convnet(num_classes: int = 10) -> nn.Module:
    """For 1x28x28 images. Its arithmetic dominates the time."""
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise([1, 16, 32, 64]):
        layers += [
            nn.Conv2d(input_width, output_width, 3, padding=1, bias=False),
            nn.BatchNorm2d(output_width),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 3 * 3, num_classes))


def mlp(num_classes: int = 10) -> nn.Module:
    """For 1x28x28 images. So cheap that the tuner's overhead dominates."""
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, num_classes))


def timed_mlp(num_classes: int = 10) -> nn.Module:
    """The MLP, but it records the time of each training step in the file that `STEP_TIMES` names."""

    def record_time(model: nn.Module, inputs: tuple[Tensor]) -> None:
        if model.training and len(inputs[0]) > PROBE_BATCH_SIZE:
            with Path(os.environ["STEP_TIMES"]).open("a") as file:
                print(time.time(), file=file)

    model = mlp(num_classes)
    model.register_forward_pre_hook(record_time)
    return model


def resnet18(num_classes: int = 10) -> nn.Module:
    """torchvision's, for 1x32x32 images. A checkpoint with momentum has 90 MB."""
    from torchvision import models

    model = models.resnet18(num_classes=num_classes)
    model.conv1 = nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
    return model
