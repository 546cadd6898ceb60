"""Trained weights with their card, from an experiment or from an exported file."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tune_harness.cache import Cache
from tune_harness.errors import HarnessError, InputError, format_option
from tune_harness.experiment.checkpoints import CorruptCheckpointError, Files, read_checkpoint
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.export.card import create_card, get_attributes_path, get_card_path, read_card
from tune_harness.messages import get_logger
from tune_harness.models import ModelSource, is_library_model, resolve_model
from tune_harness.models.factory import CallableFactory
from tune_harness.space import Config
from tune_harness.space.model import ModelSpec
from tune_harness.space.overrides import normalize_config
from tune_harness.space.schema import is_placeholder
from tune_harness.space.validation import validate_section
from tune_harness.tasks.base import MODEL_HINTS_FILE
from tune_harness.tasks.source import BUILT_IN, TaskSource
from tune_harness.training import checkpoint
from tune_harness.weights import GRAPH_SUFFIXES, compute_state_digest, restore_model
from tune_harness.weights.files import read_content
from tune_harness.weights.model_state import ModelExtras, attach_extras, get_extras

logger = get_logger(__name__)

_MAX_READ_ATTEMPTS = 5


@dataclass(frozen=True)
class TrainedModel:
    weights: dict[str, Any]
    """The `state_dict`, with its `ModelExtras` attached."""
    card: dict[str, Any]
    snapshot: ExperimentSnapshot | None = None
    """None for an exported file. That is untrusted, so no code that its card names is imported."""
    files: Files = field(default_factory=dict)

    @classmethod
    def open(
        cls, path: str | os.PathLike[str], trial: str | int | None = None, epoch: int | None = None
    ) -> TrainedModel:
        """Read an experiment's checkpoint, by default the best one, or an exported file."""
        if Path(path).is_dir() or "://" in str(path):
            return cls.from_experiment(path, trial, epoch)
        if trial is not None or epoch is not None:
            raise InputError(
                f"{format_option('trial')} and {format_option('epoch')} choose within an experiment, "
                f"but {path} is a file."
            )
        return cls.from_file(Path(path))

    @classmethod
    def from_experiment(
        cls, location: str | os.PathLike[str], trial_id: str | int | None, epoch: int | None
    ) -> TrainedModel:
        """Read a checkpoint of an experiment, which may be running."""
        unreadable = None
        for _ in range(_MAX_READ_ATTEMPTS):
            snapshot = ExperimentSnapshot.open(location)
            _require_builtin_loop(location, snapshot.manifest["space"])
            trial, selected_epoch = snapshot.select_checkpoint(trial_id, epoch)
            saved = trial.get_checkpoint(selected_epoch)
            assert saved
            try:
                files = read_checkpoint(snapshot.storage, saved)
            except CorruptCheckpointError as error:
                # A running search may just have deleted it. The journal then names another one.
                if saved == unreadable:
                    raise HarnessError(f"{snapshot.storage.location}/{error}. `resume` trains it again.") from None
                unreadable = saved
                continue
            card = create_card(snapshot, trial, selected_epoch)
            if MODEL_HINTS_FILE in files:
                card["model_hints"] = json.loads(files[MODEL_HINTS_FILE])
            return cls(checkpoint.deserialize_file(files, checkpoint.WEIGHTS_FILE), card, snapshot, files)
        raise HarnessError("The search replaces its best checkpoint faster than it can be read. Try again.")

    @classmethod
    def from_file(cls, path: Path) -> TrainedModel:
        """Read exported weights, and verify them against the digest in their card."""
        if not path.exists():
            raise InputError(f"{path} is neither an experiment nor an exported file: it does not exist.")
        if path.suffix.lower() in GRAPH_SUFFIXES:
            raise InputError(f"{path} is a graph, which runs on its own. Give an export in .pt, .h5 or .safetensors.")
        content, _ = read_content(path)
        card = read_card(path)
        _require_builtin_loop(path, card["config"])
        _check_digest(path, content, card["weights_digest"], get_card_path(path))
        weights = {card["renamed"].get(key, key): value for key, value in content.items()}
        extras = ModelExtras(_read_attributes(path, card), reference=card.get("reference", []))
        return cls(attach_extras(weights, extras), card)

    @property
    def config(self) -> Config:
        return validate_section(Config, self.card["config"])

    def resolve_model_source(self, model: Any, cache: Cache) -> ModelSource:
        """Return the source of `model`, or of the recorded model if `model` is None."""
        recorded = self.config.model.name
        if model is not None:
            spec = ModelSpec(name=normalize_config(model, Path.cwd(), "model.name"))
            source = resolve_model(spec, cache, self.card["format"])
            if self._is_edited_code(model, source):
                logger.warning(
                    f"'{source.label}' is not the code that was trained, so the recorded scores may not hold for it."
                )
            return replace(source, factory=CallableFactory(model)) if callable(model) else source
        if is_placeholder(recorded) or not (self.snapshot or is_library_model(recorded)):
            raise InputError(f"The model was your own ({recorded}). Give it with {format_option('model')}.")
        source = resolve_model(ModelSpec(name=recorded), cache, self.card["format"])
        if not self._is_trained_code(source):
            raise InputError(
                f"The model at {recorded} has changed since it was trained. "
                f"To use it anyway, pass {format_option('model')}."
            )
        return source

    def resolve_task_source(self, task: Any, cache: Cache) -> TaskSource:
        """Return the source of `task`, or of the recorded task if `task` is None."""
        recorded = self.config.task.name
        if task is not None:
            return TaskSource.resolve(normalize_config(task, Path.cwd(), "task.name"), cache, self.card["format"])
        if is_placeholder(recorded) or not (self.snapshot or recorded in BUILT_IN):
            raise InputError(f"The task was your own ({recorded}). Give it with {format_option('task')}.")
        source = TaskSource.resolve(recorded, cache, self.card["format"])
        if source.fingerprint != self.card["fingerprints"]["task"]:
            raise InputError(
                f"The task at {recorded} has changed since it was trained. "
                f"To use it anyway, pass {format_option('task')}."
            )
        return source

    def get_weights(self, model: Any, source: ModelSource) -> dict[str, Any]:
        """Return the weights for `source`. Passing edited code as `model` waives the check of the outputs."""
        if model is None or not self._is_edited_code(model, source):
            return self.weights
        return attach_extras(self.weights, replace(get_extras(self.weights), reference=[]))

    def build_module(self, model: Any, cache: Cache, *, allow_edited_code: bool = False) -> nn.Module:
        """Rebuild the trained model on the CPU, and verify it against the reference outputs. See `get_weights`."""
        config = self.config
        source = self.resolve_model_source(model, cache)
        return restore_model(
            lambda: source.build(cache, config.model.args, self.card["model_hints"]),
            self.get_weights(model, source) if allow_edited_code else self.weights,
            config.seed,
            torch.device("cpu"),
        )

    def deploy(self, model: Any, task: Any) -> nn.Module:
        """Return what `tune_harness.load` returns: the trained model, wrapped by its task's `deploy`."""
        cache = Cache.open()
        module = self.build_module(model, cache, allow_edited_code=True)
        if task is None and self.config.task.name not in BUILT_IN:
            return module
        return self.resolve_task_source(task, cache).load(cache).deploy(module, self.card)

    def _is_edited_code(self, model: Any, source: ModelSource) -> bool:
        # An object and a file never have the same fingerprint, so only two of the same kind are compared.
        return is_placeholder(self.config.model.name) == callable(model) and not self._is_trained_code(source)

    def _is_trained_code(self, source: ModelSource) -> bool:
        return source.code_fingerprint == self.card["fingerprints"]["model_code"]


def _read_attributes(export_path: Path, card: Mapping[str, Any]) -> dict[str, Any]:
    if "attributes" not in card:
        return {}
    path = get_attributes_path(export_path)
    if path.exists():
        attributes, _ = read_content(path)
        _check_digest(path, attributes, card["attributes"]["digest"], get_card_path(export_path))
        return attributes
    message = f"{path} is missing. It has the model's values outside its state_dict."
    if not card.get("reference"):
        raise InputError(message)
    logger.warning(f"{message} They are created again, and the model is verified against its reference outputs.")
    return {}


def _require_builtin_loop(location: str | os.PathLike[str], config: Mapping[str, Any]) -> None:
    if "data" not in config:
        raise InputError(
            f"{location} was trained by your own function or command, so only your code can build and score its model. "
            "Load the exported weights with that code."
        )


def _check_digest(path: Path, content: object, expected_digest: str, card_path: Path) -> None:
    is_state = isinstance(content, Mapping) and all(isinstance(key, str) for key in content)
    if not is_state or compute_state_digest(content) != expected_digest:  # type: ignore[arg-type]
        raise InputError(f"{path} holds other weights than {card_path.name} describes.")
