"""Freezing the parameter groups whose learning rate is 0, together with their running statistics."""

from collections.abc import Iterable

from torch import nn


def freeze_parameters(model: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    """Disable the gradients of the parameters in `names`, and return the norm layers to keep in evaluation mode."""
    frozen_ids = {id(model.get_parameter(name).requires_grad_(False)) for name in names}
    frozen_norms = []
    is_frozen = False
    for layer in model.modules():
        # A norm layer without parameters belongs to the layer before it.
        if parameters := list(layer.parameters(recurse=False)):
            is_frozen = all(id(parameter) in frozen_ids for parameter in parameters)
        if is_frozen and getattr(layer, "track_running_stats", False):
            frozen_norms.append(layer)
    return frozen_norms
