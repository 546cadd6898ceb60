"""Image classification."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tune_harness.data import SourceSplit
from tune_harness.errors import InputError
from tune_harness.models import get_logits
from tune_harness.seeds import EpochSeeds
from tune_harness.tasks.base import Card
from tune_harness.tasks.images import ImageTask
from tune_harness.training import AverageMeter, smoothed_cross_entropy
from tune_harness.training.protocols import Batch


class Classify(ImageTask):
    metrics: ClassVar = {"accuracy": "max", "loss": "min", "balanced_accuracy": "max", "macro_f1": "max"}
    fast_paths = True
    _last_predictions: tuple[Tensor, Tensor] | None = None

    def steps_per_epoch(self) -> int:
        return self.context.split("train").steps(self.context.config.batch_size)

    def batches(self, seeds: EpochSeeds) -> Iterable[Batch]:
        config = self.context.config
        return self.context.split("train").train_batches(
            config.batch_size, config.data.augment, order_seed=seeds.order, augment_seed=seeds.augment
        )

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return smoothed_cross_entropy(*self.compute_loss_inputs(model, batch), self.context.config.label_smoothing)

    def compute_loss_inputs(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        images, labels = batch
        logits = get_logits(model(images))
        if logits.ndim == 1:  # The model's squeeze() has removed the dimension of a batch of one.
            logits = logits.unsqueeze(0)
        return logits, labels

    def evaluate(self, model: Any, split: str) -> Mapping[str, float]:
        parts = self.context.split(split).parts
        results = {name: self._predict(model, part) for name, part in parts.items()}
        losses, labels, predictions = zip(*results.values(), strict=True)
        overall = AverageMeter()
        for loss in losses:
            overall.update_sum(loss.sum, loss.count)
        self._last_predictions = torch.cat(labels), torch.cat(predictions)
        metrics = self._compute_metrics(overall, *self._last_predictions)
        if len(parts) == 1:
            return metrics
        return self.merge_source_metrics(
            metrics, {name: self._compute_metrics(*result) for name, result in results.items()}
        )

    def artifacts(self, model: Any) -> Mapping[str, bytes]:
        """Return the last validation's confusion matrix, as `[label, prediction, count]` for each nonzero cell."""
        if self._last_predictions is None:
            return {}
        class_count = len(self.context.data.classes)
        labels, predictions = self._last_predictions
        cells, counts = (labels * class_count + predictions).unique(return_counts=True)
        rows = torch.stack([cells // class_count, cells % class_count, counts], 1)
        return {"confusion.json": json.dumps(rows.tolist()).encode()}

    def get_metric_modes(self) -> Mapping[str, str]:
        return self.merge_source_metrics(self.metrics, dict.fromkeys(self.context.data.selections["val"], self.metrics))

    def get_example_batch(self) -> Batch:
        return self._get_example_batches()[0]

    def probe(self, model: Any) -> Tensor:
        class_count = len(self.context.data.classes)
        for images, _ in self._get_example_batches():
            logits = _compute_logits(model, images)
            if logits.shape != (len(images), class_count):
                raise InputError(
                    f"model: for {len(images)} images it gives an output of shape {list(logits.shape)}, but the data "
                    f"has {class_count} classes. Let it take num_classes, or set that in model.args."
                )
        return logits

    @classmethod
    def traceable(cls, model: nn.Module, card: Card) -> tuple[nn.Module, Tensor]:
        return NormalizingClassifier(model, card["preprocessing"]), torch.rand(2, *card["input_shape"])

    def _get_example_batches(self) -> list[Batch]:
        """Return one batch from each source, because their image sizes may differ."""
        size = min(8, max(2, self.context.config.micro_batch_size or self.context.config.batch_size))
        return [next(part.batches(size)) for part in self.context.split("train").parts.values()]

    def _predict(self, model: Any, part: SourceSplit) -> tuple[AverageMeter, Tensor, Tensor]:
        """Return the mean loss, the labels and the predicted classes."""
        loss = AverageMeter()
        labels = []
        predictions = []
        for images, targets in part.batches(self.get_evaluation_batch_size()):
            logits = _compute_logits(model, images)
            loss.update(smoothed_cross_entropy(logits.double(), targets), len(targets))
            labels.append(targets)
            predictions.append(logits.argmax(1))
        return loss, torch.cat(labels).cpu(), torch.cat(predictions).cpu()

    def _compute_metrics(self, loss: AverageMeter, labels: Tensor, predictions: Tensor) -> dict[str, float]:
        class_count = len(self.context.data.classes)
        actual = torch.bincount(labels, minlength=class_count).double()
        predicted = torch.bincount(predictions, minlength=class_count).double()
        correct = torch.bincount(labels[labels == predictions], minlength=class_count).double()
        # A class that is absent gives 0 / 0, which the means skip.
        return {
            "accuracy": correct.sum().item() / len(labels),
            "loss": float(loss.average),
            "balanced_accuracy": (correct / actual).nanmean().item(),
            "macro_f1": (2 * correct / (actual + predicted)).nanmean().item(),
        }


def _compute_logits(model: Any, images: Tensor) -> Tensor:
    """Return the logits for `images`. A single image is passed twice, so that squeeze() keeps the batch dimension."""
    if len(images) == 1:
        return get_logits(model(torch.cat([images, images])))[:1]
    return get_logits(model(images))


class NormalizingClassifier(nn.Module):
    """Normalizes images on the 0..1 scale, and returns the logits of `model` for them."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, preprocessing: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(preprocessing[name]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return get_logits(self.model((images - self.mean) / self.std))
