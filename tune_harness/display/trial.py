"""Formatting all that is known about one trial."""

from tune_harness.display.describe import (
    describe_location,
    describe_numerics,
    describe_score,
    describe_settings,
    format_value,
)
from tune_harness.experiment.ranking import format_metric_value
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.experiment.status import read_trial_output


def format_trial(snapshot: ExperimentSnapshot, trial: TrialRecord) -> list[str]:
    """Return the lines of `status --trial`."""
    lines = [f"Trial {trial.id}: {trial.state} at epoch {len(trial.history)}/{snapshot.get_config(trial).epochs}"]
    if settings := snapshot.space.get_sampled_values(trial.params):
        lines.append(f"Config:  {describe_settings(settings)}")
    if trial.measurements:
        values = [f"{name}={format_metric_value(value)}" for name, value in trial.measurements.items()]
        lines.append(f"Model:   {'  '.join(values)}")
    if trial.placement.node:
        lines.append(f"Node:    {describe_location(trial.placement)}")
    if trial.placement.precision:
        lines.append(describe_numerics(trial.placement))
    if trial.history:
        lines += ["", *_format_history(trial)]
    if output := read_trial_output(snapshot, trial):
        lines += ["", "Output:", *output.splitlines()]
    if trial.error:
        lines += ["", f"Error:   {trial.error}", *(trial.traceback or "").splitlines()]
    return lines


def _format_history(trial: TrialRecord) -> list[str]:
    keys = list(dict.fromkeys(key for row in trial.history for key in row if key != "elapsed"))
    table = [[*keys, ""]]
    for row in trial.history:
        cells = [format_value(row.get(key)) if key in ("epoch", "lr") else describe_score(row.get(key)) for key in keys]
        notes = ["best"] if row is trial.best else []
        if checkpoint := trial.get_checkpoint(row["epoch"]):
            notes.append(checkpoint.path)
        table.append([*cells, ", ".join(notes)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths, strict=True)).rstrip() for cells in table]
