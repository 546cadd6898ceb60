"""Formatting values as short text."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from tune_harness.experiment.events import TrialPlaced
from tune_harness.space import Space

_MAX_SHOWN_CLASSES = 20


def format_value(value: Any) -> str:
    """Format a setting's value, with at most four significant digits."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, str) and re.fullmatch(r"\d+\.\d+%", value):
        return f"{float(value[:-1]):.3g}%"
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key}: {format_value(item)}' for key, item in value.items())}}}"
    return "null" if value is None else str(value)


def describe_score(value: float | None) -> str:
    if value is None:
        return "-"
    if 0.01 <= abs(value) < 1e4:
        return f"{value:.4f}"
    return f"{value:.4g}"


def describe_settings(settings: Mapping[str, Any]) -> str:
    return "  ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def describe_data(space: Space, summary: Mapping[str, Any]) -> str:
    """Name the data's source, with the sizes of its splits, its class count and its shape, or the user's code."""
    values = space.to_json_dict()
    if "objective" in values:
        return f"the function {_shorten_path(values['objective'])}."
    if "command" in values:
        return f"the command {shlex.join(values['command'])}"
    data = values["data"]
    source = data["source"]
    name = ", ".join(map(_shorten_path, source if isinstance(source, list) else [source]))
    if source == "digits":
        name = "digits, the demo data (pass --data for your own)"
    if data.get("train_on_val"):
        facts = [f"{summary['train']:,} to train (with the {summary['val']:,} of validation)"]
    else:
        facts = [f"{summary['train']:,} to train", f"{summary['val']:,} to validate"]
    facts.append(f"{summary['test']:,} to test")
    if summary.get("classes"):
        facts.append(f"{len(summary['classes']):,} classes")
    if summary.get("shape"):
        facts.append(f"shape {'x'.join(map(str, summary['shape']))}")
    return f"{name}: {', '.join(facts)}."


def describe_classes(classes: Sequence[str]) -> str:
    names = list(classes[:_MAX_SHOWN_CLASSES])
    if len(classes) > _MAX_SHOWN_CLASSES:
        names.append("...")
    return ", ".join(names)


def describe_location(placement: TrialPlaced) -> str:
    """Name a trial's node and GPUs."""
    return " ".join([placement.node or "", *(f"GPU {gpu}" for gpu in placement.gpus)])


def describe_numerics(placement: TrialPlaced) -> str:
    """Return the line that names a trial's precision and optimizations."""
    return (
        f"Trains:  in precision {placement.precision}; optimizations: {', '.join(placement.optimizations) or 'none'}."
    )


def format_command(name: str, location: str, *arguments: str) -> str:
    """Return one of our commands on an experiment, quoted for a shell in the working directory."""
    return shlex.join(["python", "-m", "tune_harness", name, _shorten_path(location), *arguments])


def _shorten_path(location: object) -> str:
    text = str(location)
    if text.startswith(os.getcwd() + os.sep) and not os.path.relpath(text).startswith("-"):
        return os.path.relpath(text)
    return text
