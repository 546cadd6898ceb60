"""The classifiers of torchvision and timm. Both libraries are slow to import, so each is imported on first use."""

import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tune_harness.cache import Cache
from tune_harness.errors import InputError, format_suggestion
from tune_harness.models.factory import Arguments, ModelInputSpec, Pretrained, get_image_size
from tune_harness.models.probing import run_blank_image

# Names with a colon or a slash would make timm read a hub repository or a directory.
TIMM_NAME = re.compile(r"timm:\w[\w.-]*")
# These arguments would download or read files in every trial, and an exported file could give them.
_LOADING_ARGUMENT = re.compile(r"pretrained.*|weights.*|checkpoint_path|cache_dir")
_INCEPTIONS = ("googlenet", "inception_v3")
_TORCHVISION_HEADS = ("fc", "classifier", "head", "heads")


def list_torchvision_names() -> list[str]:
    """Return the names of torchvision's classifiers."""
    from torchvision import models

    return models.list_models(models)


@dataclass(frozen=True)
class TorchvisionFactory:
    name: str

    def create(self, cache: Cache, args: Arguments, hints: Arguments) -> nn.Module:
        from torchvision import models

        _reject_loading_arguments(args)
        size = get_image_size(hints)
        channels = hints.get("in_channels", 3)
        keywords = {"num_classes": hints["num_classes"]} if "num_classes" in hints else {}
        model = models.get_model(self.name, **keywords | self._get_size_arguments(size) | dict(args))
        if channels == 1:
            # The weights keep torchvision's shapes, so they load into and from its plain model.
            model.register_forward_pre_hook(_expand_grayscale)
        elif channels != 3:
            _resize_first_convolution(model, channels)
        if size:
            self._check_size(model, channels, size)
        return model

    def get_pretrained(self) -> Pretrained:
        weights = self._get_default_weights()
        if weights is None:
            raise InputError(f"model.weights: torchvision has no pretrained weights for '{self.name}'.")
        preset = weights.transforms()
        # These two were ported with inputs in [-1, 1], which torchvision converts to inside the model.
        mean, std = ((0.5,) * 3,) * 2 if self.name in _INCEPTIONS else (tuple(preset.mean), tuple(preset.std))

        def download() -> dict[str, Tensor]:
            state = weights.get_state_dict(progress=True, check_hash=True, weights_only=True)
            classes = (len(weights.meta["categories"]),)
            return {
                # DenseNet's files spell `norm1` as `norm.1`. The fingerprint covers the replaced keys.
                re.sub(r"(denselayer\d+\.[a-z]+)\.([12])\.", r"\1\2.", key): tensor
                for key, tensor in state.items()
                if not key.lower().startswith("aux")
                and not (key.partition(".")[0] in _TORCHVISION_HEADS and tensor.shape[:1] == classes)
            }

        return Pretrained(weights.url, ModelInputSpec((preset.crop_size[0],) * 2, 3, (mean, std)), download)

    def _get_default_weights(self) -> Any:
        from torchvision import models

        return getattr(models.get_model_weights(self.name), "DEFAULT", None)

    def _get_size_arguments(self, size: tuple[int, int] | None) -> dict[str, Any]:
        """Return the constructor arguments that the image size or the training loop requires."""
        if self.name in _INCEPTIONS:
            return {"aux_logits": False, "init_weights": True}
        if size and self.name.startswith("vit_"):
            patch = int(self.name.rpartition("_")[2])
            if size[0] != size[1] or size[0] % patch:
                raise InputError(
                    f"data.size: '{self.name}' needs square images whose side is a multiple of {patch}, "
                    f"and these are {size[0]}x{size[1]}."
                )
            return {"image_size": size[0]}
        if size and self.name.startswith("maxvit"):
            return {"input_size": size}
        return {}

    def _check_size(self, model: nn.Module, channels: int, size: tuple[int, int]) -> None:
        weights = self._get_default_weights()
        min_size = weights.meta["min_size"] if weights else size
        if size[0] >= min_size[0] and size[1] >= min_size[1]:
            return
        try:  # Many models accept images below their stated minimum size.
            run_blank_image(model, channels, size)
        except RuntimeError as error:
            raise InputError(
                f"data.size: images of {size[0]}x{size[1]} are too small for '{self.name}'. "
                f"Set data.size to at least {max(min_size)}."
            ) from error


@dataclass(frozen=True)
class TimmFactory:
    name: str

    def check(self) -> None:
        """Raise an `InputError` unless timm has this architecture and tag."""
        timm = _import_timm()
        architecture, _, tag = self.name.partition(".")
        if not TIMM_NAME.fullmatch(f"timm:{self.name}") or not timm.is_model(architecture):
            raise InputError(
                f"model.name: timm has no model '{self.name}'. {format_suggestion(self.name, timm.list_models())}"
            )
        if tag and self.name not in (tagged := timm.list_models(f"{architecture}.*", include_tags=True)):
            raise InputError(f"model.name: timm has no model '{self.name}'. {format_suggestion(self.name, tagged)}")

    def create(self, cache: Cache, args: Arguments, hints: Arguments) -> nn.Module:
        timm = _import_timm()
        _reject_loading_arguments(args)
        config = timm.get_pretrained_cfg(self.name)
        keywords = {
            "num_classes": hints.get("num_classes"),
            "in_chans": hints.get("in_channels"),
            "img_size": hints.get("image_size") if config and config.fixed_input_size else None,
        }
        return timm.create_model(self.name, **keywords | dict(args))  # It leaves out arguments that are None.

    def get_pretrained(self) -> Pretrained:
        timm = _import_timm()
        config = timm.get_pretrained_cfg(self.name)
        if not config or not config.has_weights:
            raise InputError(f"model.weights: timm has no pretrained weights for '{self.name}'.")
        heads = [config.classifier] if isinstance(config.classifier, str) else config.classifier or ()

        def download() -> dict[str, Tensor]:
            state = timm.create_model(self.name, pretrained=True).state_dict()
            return {key: tensor for key, tensor in state.items() if key.rpartition(".")[0] not in heads}

        channels, height, width = config.input_size
        needs = ModelInputSpec((height, width), channels, (tuple(config.mean), tuple(config.std)))
        return Pretrained(f"timm:{self.name.partition('.')[0]}.{config.tag}", needs, download)


def _import_timm() -> ModuleType:
    try:
        import timm
    except ImportError as error:
        raise InputError("model.name: models from timm need an extra: pip install 'tune-harness[timm]'") from error
    return timm


def _reject_loading_arguments(args: Arguments) -> None:
    if name := next(filter(_LOADING_ARGUMENT.fullmatch, args), None):
        raise InputError(f"model.args.{name}: initial weights come from model.weights, as 'pretrained' or a file.")


def _expand_grayscale(model: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0].expand(-1, 3, -1, -1), *inputs[1:])


def _resize_first_convolution(model: nn.Module, channels: int) -> None:
    layer = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    # The model's own standard deviation, scaled to keep the variance of the outputs.
    std = layer.weight.detach().std() * (layer.in_channels / channels) ** 0.5
    layer.weight = nn.Parameter(torch.randn(layer.out_channels, channels, *layer.kernel_size) * std)
    layer.in_channels = channels
