"""Which parameters weight decay applies to."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import Tensor, nn

_NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def find_decayed_names(model: nn.Module) -> set[str]:
    """Return the names of the parameters of `model` that get weight decay.

    Excluded are biases, vectors, norm layers, and what the model or one of its submodules lists in timm's methods:
    `no_weight_decay()` has names or patterns of parameters or submodules, and `no_weight_decay_keywords()` substrings.
    """
    excluded: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, _NORM_LAYERS):
            excluded.update(module.parameters())
        patterns = [f"*{keyword}*" for keyword in _get_listed_names(module, "no_weight_decay_keywords")]
        for name in _get_listed_names(module, "no_weight_decay"):
            patterns += [name, f"{name}.*"]
        if patterns:
            for name, parameter in module.named_parameters(remove_duplicate=False):
                if any(fnmatchcase(name, pattern) for pattern in patterns):
                    excluded.add(parameter)
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim > 1 and parameter not in excluded and not name.endswith("bias")
    }


def _get_listed_names(module: nn.Module, method_name: str) -> Iterable[str]:
    method = getattr(module, method_name, None)
    if callable(method):
        return method() or ()
    return ()
