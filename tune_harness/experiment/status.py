"""An experiment as plain data: what `status --json` prints and the Python API returns."""

from collections.abc import Mapping
from typing import Any

from tune_harness.experiment.checkpoints import get_output_log_path
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord


def get_status(snapshot: ExperimentSnapshot) -> dict[str, Any]:
    """Return the document of `status --json`."""
    return {
        "state": snapshot.status.value,
        "metric": snapshot.objective.metric,
        "mode": snapshot.objective.mode,
        "elapsed": snapshot.state.elapsed,
        "data": snapshot.manifest["data"],
        "best": get_best_trial(snapshot),
        "trials": [get_trial_status(snapshot, trial) for trial in snapshot.state.trials],
    }


def get_best_trial(snapshot: ExperimentSnapshot) -> dict[str, Any] | None:
    """Return the `best` field of `status --json`, or None if no trial has a score."""
    trial = snapshot.state.get_best_trial()
    if trial is None or trial.best is None:
        return None
    epoch = trial.best["epoch"]
    checkpoint = trial.get_checkpoint(trial.get_best_saved_epoch(snapshot.objective) or epoch)
    return {
        "trial": trial.id,
        "epoch": epoch,
        "score": trial.best[snapshot.objective.metric],
        "config": snapshot.get_config(trial).to_json_dict(),
        "checkpoint": checkpoint.path if checkpoint else None,
        "test": snapshot.state.test_metrics.get((trial.id, epoch)),
        "confirmed": snapshot.state.get_replicate_statistics(trial),
    }


def get_trial_status(snapshot: ExperimentSnapshot, trial: TrialRecord) -> dict[str, Any]:
    """Return one entry of the `trials` field of `status --json`."""
    checkpoints = sorted((saved.epoch, saved.path) for saved in trial.checkpoints.values() if not saved.step)
    return {
        "id": trial.id,
        "state": trial.state.value,
        "config": snapshot.get_config(trial).to_json_dict(),
        "history": trial.history,
        "checkpoints": [{"epoch": epoch, "path": path} for epoch, path in checkpoints],
        "node": trial.placement.node,
        "gpus": trial.placement.gpus,
        "error": trial.error,
        "measurements": trial.measurements,
    }


def read_trial_output(snapshot: ExperimentSnapshot, trial: TrialRecord) -> str | None:
    """Return the end of what a command's trial printed, or None if there is none."""
    try:
        return snapshot.storage.read(get_output_log_path(trial.id)).decode(errors="replace")
    except FileNotFoundError:
        return None


def get_test_metric_name(snapshot: ExperimentSnapshot, test_metrics: Mapping[str, Any]) -> str:
    """Return the name of the test metric that corresponds to the search's metric, or else the task's first."""
    name = snapshot.search_metric.removeprefix("val_")
    return name if name in test_metrics else next(iter(test_metrics))


def get_trial_rows(snapshot: ExperimentSnapshot) -> list[dict[str, Any]]:
    """Return one row for each trial, with its sampled values, the metrics of its best epoch and its measurements.

    A name that another column has gets a prefix, as in `config.epochs` and `metrics.error`.
    """
    omitted_keys = ("epoch", "elapsed", "lr") if snapshot.space.is_builtin else ("epoch", "elapsed")
    rows = []
    for trial in snapshot.state.trials:
        best = trial.best or {}
        row = {
            "trial": trial.id,
            "state": trial.state.value,
            "epochs": len(trial.history),
            "best_epoch": best.get("epoch"),
        }
        metrics = {key: value for key, value in best.items() if key not in omitted_keys} | trial.measurements
        for prefix, values in (("config", snapshot.space.get_sampled_values(trial.params)), ("metrics", metrics)):
            for key, value in values.items():
                is_taken = key in row or key == "error"
                row[f"{prefix}.{key}" if is_taken else key] = value
        rows.append(row | {"error": trial.error})
    return rows
