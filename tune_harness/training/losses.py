"""A classifier's loss and accuracy."""

import torch
from torch import Tensor
from torch.nn import functional


def smoothed_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the mean cross-entropy against the target `(1 - smoothing) * onehot + smoothing / classes`.

    Args:
        logits: Of shape (samples, classes).
        labels: The class index of each sample.
        smoothing: The fraction of the target that is spread over all classes.
    """
    if not smoothing or logits.ndim != 2:
        return functional.cross_entropy(logits, labels, label_smoothing=smoothing)
    # PyTorch's own smoothing takes three times the operations, which is a sixth of a small model's step.
    sample_count, class_count = logits.shape
    dtype = torch.promote_types(logits.dtype, torch.float32)
    base_probability = smoothing / class_count
    weights = torch.full(logits.shape, -base_probability / sample_count, dtype=dtype, device=logits.device)
    weights = weights.scatter(1, labels[:, None], -(1 - smoothing + base_probability) / sample_count)
    return (functional.log_softmax(logits, 1, dtype=dtype) * weights).sum()


def topk_accuracy(logits: Tensor, labels: Tensor, k: int = 1) -> Tensor:
    """Return the fraction of samples whose label is among the `k` highest logits.

    Args:
        logits: Of shape (samples, classes).
        labels: The class index of each sample.
        k: The number of predictions that count for each sample.
    """
    top_classes = logits.topk(min(k, logits.shape[-1])).indices
    return (top_classes == labels.unsqueeze(-1)).any(-1).double().mean()
