"""Resampling position embeddings to a model's image size, with the functions of the model's own library."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, nn

from tune_harness.errors import InputError

_POSITION_KEY = re.compile(r"pos_emb|position_bias|rel_pos|attention_bias")

StateDict = dict[str, Tensor]


def resample_position_embeddings(model: nn.Module, state: Mapping[str, Tensor]) -> StateDict:
    """Resample the position embeddings and relative position tables that don't fit a timm or torchvision model.

    Args:
        model: The model to load into. The library's model may be a submodule of it.
        state: The tensors to load, by the model's keys.

    Returns:
        The resampled tensors only.

    Raises:
        InputError: The library can't resample one of them.
    """
    model_state = model.state_dict()
    pending = {key for key in state if _POSITION_KEY.search(key) and state[key].shape != model_state[key].shape}
    resampled = {}
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        keys = sorted(key for key in pending if key.startswith(prefix))
        if not keys or (resample := _find_resampler(module)) is None:
            continue
        pending.difference_update(keys)
        try:
            result = resample({key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)})
        except Exception:  # The libraries fail in various ways on a grid that they don't support.
            result = {}
        for key in keys:
            tensor = result.get(key.removeprefix(prefix))
            if tensor is None or tensor.shape != model_state[key].shape:
                raise InputError(
                    f"model.weights: '{key}' has the shape {list(state[key].shape)}, and can't be resampled to the "
                    f"model's {list(model_state[key].shape)}. Set data.size to the size that the weights were "
                    "trained at."
                )
            resampled[key] = tensor
    return resampled


def _find_resampler(module: nn.Module) -> Callable[[StateDict], StateDict] | None:
    library_classes = [cls for cls in type(module).__mro__ if cls.__module__.startswith(("timm.", "torchvision."))]
    for cls in library_classes:
        source = sys.modules[cls.__module__]
        if cls.__name__ == "VisionTransformer" and hasattr(source, "interpolate_embeddings"):
            return partial(source.interpolate_embeddings, module.image_size, module.patch_size)
        if hasattr(cls, "forward_features") and hasattr(source, "checkpoint_filter_fn"):
            return partial(source.checkpoint_filter_fn, model=module)
    return None
