"""Writing an export: verified, moved into position only when complete, and replacing files only with `force`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tune_harness.cache import Cache
from tune_harness.errors import InputError, format_option
from tune_harness.export.card import get_attributes_path, get_card_path
from tune_harness.export.samples import IMAGE_SUFFIXES, write_samples
from tune_harness.export.staging import stage_files
from tune_harness.export.trained import TrainedModel
from tune_harness.messages import get_logger
from tune_harness.models import is_library_model
from tune_harness.weights import (
    GRAPH_SUFFIXES,
    WEIGHT_SUFFIXES,
    compute_state_digest,
    rename_keys,
    write_graph,
    write_weights,
)
from tune_harness.weights.model_state import attach_extras, get_extras

logger = get_logger(__name__)

SUFFIXES = (*WEIGHT_SUFFIXES, *GRAPH_SUFFIXES, *IMAGE_SUFFIXES)

_MAX_LISTED_NAMES = 4


def export_model(
    trained: TrainedModel, to: Path, renames: Mapping[str, str], force: bool, model: Any, task: Any
) -> Path:
    """Write trained weights, a graph or samples, in the format that the suffix of `to` names.

    Args:
        trained: The checkpoint to export.
        to: The file to write. The card is written beside it.
        renames: New prefixes for the keys of a weights file.
        force: Whether to replace existing files.
        model: The model's factory for a graph, or None for the recorded one.
        task: The task for a graph, or None for the recorded one.

    Returns:
        The path of the file.

    Raises:
        InputError: An argument is invalid, or the rebuilt model differs from the one that was scored.
        HarnessError: The file could not be written.
    """
    to = to.expanduser()
    suffix = to.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(
            f"{format_option('to', str(to))}: the suffix chooses the format, and must be one of "
            f"{', '.join(SUFFIXES)}, .yaml."
        )
    if renames and suffix not in WEIGHT_SUFFIXES:
        raise InputError(
            f"{format_option('rename')} would have no effect on {suffix}. It is for {', '.join(WEIGHT_SUFFIXES)}."
        )
    with stage_files(to, force) as temp_path:
        _write_files(trained, temp_path, renames, model, task)
    return to


def _write_files(trained: TrainedModel, path: Path, renames: Mapping[str, str], model: Any, task: Any) -> None:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        write_samples(trained, path)
        return
    if suffix in WEIGHT_SUFFIXES:
        details = _write_weights(trained, path, renames) | _write_extras(trained, path)
    else:
        details = _write_graph(trained, path, model, task)
    get_card_path(path).write_text(json.dumps(trained.card | details, indent=2) + "\n")
    if user_transform := trained.card["preprocessing"].get("user_transform"):
        logger.warning(user_transform)


def _write_weights(trained: TrainedModel, path: Path, renames: Mapping[str, str]) -> dict[str, Any]:
    weights = attach_extras(trained.weights, None)
    if renames:
        weights = rename_keys(weights, renames, format_option("rename").removesuffix("="))
    write_weights(weights, path)
    renamed = {new: old for new, old in zip(weights, trained.weights, strict=True) if new != old}
    return {"weights_digest": compute_state_digest(weights), "renamed": renamed}


def _write_extras(trained: TrainedModel, path: Path) -> dict[str, Any]:
    """Write the attributes that the weights at `path` also need, and return the card's entries for the extras."""
    extras = get_extras(trained.weights)
    details: dict[str, Any] = {"reference": extras.reference} if extras.reference else {}
    attributes = {name: extras.attributes[name] for name in extras.exported_names}
    if extras.reference and _can_build_without_user_code(trained):
        # The attributes of library models are constants. This verifies that the weights suffice.
        weights = attach_extras(trained.weights, replace(extras, attributes={}))
        card = trained.card | {"config": trained.card["config"] | {"seed": trained.config.seed + 1}}
        try:
            replace(trained, weights=weights, card=card).build_module(None, Cache.open())
        except InputError:
            trained.build_module(None, Cache.open())
        else:
            return details
    if not attributes:
        return details
    attributes_path = get_attributes_path(path)
    write_weights(attributes, attributes_path)
    names = list(attributes)
    listing = ", ".join(names[:_MAX_LISTED_NAMES]) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
    logger.warning(
        f"The model has values outside its state_dict ({listing}), which are in {attributes_path.name}. "
        "tune_harness.load restores them. After your own load_state_dict, assign those that are random or trained."
    )
    return details | {
        "attributes": {"file": attributes_path.name, "names": names, "digest": compute_state_digest(attributes)}
    }


def _can_build_without_user_code(trained: TrainedModel) -> bool:
    name = trained.config.model.name
    return is_library_model(name) and (not name.startswith("timm:") or find_spec("timm") is not None)


def _write_graph(trained: TrainedModel, path: Path, model: Any, task: Any) -> dict[str, Any]:
    cache = Cache.open()
    task_class = trained.resolve_task_source(task, cache).load(cache)
    write_graph(*task_class.traceable(trained.build_module(model, cache), trained.card), path)
    return {"graph_input": _describe_graph_input(trained)}


def _describe_graph_input(trained: TrainedModel) -> str:
    if trained.config.task.name != "classify":
        return "the input of the module that the task's traceable() returns"
    source = ""
    if trained.card["preprocessing"].get("requires_user_transform"):
        source = " from your own Dataset's transforms,"
    return f"float32 (batch, *input_shape){source} after preprocessing.scale; the graph applies mean and std"
