"""Writing a space file: a trial's config, or a refined space. Imports no torch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.export.output_file import OutputFile
from tune_harness.space.writing import format_space

SUFFIXES = (".yaml", ".yml")
_METRIC_KEYS = ("metric", "mode", "metric_pattern")


def export_space(
    snapshot: ExperimentSnapshot, to: str | os.PathLike[str], trial_id: str | int | None, force: bool
) -> Path:
    """Write a trial's config, by default the best trial's, as a space without domains. It needs no checkpoint.

    Returns:
        The path of the file.

    Raises:
        InputError: The trial does not exist, or `write_space` rejects `to`.
    """
    trial = snapshot.get_trial(trial_id)
    values = snapshot.get_config(trial).to_json_dict()
    values["description"] = f"The config of trial {trial.id} of {snapshot.space.name}."
    values["search"] = {key: value for key, value in values["search"].items() if key in _METRIC_KEYS}
    return write_space(values, {}, to, force)


def write_space(
    values: Mapping[str, Any], comments: Mapping[str, Sequence[str]], to: str | os.PathLike[str], force: bool
) -> Path:
    """Write the result of `format_space` to the file `to`, and return its path.

    Raises:
        InputError: `to` is not a local YAML file, or exists and `force` is False.
    """
    output = OutputFile.from_path(to, SUFFIXES)
    output.check_writable(force)
    path = Path(to).expanduser()
    output.write(format_space(values, comments, os.path.dirname(os.path.abspath(path))).encode())
    return path
