"""Generative models of images, such as a variational autoencoder."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from tune_harness.data import ImageData, SourceSplit
from tune_harness.errors import InputError
from tune_harness.seeds import EpochSeeds
from tune_harness.space.section import NonNegative, PositiveInt
from tune_harness.tasks.base import Context
from tune_harness.tasks.grid import SAMPLES_FILE, render_grid_png
from tune_harness.tasks.images import ImageTask, remove_normalization
from tune_harness.tasks.request import DataRequest
from tune_harness.training.layout import convert_layout
from tune_harness.training.protocols import Batch
from tune_harness.usercode import get_signature

_EVALUATION_BATCH_VALUES = 2**17


class Generate(ImageTask):
    """The model has `loss(images)` and `sample(count)`. Either also gets `labels` if its signature names them."""

    metrics: ClassVar = {"loss": "min", "reconstruction": "min", "kl": "min"}
    fast_paths = True

    def __init__(self, context: Context, kl_weight: NonNegative = 1.0, samples: PositiveInt = 64) -> None:
        super().__init__(context)
        self._kl_weight = kl_weight
        self._sample_count = samples
        if unused_keys := [key for key in ("label_smoothing", "compile") if getattr(context.config, key)]:
            raise InputError(f"{unused_keys[0]} would have no effect with task: generate.")
        if not context.data.values.unit_range:
            raise InputError("task: generate needs ordinary pixels (0..1 or 0..255), and the data holds other values.")

    @classmethod
    def open_data(cls, request: DataRequest) -> ImageData:
        return remove_normalization(request.images(labels=False))

    def steps_per_epoch(self) -> int:
        return self.context.split("train").steps(self.context.config.batch_size)

    def batches(self, seeds: EpochSeeds) -> Iterable[Batch]:
        config = self.context.config
        return self.context.split("train").train_batches(
            config.batch_size, config.data.augment, order_seed=seeds.order, augment_seed=seeds.augment, normalise=False
        )

    def get_example_batch(self) -> Batch:
        return next(next(iter(self.context.split("train").parts.values())).batches(8, normalise=False))

    def loss(self, model: Any, batch: Batch) -> Tensor:
        terms = self._compute_loss_terms(model, batch)
        return terms[0].add(terms[1], alpha=self._kl_weight) if len(terms) == 2 else terms[0]

    def evaluate(self, model: Any, split: str) -> Mapping[str, float]:
        parts = self.context.split(split).parts
        sums = {source: self._compute_loss_sums(model, part) for source, part in parts.items()}
        overall = torch.stack(list(sums.values())).sum(0) / sum(map(len, parts.values()))
        return self.merge_source_metrics(
            _create_metrics(overall), {name: _create_metrics(sums[name] / len(parts[name])) for name in parts}
        )

    def get_metric_modes(self) -> Mapping[str, str]:
        return self.merge_source_metrics(self.metrics, dict.fromkeys(self.context.data.selections["val"], self.metrics))

    def probe(self, model: Any) -> Tensor:
        if missing := [name for name in ("loss", "sample") if not callable(getattr(model, name, None))]:
            raise InputError(
                f"model: task: generate needs the methods loss(images) and sample(count), and this model lacks "
                f"{' and '.join(missing)}. The built-in one is 'vae'."
            )
        if _has_labels_parameter(model.loss) and any(
            (part.labels < 0).any() for parts in self.context.data.selections.values() for part in parts.values()
        ):
            raise InputError("model: its loss() takes labels, but not all images have one.")
        with torch.no_grad():
            self._sample(model, 2)
        return self.loss(model, self.get_example_batch())

    def artifacts(self, model: Any) -> Mapping[str, bytes]:
        return {SAMPLES_FILE: render_grid_png(self._sample(model, self._sample_count))}

    def _compute_loss_terms(self, model: Any, batch: Batch) -> list[Tensor]:
        """Return the batch's mean reconstruction loss and mean KL divergence, or its mean loss."""
        images, labels = batch
        # Only `forward` has its inputs converted, and `view` fails on the strides of a channels-last batch.
        images = convert_layout(images, torch.contiguous_format)
        result = model.loss(images, labels=labels) if _has_labels_parameter(model.loss) else model.loss(images)
        terms = list(result) if isinstance(result, tuple | list) else [result]
        if len(terms) not in (1, 2) or any(getattr(term, "shape", None) not in ((), labels.shape) for term in terms):
            raise InputError(
                "model: loss() must return a tensor, or the pair (reconstruction, kl), each with one value for each "
                "image or with their mean."
            )
        if len(terms) == 1 and self._kl_weight != 1:
            raise InputError("task.kl_weight would have no effect unless model.loss() returns (reconstruction, kl).")
        return [term.float().mean() for term in terms]

    def _compute_loss_sums(self, model: Any, part: SourceSplit) -> Tensor:
        # Not the trial's batch size, which would change the noise that each image gets.
        size = self.context.config.micro_batch_size or max(8, _EVALUATION_BATCH_VALUES // math.prod(part.shape))
        batches = part.batches(size, normalise=False)
        sums = [torch.stack(self._compute_loss_terms(model, batch)).double() * len(batch[0]) for batch in batches]
        return torch.stack(sums).sum(0)

    def _sample(self, model: Any, count: int) -> Tensor:
        labels = torch.arange(count, device=self.context.device) % max(1, len(self.context.data.classes))
        images = model.sample(count, labels=labels) if _has_labels_parameter(model.sample) else model.sample(count)
        if not isinstance(images, Tensor) or images.ndim != 4 or len(images) != count:
            found = list(images.shape) if isinstance(images, Tensor) else type(images).__name__
            raise InputError(f"model: sample({count}) must return a tensor of shape ({count}, C, H, W), not {found}.")
        return images


def _has_labels_parameter(method: Callable[..., Any]) -> bool:
    return _has_labels_in_signature(getattr(method, "__func__", method))


@cache
def _has_labels_in_signature(function: Callable[..., Any]) -> bool:
    return "labels" in get_signature(function).parameters


def _create_metrics(means: Tensor) -> dict[str, float]:
    terms = dict(zip(("reconstruction", "kl"), means.tolist(), strict=True)) if len(means) == 2 else {}
    return {"loss": means.sum().item(), **terms}
