"""Initial weights for convolutions and linear layers. Their biases become zero, and other layers are unchanged."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tune_harness.space.schema import InitSpec

Modules = nn.Module | Iterable[nn.Module]
Initializer = Callable[[Tensor], Tensor]

_LAYER_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def init_normal(modules: Modules, std: float = 0.02) -> None:
    """Draw the weights from a normal distribution with mean 0.

    Args:
        modules: A module or several, whose convolutions and linear layers are initialized.
        std: The standard deviation.
    """
    _initialize_layers(_find_layers(modules), partial(nn.init.normal_, std=std))


def init_xavier(modules: Modules) -> None:
    """Draw the weights from a normal distribution with mean 0 and variance `2 / (fan_in + fan_out)`.

    Args:
        modules: A module or several, whose convolutions and linear layers are initialized.
    """
    _initialize_layers(_find_layers(modules), nn.init.xavier_normal_)


def init_kaiming(modules: Modules) -> None:
    """Draw the weights from a normal distribution with mean 0 and variance `2 / fan_in`.

    Args:
        modules: A module or several, whose convolutions and linear layers are initialized.
    """
    _initialize_layers(_find_layers(modules), nn.init.kaiming_normal_)


def apply_init(model: nn.Module, spec: InitSpec, loaded_names: Collection[str] = ()) -> None:
    """Initialize `model` as `spec` says, except for the layers that have a parameter in `loaded_names`."""
    if spec.name == "default":
        return
    initializers: dict[str, Initializer] = {
        "normal": partial(nn.init.normal_, std=spec.std),
        "xavier": nn.init.xavier_normal_,
        "kaiming": nn.init.kaiming_normal_,
    }
    loaded = {parameter for name, parameter in model.named_parameters() if name in loaded_names}
    layers = [layer for layer in _find_layers(model) if loaded.isdisjoint(layer.parameters())]
    _initialize_layers(layers, initializers[spec.name])


def _find_layers(modules: Modules) -> list[nn.Module]:
    root = modules if isinstance(modules, nn.Module) else nn.ModuleList(modules)
    return [layer for layer in root.modules() if isinstance(layer, _LAYER_TYPES)]


@torch.no_grad()
def _initialize_layers(layers: Iterable[Any], initializer: Initializer) -> None:
    for layer in layers:
        if nn.utils.parametrize.is_parametrized(layer, "weight"):
            # Such a weight is computed on each access, so only an assignment reaches the trained parameters.
            layer.weight = initializer(torch.empty_like(layer.weight))
        else:
            initializer(layer.weight)
        if layer.bias is not None:
            layer.bias.zero_()
