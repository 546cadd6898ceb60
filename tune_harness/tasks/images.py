"""The base class of the tasks on images."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tune_harness.data import ImageData
from tune_harness.tasks.base import Task

_EVALUATION_VALUE_COUNTS = {"cpu": 2**17, "cuda": 2**22}


class ImageTask(Task):
    def model_hints(self) -> Mapping[str, Any]:
        data = self.context.data
        channels, height, width = data.shape
        size = height if height == width else (height, width)
        return {"num_classes": len(data.classes), "in_channels": channels, "image_size": size}

    @staticmethod
    def merge_source_metrics[Value](
        overall: Mapping[str, Value], by_source: Mapping[str, Mapping[str, Value]]
    ) -> dict[str, Value]:
        """Return the `overall` metrics, and for joined sources those of each source under the name `metric/source`."""
        merged = dict(overall)
        if len(by_source) > 1:
            for source, metrics in by_source.items():
                merged |= {f"{name}/{source}": value for name, value in metrics.items()}
        return merged

    def get_evaluation_batch_size(self) -> int:
        """Return a batch size that exceeds that of training only for small images, so that it fits in memory."""
        config = self.context.config
        image_count = _EVALUATION_VALUE_COUNTS[self.context.device.type] // math.prod(self.context.data.shape)
        return config.micro_batch_size or max(config.batch_size, min(1024, image_count))


def remove_normalization(images: ImageData) -> ImageData:
    """Return `images` without normalization. An export records the same preprocessing."""
    channels = images.shape[0]
    return replace(images, normalization=((0.0,) * channels, (1.0,) * channels))
