"""Scoring trained weights, by the same code as validation."""

import os
from pathlib import Path
from typing import Any

import torch

from tune_harness.cache import Cache
from tune_harness.errors import InputError, format_option, format_suggestion
from tune_harness.export.trained import TrainedModel
from tune_harness.models import ModelInputSpec
from tune_harness.seeds import get_random_state, restore_random_state
from tune_harness.space.data import DataSpec
from tune_harness.space.overrides import normalize_config
from tune_harness.space.schema import TaskSpec, is_placeholder
from tune_harness.tasks.request import DataRequest
from tune_harness.tasks.source import get_task_settings
from tune_harness.trial.components import TrialComponents, open_data
from tune_harness.trial.trainer_factory import TrainerFactory
from tune_harness.usercode import is_code_reference

_SPLITS = ("val", "test")


def evaluate_trained_model(
    trained: TrainedModel, split: str, data: Any, model: Any, task: Any, cache_dir: str | os.PathLike[str] | None
) -> dict[str, float | None]:
    """Compute the task's metrics for trained weights.

    Args:
        trained: The weights to score.
        split: "val" or "test", of the search's data.
        data: Another source, all of which is scored, or None.
        model: The model's factory, or None for the recorded one.
        task: The task, or None for the recorded one.
        cache_dir: The cache directory, or None for the default.

    Returns:
        The metrics by name, with None for a value that is not finite.

    Raises:
        InputError: An argument is invalid, or the data, the task or the model differs from the recorded one.
    """
    if split not in _SPLITS:
        raise InputError(
            f"{format_option('split', split)} is invalid: it must be val or test. {format_suggestion(split, _SPLITS)}"
        )
    if data is not None and split != "test":
        raise InputError(
            f"{format_option('split')} would have no effect with {format_option('data')}, all of which is scored."
        )
    cache = Cache.open(cache_dir)
    config = trained.config
    card = trained.card
    model_source = trained.resolve_model_source(model, cache)
    task_source = trained.resolve_task_source(task, cache)
    task_class = task_source.load(cache)
    if data is None:
        _check_recorded_data(trained, split)
        spec = config.data.model_copy(update={"args": card.get("data_args", {})})
    else:
        spec = _create_data_spec(config.data, data)
    input_spec = ModelInputSpec(**{key: _convert_to_tuples(value) for key, value in card["model_needs"].items()})
    settings = get_task_settings(task_class, TaskSpec(**card["data_task"]))
    request = DataRequest(spec, settings, cache, input_spec, None if data is None else card, card["format"])
    opened = open_data(task_class, request)
    if data is None and opened.fingerprint != card["fingerprints"]["data"]:
        raise InputError(
            f"The data at {spec.source} has changed since the search, so its {split} split is no longer the same. "
            f"Pass {format_option('data')} to score all of a source."
        )
    device = torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")
    random_state = get_random_state(device)
    try:
        factory = TrainerFactory(TrialComponents(opened, model_source, task_source), cache, device)
        return factory.evaluate_weights(config, card["model_hints"], trained.get_weights(model, model_source), split)
    finally:
        restore_random_state(random_state, device)


def _check_recorded_data(trained: TrainedModel, split: str) -> None:
    if not trained.card["data"][split]:
        raise InputError(
            f"The search had no {split} split. Pass {format_option('split', 'val')}, or {format_option('data')}."
        )
    spec = trained.config.data
    if split == "val" and spec.train_on_val:
        raise InputError(
            f"{format_option('split', 'val')}: this model was trained on its validation split. "
            f"Score the test split, or pass {format_option('data')}."
        )
    for sources in (spec.source, spec.val, spec.test):
        for source in _convert_to_list(sources):
            is_untrusted_code = not trained.snapshot and isinstance(source, str) and is_code_reference(source)
            if is_placeholder(source) or is_untrusted_code:
                raise InputError(
                    f"The data came from your own code ({source}). Pass what to score with {format_option('data')}."
                )


def _convert_to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _create_data_spec(recorded: DataSpec, data: Any) -> DataSpec:
    source = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    return DataSpec(
        source=normalize_config(source, Path.cwd(), "data.source"), images=recorded.images, labels=recorded.labels
    )


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value
