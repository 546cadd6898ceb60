"""Comparing experiments: the document of `compare --json`."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from statistics import NormalDist
from typing import Any, Literal

from tune_harness.display.describe import describe_score
from tune_harness.errors import InputError
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.report.analysis import summarize_best_trial
from tune_harness.report.search_analysis import TOP_TRIAL_COUNT, SearchAnalysis
from tune_harness.report.space_comparison import find_space_differences
from tune_harness.report.split_comparison import compare_split

_FALSE_POSITIVE_RATE = 0.05


@dataclass(frozen=True)
class ComparisonResult:
    """How an experiment compares with the best one of the same metric and mode. Its fields are those of the JSON."""

    kind: Literal["best", "exceeds_noise", "within_noise", "no_noise_estimate", "other_metric", "no_score"]
    text: str
    reference: int | None = None
    """The index of the best experiment."""
    difference: float | None = None
    """The amount by which the score is worse than the best experiment's."""
    threshold: float | None = None
    """The largest difference that is within the noise."""


def open_experiments(locations: Iterable[str | os.PathLike[str]]) -> list[SearchAnalysis]:
    """Read the experiments to compare.

    Raises:
        InputError: There are fewer than two, one is given twice, or a location holds no experiment.
    """
    paths = [locations] if isinstance(locations, str | os.PathLike) else list(locations)
    if len(paths) < 2:
        raise InputError(f"compare needs at least 2 experiments, and got {len(paths)}.")
    snapshots = list(map(ExperimentSnapshot.open, paths))
    location, count = Counter(snapshot.storage.location for snapshot in snapshots).most_common(1)[0]
    if count > 1:
        raise InputError(f"compare needs distinct experiments, and got {location} {count} times.")
    return list(map(SearchAnalysis, snapshots))


def compare_searches(analyses: Sequence[SearchAnalysis]) -> dict[str, Any]:
    """Return the document of `compare --json`."""
    snapshots = [analysis.snapshot for analysis in analyses]
    results: dict[int, ComparisonResult] = {}
    for group in group_by_metric(analyses):
        results |= _compare_group(group)
    experiments = []
    for index, analysis in enumerate(analyses):
        result = results.get(index) or _make_no_score_result(analysis)
        experiments.append(_summarize_experiment(analysis) | {"result": asdict(result)})
    splits = []
    for first, second in combinations(range(len(snapshots)), 2):
        relations = {split: compare_split(snapshots[first], snapshots[second], split) for split in ("val", "test")}
        splits.append({"experiments": [first, second], **relations})
    return {"experiments": experiments, "splits": splits, "differences": find_space_differences(snapshots)}


def group_by_metric(analyses: Sequence[SearchAnalysis]) -> list[dict[int, SearchAnalysis]]:
    """Return the experiments that have a comparable score, by index, in one group for each metric and mode."""
    groups: dict[tuple[str, str], dict[int, SearchAnalysis]] = {}
    for index, analysis in enumerate(analyses):
        if analysis.best_trial and analysis.has_validation:
            groups.setdefault((analysis.objective.metric, analysis.objective.mode), {})[index] = analysis
    return list(groups.values())


def _summarize_experiment(analysis: SearchAnalysis) -> dict[str, Any]:
    snapshot = analysis.snapshot
    return {
        "path": snapshot.storage.location,
        "state": snapshot.status.value,
        "metric": snapshot.objective.metric,
        "mode": snapshot.objective.mode,
        "trial_count": len(snapshot.state.trials),
        "elapsed": snapshot.state.elapsed,
        "best": summarize_best_trial(analysis),
        "noise": asdict(analysis.noise) if analysis.noise.size else None,
    }


def _make_no_score_result(analysis: SearchAnalysis) -> ComparisonResult:
    if analysis.best_trial:
        return ComparisonResult(
            "no_score", "Not compared: it trained on its validation split, so it has no validation score."
        )
    condition = " and satisfies search.constraints" if analysis.objective.constraints else ""
    return ComparisonResult("no_score", f"Not compared: no trial has a score{condition}.")


def _compare_group(group: dict[int, SearchAnalysis]) -> dict[int, ComparisonResult]:
    objective = next(iter(group.values())).objective
    metric = f"{objective.metric} ({objective.mode})"
    if len(group) == 1:
        text = f"Not compared: no other experiment has a score of the same metric and mode, {metric}."
        return dict.fromkeys(group, ComparisonResult("other_metric", text))
    costs = {index: one.get_best_cost(one.best_trial) for index, one in group.items() if one.best_trial}
    best_index = min(costs, key=costs.__getitem__)
    # Any pair could have been the best and the worst, so the rate is divided among all pairs (Bonferroni).
    z_score = NormalDist().inv_cdf(1 - _FALSE_POSITIVE_RATE / 2 / math.comb(len(group), 2))
    results = {best_index: ComparisonResult("best", f"Has the best {metric}.", best_index, 0.0)}
    for index in group.keys() - {best_index}:
        results[index] = _compare_pair(
            group[index], group[best_index], best_index, costs[index] - costs[best_index], z_score
        )
    return results


def _compare_pair(
    analysis: SearchAnalysis, best: SearchAnalysis, best_index: int, difference: float, z_score: float
) -> ComparisonResult:
    text = f"Behind #{best_index + 1} by {describe_score(difference)}"
    if not (analysis.noise.size and best.noise.size):
        subject = f"#{best_index + 1}" if analysis.noise.size else "it"
        text += f", but {subject} has no noise estimate, so that may be chance. search.confirm: 3 measures the noise."
        return ComparisonResult("no_noise_estimate", text, best_index, difference)
    threshold = z_score * math.hypot(_estimate_score_deviation(analysis), _estimate_score_deviation(best))
    if difference <= threshold:
        text += f", which is within the noise of repeating the searches (up to {threshold:.2g})."
        return ComparisonResult("within_noise", text, best_index, difference, threshold)
    text += f", which exceeds the noise of repeating the searches (up to {threshold:.2g})."
    relation = compare_split(analysis.snapshot, best.snapshot, "val")
    if relation == "different":
        text += " Their validation samples differ, which may be the cause."
    elif relation == "unknown":
        text += " That assumes that both were scored on the same data."
    return ComparisonResult("exceeds_noise", text, best_index, difference, threshold)


def _estimate_score_deviation(analysis: SearchAnalysis) -> float:
    """Estimate the standard deviation of the best score over repetitions of the search.

    A repetition also samples other configs, unless the search tried them all. The range of the top trials' regrets
    estimates that part.
    """
    if analysis.is_exhausted:
        return analysis.noise.size
    regrets = [regret for trial, regret in analysis.regrets.items() if trial.ranked]
    costs = (regrets or list(map(analysis.get_best_cost, analysis.ranking)))[:TOP_TRIAL_COUNT]
    return math.hypot(analysis.noise.size, max(costs) - min(costs))
