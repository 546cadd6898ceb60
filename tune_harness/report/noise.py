"""The noise of a score, and its confidence interval."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tune_harness.experiment.metrics import get_interval_name
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord

Z_95 = 1.96
_PROPORTION_METRICS = ("val_accuracy", "val_balanced_accuracy", "val_macro_f1")
_NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745

type Interval = tuple[float, float]


@dataclass(frozen=True)
class Noise:
    size: float
    """One standard deviation of a good trial's score. 0 if there is no estimate."""
    source: str


def get_sample_count(snapshot: ExperimentSnapshot, split: str) -> int:
    """Return the size of a split, or 0 if the experiment has no data summary."""
    return (snapshot.manifest.get("data") or {}).get(split, 0)


def estimate_noise(snapshot: ExperimentSnapshot, top_trials: Sequence[TrialRecord]) -> Noise:
    """Return the largest of the estimates from learning curves, the validation split and replicates."""
    metric = snapshot.objective.metric
    sample_count = get_sample_count(snapshot, "val")
    estimates = [Noise(_estimate_epoch_noise(top_trials, metric), "the scatter from epoch to epoch")]
    best_row = next((trial.best for trial in top_trials if trial.best), {})
    is_proportion = metric in _PROPORTION_METRICS and metric in best_row
    if half_width := best_row.get(get_interval_name(metric)):
        estimates.append(Noise(half_width / Z_95, "the task's own interval"))
    elif is_proportion and (interval := compute_wilson_interval(best_row[metric], sample_count)):
        estimates.append(Noise((interval[1] - interval[0]) / 2 / Z_95, f"{sample_count:,} validation samples"))
    replicated = filter(None, map(snapshot.state.get_replicate_statistics, snapshot.state.get_top_trials()))
    if variances := [result["spread"] ** 2 for result in replicated if result["spread"] is not None]:
        estimates.append(Noise(math.sqrt(statistics.fmean(variances)), "reruns on fresh seeds"))
    return max(estimates, key=lambda noise: noise.size)


def compute_interval(metrics: Mapping[str, Any], name: str, sample_count: int) -> Interval | None:
    """Return the 95% confidence interval of a metric: the task's own, Wilson's for an accuracy, or None.

    Args:
        metrics: The metrics of one split, named without the split.
        name: A key of `metrics`.
        sample_count: The size of the split.
    """
    value = metrics.get(name)
    if value is None:
        return None
    if (half_width := metrics.get(get_interval_name(name))) is not None:
        return value - half_width, value + half_width
    if name == "accuracy":
        return compute_wilson_interval(value, sample_count)
    return None


def compute_wilson_interval(proportion: float, sample_count: int) -> Interval | None:
    """Return Wilson's 95% score interval, which keeps its coverage at proportions of 0 and 1."""
    if not sample_count or not 0 <= proportion <= 1:
        return None
    weight = Z_95**2 / sample_count
    center = (proportion + weight / 2) / (1 + weight)
    half_width = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    return max(0.0, center - half_width), min(1.0, center + half_width)


def _estimate_epoch_noise(trials: Sequence[TrialRecord], metric: str) -> float:
    """Estimate a standard deviation from second differences in the curves' later halves, which ignore a trend."""
    differences = []
    for trial in trials:
        scores = [row[metric] for row in trial.history[len(trial.history) // 2 :] if row.get(metric) is not None]
        differences += [abs(a - 2 * b + c) for a, b, c in zip(scores, scores[1:], scores[2:], strict=False)]
    if not differences:
        return 0.0
    return statistics.median(differences) / (_NORMAL_MEDIAN_ABSOLUTE_DEVIATION * math.sqrt(6))
