"""Built-in, torchvision, timm and user-defined models, with their initial weights and parameter groups."""

from tune_harness.models.builtin import BUILT_IN, conv4, convnet, mlp, resnet, vae
from tune_harness.models.factory import ModelInputSpec
from tune_harness.models.groups import assign_parameter_groups
from tune_harness.models.head import find_head, get_logits
from tune_harness.models.initial_weights import LoadReport
from tune_harness.models.shapes import conv_output_shape, same_padding
from tune_harness.models.source import ModelSource, is_library_model, resolve_model

__all__ = [
    "BUILT_IN",
    "LoadReport",
    "ModelInputSpec",
    "ModelSource",
    "assign_parameter_groups",
    "conv4",
    "conv_output_shape",
    "convnet",
    "find_head",
    "get_logits",
    "is_library_model",
    "mlp",
    "resnet",
    "resolve_model",
    "same_padding",
    "vae",
]
