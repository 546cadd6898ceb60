"""A model whose epoch of one batch takes a set time and next to no CPU."""

import time

from torch import Tensor, nn

PROBE_BATCH_SIZE = 8
"""The harness probes a model on this many samples, which is not a training step."""


class Sleeper(nn.Linear):
    def __init__(self, num_classes: int, seconds: float) -> None:
        super().__init__(64, num_classes)
        self.seconds = seconds

    def forward(self, images: Tensor) -> Tensor:
        if self.training and len(images) > PROBE_BATCH_SIZE:
            time.sleep(self.seconds)
        return super().forward(images.flatten(1))
