"""Initial weights: stored in the cache, and loaded into a model as far as they fit."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError, InputError
from tune_harness.formats import FORMAT_VERSION
from tune_harness.models.factory import Pretrained
from tune_harness.models.position_embeddings import resample_position_embeddings
from tune_harness.weights import compute_state_digest, load_state, rename_keys, strip_wrapper_prefixes, write_weights
from tune_harness.weights.files import read_content, read_state_dict, remove_wrapper_prefixes
from tune_harness.weights.keys import match_equivalent_keys

_WEIGHTS_FILE = "weights.safetensors"
_MIN_MODEL_FRACTION = 0.5
"""Of the model's parameter tensors or values. Weights that fill less belong to another model."""
_MIN_BACKBONE_MODEL_FRACTION = 0.25
"""The same for a file of which `_MIN_BACKBONE_FILE_FRACTION` is loaded: it holds one part of the model."""
_MIN_BACKBONE_FILE_FRACTION = 0.75
_FORMAT1_MIN_VALUE_FRACTION = 0.1
_MAX_LISTED_KEYS = 4


@dataclass(frozen=True)
class LoadReport:
    loaded: frozenset[str] = frozenset()
    """The keys of the model's `state_dict` that now hold the initial weights."""
    message: str | None = None
    """What was resampled or not loaded, if anything."""


@dataclass(frozen=True)
class InitialWeights:
    """Weights in a cache entry. Experiments of format 1 match keys only by exact name, and resample nothing."""

    label: str
    entry: str
    digest: str
    format_version: int = FORMAT_VERSION

    @classmethod
    def from_file(
        cls,
        path: str,
        renames: Mapping[str, str],
        cache: Cache,
        key: str | None = None,
        format_version: int = FORMAT_VERSION,
    ) -> InitialWeights:
        """Copy the `state_dict` under `key` of a file into the cache, with `renames` applied."""
        try:
            state = read_state_dict(Path(path), key, "model.weights_key", is_format1=format_version == 1)
        except InputError as error:
            raise InputError(f"model.weights: {error}") from error
        state = rename_keys(remove_wrapper_prefixes(state), renames, "model.rename")
        digest = compute_state_digest(state)
        entry = f"weights-{digest[:32]}"
        cache.ensure_entry(entry, lambda directory: write_weights(state, directory / _WEIGHTS_FILE))
        return cls(f"'{Path(path).name}'", entry, digest, format_version)

    @classmethod
    def from_library(cls, pretrained: Pretrained, cache: Cache, format_version: int = FORMAT_VERSION) -> InitialWeights:
        """Download pretrained weights into the cache, unless it has them."""

        def write_entry(directory: Path) -> None:
            try:
                state = pretrained.download()
            except Exception as error:
                raise HarnessError(
                    f"model.weights: downloading {pretrained.name} failed: {error}. "
                    "Without a network, set model.weights to a file."
                ) from error
            write_weights(state, directory / _WEIGHTS_FILE)
            (directory / "digest").write_text(compute_state_digest(state))

        entry = f"pretrained-{hashlib.sha256(pretrained.name.encode()).hexdigest()[:32]}"
        digest = (cache.ensure_entry(entry, write_entry) / "digest").read_text()
        return cls("the pretrained weights", entry, digest, format_version)

    def load_into(self, model: nn.Module, cache: Cache) -> LoadReport:
        """Load the tensors that fit `model` by name and shape.

        Raises:
            InputError: Too few of them fit, or a position embedding can't be resampled.
        """
        file_state, _ = read_content(cache.get_path(self.entry) / _WEIGHTS_FILE)
        model_state = model.state_dict(keep_vars=True)
        model_tensors = {key: value for key, value in model_state.items() if isinstance(value, Tensor)}
        key_map = self._match_keys(file_state, model_tensors)
        matched = {model_key: file_state[file_key] for file_key, model_key in key_map.items()}
        self._check_coverage(model, _select_compatible(matched, model_tensors), file_state, bool(key_map))
        resampled = resample_position_embeddings(model, matched) if self.format_version > 1 else {}
        matched |= resampled
        compatible = _select_compatible(matched, model_tensors)
        load_state(model, compatible, strict=False)
        loaded_ids = {id(model_tensors[key]) for key in compatible}  # Tied tensors have several keys.
        loaded = frozenset(key for key, tensor in model_tensors.items() if id(tensor) in loaded_ids)
        remarks = {
            "Resampled to the image size": list(resampled),
            "Another shape, so not loaded": [
                f"{key} ({list(matched[key].shape)} in the file, {list(tensor.shape)} in the model)"
                for key, tensor in model_tensors.items()
                if key in matched and matched[key].shape != tensor.shape
            ],
            "Not in the file": [
                key
                for key in model_state
                if key not in loaded and key not in matched and "num_batches_tracked" not in key
            ],
            "Not in the model": [key for key in file_state if key not in key_map],
        }
        details = [f"{title}: {_format_keys(items)}." for title, items in remarks.items() if items]
        if not details:
            return LoadReport(loaded)
        summary = f"Loaded {len(loaded)} of {len(model_tensors)} tensors from {self.label}."
        return LoadReport(loaded, " ".join([summary, *details]))

    def _match_keys(self, file_keys: Collection[str], model_keys: Collection[str]) -> dict[str, str]:
        """Map the file's keys to the model's. Equal names take precedence over equivalent ones."""
        by_stripped_key = dict(zip(strip_wrapper_prefixes(model_keys), model_keys, strict=True))
        key_map = {key: by_stripped_key[key] for key in file_keys if key in by_stripped_key}
        if self.format_version == 1:
            return key_map
        return key_map | match_equivalent_keys(
            [key for key in file_keys if key not in key_map], sorted(set(model_keys) - set(key_map.values()))
        )

    def _check_coverage(
        self, model: nn.Module, compatible: Mapping[str, Tensor], file_state: Mapping[str, Tensor], has_matches: bool
    ) -> None:
        sizes = [parameter.numel() for parameter in model.parameters()]
        loaded_sizes = {
            id(parameter): parameter.numel()
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if name in compatible
        }
        if not sizes:
            return
        value_fraction = sum(loaded_sizes.values()) / sum(sizes)
        tensor_fraction = len(loaded_sizes) / len(sizes)
        is_backbone = len(compatible) >= _MIN_BACKBONE_FILE_FRACTION * len(file_state)
        if self.format_version == 1:
            is_covered = (
                value_fraction >= _FORMAT1_MIN_VALUE_FRACTION or tensor_fraction >= _MIN_BACKBONE_MODEL_FRACTION
            )
        else:
            min_fraction = _MIN_BACKBONE_MODEL_FRACTION if is_backbone else _MIN_MODEL_FRACTION
            is_covered = max(value_fraction, tensor_fraction) >= min_fraction
        if is_covered:
            return
        causes = ["They may be for another architecture, or for other model.args."] if has_matches else []
        model_keys = list(model.state_dict())
        if unknown_keys := [key for key in file_state if key not in model_keys]:
            missing_keys = [key for key in model_keys if key not in file_state and key not in compatible]
            causes.append(
                f"The weights have {_format_keys(unknown_keys)}; the model has {_format_keys(missing_keys)}. "
                "model.rename maps prefixes."
            )
        raise InputError(
            f"model.weights: only {len(loaded_sizes)} of the model's {len(sizes)} parameters match {self.label} "
            f"by name and shape. {' '.join(causes)}"
        )


def _select_compatible(matched: Mapping[str, Tensor], model_tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that have the model's shapes, except a bias whose weight does not."""
    mismatched = {key for key, tensor in matched.items() if tensor.shape != model_tensors[key].shape}
    mismatched |= {f"{key.removesuffix('weight')}bias" for key in mismatched if key.endswith("weight")}
    return {key: tensor for key, tensor in matched.items() if key not in mismatched}


def _format_keys(keys: Sequence[str]) -> str:
    listing = ", ".join(keys[:_MAX_LISTED_KEYS]) or "no others"
    return f"{listing} and {len(keys) - _MAX_LISTED_KEYS} more" if len(keys) > _MAX_LISTED_KEYS else listing
