"""A trained few-shot model outside the search."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tune_harness.errors import InputError
from tune_harness.tasks.adaptation import InnerLoop, enable_batch_statistics


class Preprocessor(nn.Module):
    """Inverts and normalizes images on the 0..1 scale, as in training."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Mapping[str, Any], invert: bool | str) -> None:
        super().__init__()
        self._should_invert = preprocessing["light_background"] if invert == "auto" else invert
        self._should_normalize = set(preprocessing["mean"]) != {0} or set(preprocessing["std"]) != {1}
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(preprocessing[name]).view(-1, 1, 1), persistent=False)

    def invert(self, images: Tensor) -> Tensor:
        return 1 - images if self._should_invert else images

    def normalize(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std if self._should_normalize else images

    def forward(self, images: Tensor) -> Tensor:
        return self.normalize(self.invert(images))


class Learner(nn.Module):
    """Takes (N, C, H, W) images on the 0..1 scale, not yet inverted, and gives logits."""

    support_images: Tensor | None

    def __init__(self, inner_loop: InnerLoop, preprocessor: Preprocessor, support_images: Tensor | None = None) -> None:
        super().__init__()
        self.model = inner_loop.model
        self.preparation = preprocessor
        self._inner_loop = inner_loop
        self.register_buffer("support_images", support_images, persistent=False)

    def adapt(self, images: Tensor, labels: Tensor, steps: int | None = None) -> Learner:
        """Train a copy of the model on a support set. This learner is not modified.

        Args:
            images: (N, C, H, W) floats on the 0..1 scale, not inverted.
            labels: The N class indices, from 0 to at most `ways - 1`.
            steps: The number of gradient steps, by default `eval_inner_steps`.

        Returns:
            A classifier for the classes in `labels`.

        Raises:
            InputError: `images` or `labels` has another shape, type or range.
        """
        labels = torch.as_tensor(labels, dtype=torch.int64, device=images.device)
        loop = self._inner_loop
        if images.ndim != 4 or labels.shape != images.shape[:1] or not len(labels):
            raise InputError(
                f"adapt takes (N, C, H, W) images and N labels, not {list(images.shape)} and {list(labels.shape)}."
            )
        if not images.is_floating_point():
            raise InputError(f"adapt takes images as floats on the 0..1 scale, not {images.dtype}.")
        if labels.min() < 0 or labels.max() >= loop.ways:
            raise InputError(
                f"adapt: labels must run from 0 to at most {loop.ways - 1}, not {labels.unique().tolist()}."
            )
        steps = loop.steps if steps is None else steps
        loop = replace(loop, model=deepcopy(self.model), ways=int(labels.max()) + 1, steps=steps)
        support = self.preparation(images)
        with torch.no_grad(), enable_batch_statistics(loop.model):
            for name, weight in loop.adapt_weights(support, labels).items():
                loop.model.get_parameter(name).copy_(weight)
        return Learner(loop, self.preparation, support).eval()

    def forward(self, images: Tensor) -> Tensor:
        batch = self.preparation(images)
        # The batch statistics of a few images are noisy, and those of a single image remove its signal.
        if self.support_images is not None and len(batch) < len(self.support_images):
            batch = torch.cat([batch, self.support_images])
        with enable_batch_statistics(self.model):
            return self._inner_loop.compute_logits({}, batch)[: len(images)]
