"""Gradient clipping by one norm over all parameters."""

from collections.abc import Iterable

import torch
from torch import Tensor


def clip_global_norm(parameters: Iterable[Tensor], clip_norm: float) -> Tensor:
    """Scale the gradients by `clip_norm / max(norm, clip_norm)`, and return their L2 norm before clipping.

    PyTorch's `clip_grad_norm_` adds 1e-6 to the norm, which also shrinks small gradients that are under the limit.

    Args:
        parameters: The tensors whose gradients are clipped in place. Those without a gradient are skipped.
        clip_norm: The maximum L2 norm over all gradients.
    """
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not gradients:
        return torch.zeros(())
    with torch.no_grad():
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        # Reading the norm can save a pass on the CPU, but would synchronize with a GPU.
        if not norm.is_cpu or norm.item() > clip_norm:
            torch._foreach_div_(gradients, (norm / clip_norm).clamp_(min=1))
    return norm
