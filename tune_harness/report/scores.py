"""The best trial's score on each split, with its confidence interval."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tune_harness.experiment.status import get_test_metric_name
from tune_harness.report.noise import Interval, compute_interval, get_sample_count
from tune_harness.report.search_analysis import SearchAnalysis


@dataclass(frozen=True)
class Score:
    """Its fields are those of `best.scores` in `report --json`."""

    metric: str
    value: float | None
    interval: Interval | None


def get_best_scores(analysis: SearchAnalysis) -> dict[str, Score]:
    """Return the search's metric on the split that ranks the trials, and on the test split if it was scored."""
    metric = analysis.objective.metric
    split = "train" if metric.startswith("train_") else "val"
    validation_metrics, test_metrics = _get_best_metrics(analysis)
    scores = {split: _create_score(analysis, split, validation_metrics, metric.removeprefix("val_"))}
    if test_metrics:
        name = get_test_metric_name(analysis.snapshot, test_metrics)
        scores["test"] = _create_score(analysis, "test", test_metrics, name)
    return scores


def find_test_gap(analysis: SearchAnalysis) -> tuple[Score, Score] | None:
    """Return the validation and the test score if the test score is worse, and their intervals do not overlap.

    The metric is the search's if it has intervals, and otherwise the accuracy.
    """
    validation_metrics, test_metrics = _get_best_metrics(analysis)
    for name, mode in ((analysis.objective.metric.removeprefix("val_"), analysis.objective.mode), ("accuracy", "max")):
        validation = _create_score(analysis, "val", validation_metrics, name)
        test = _create_score(analysis, "test", test_metrics, name)
        if validation.interval and test.interval:
            lower, higher = (
                (test.interval, validation.interval) if mode == "max" else (validation.interval, test.interval)
            )
            return (validation, test) if lower[1] < higher[0] else None
    return None


def _get_best_metrics(analysis: SearchAnalysis) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the best epoch's metrics without the prefix `val_`, and its test metrics. Either can be empty."""
    trial = analysis.best_trial
    if trial is None or trial.best is None:
        return {}, {}
    test_metrics = analysis.snapshot.state.test_metrics.get((trial.id, trial.best["epoch"]), {})
    unprefixed = {name.removeprefix("val_"): value for name, value in trial.best.items() if name.startswith("val_")}
    # A user's trial may report both `loss` and `val_loss`, and be ranked by either.
    ranked = {analysis.objective.metric.removeprefix("val_"): analysis.get_score(trial)}
    return trial.best | unprefixed | ranked, test_metrics


def _create_score(analysis: SearchAnalysis, split: str, metrics: Mapping[str, Any], name: str) -> Score:
    return Score(name, metrics.get(name), compute_interval(metrics, name, get_sample_count(analysis.snapshot, split)))
