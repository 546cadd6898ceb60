"""Diagnostics of the trainings: divergence, ties within the noise, and the epoch count."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from tune_harness.experiment.events import TrialState
from tune_harness.experiment.state import TrialRecord
from tune_harness.report.domains import get_position, is_categorical
from tune_harness.report.search_analysis import SearchAnalysis
from tune_harness.space import Domain

_FREQUENT_DIVERGENCE_FRACTION = 0.2
_MIN_SEPARATION = 0.6
_MAX_LR_RATIO = 2.0


@dataclass(frozen=True)
class DivergenceRegion:
    """A condition on one setting, and the trials that meet it."""

    domain: Domain
    relation: str
    value: float
    diverged_count: int
    trial_count: int
    separation: float
    """The fraction of the diverged trials that meet the condition, minus the fraction of the others that do."""


@dataclass(frozen=True)
class NearbyDivergence:
    """A diverged trial whose learning rates exceed the best trial's, none by more than `_MAX_LR_RATIO`."""

    trial: TrialRecord
    key: str
    best_lr: float
    diverged_lr: float


@dataclass(frozen=True)
class LateImprovement:
    """The top trials' `gain` in score after `start_epoch`."""

    start_epoch: int
    epoch_count: int
    gain: float


@dataclass(frozen=True)
class EarlyPeak:
    """The top trials' `decline` in score after `peak_epoch`."""

    peak_epoch: int
    epoch_count: int
    decline: float


def is_divergence_frequent(analysis: SearchAnalysis) -> bool:
    count = len(analysis.diverged)
    total = count + len(analysis.ranking)
    return count > 0 and count >= min(total, max(2, _FREQUENT_DIVERGENCE_FRACTION * total))


def find_divergence_region(analysis: SearchAnalysis) -> DivergenceRegion | None:
    """Return the condition that best separates the diverged trials from the others, if one does so well."""
    if not analysis.ranking or not analysis.diverged:
        return None
    regions = (region for domain in analysis.domains for region in _iter_regions(analysis, domain))
    separating = (region for region in regions if region.separation >= _MIN_SEPARATION)
    return max(separating, key=lambda region: region.separation, default=None)


def find_nearby_divergence(analysis: SearchAnalysis) -> NearbyDivergence | None:
    """Return the divergence whose learning rates are closest to the best trial's. It needs the built-in loop."""
    best_trial = analysis.best_trial
    if best_trial is None or not analysis.space.is_builtin:
        return None
    best_config = analysis.space.get_config(best_trial.params)
    ratios = {}
    for trial in analysis.diverged:
        pairs = list(zip(best_config.rates, analysis.space.get_config(trial.params).rates, strict=True))
        ratio, group = max((_compute_lr_ratio(*pair), group) for group, pair in enumerate(pairs))
        if 1 < ratio <= _MAX_LR_RATIO:
            key = f"lr.{group}" if isinstance(best_config.lr, list) else "lr"
            ratios[ratio] = NearbyDivergence(trial, key, *pairs[group])
    return ratios[min(ratios)] if ratios else None


def is_best_trial_replicated(analysis: SearchAnalysis) -> bool:
    return bool(analysis.best_trial and analysis.snapshot.state.get_replicate_statistics(analysis.best_trial))


def find_tied_trials(analysis: SearchAnalysis) -> list[TrialRecord]:
    """Return the trials within the noise of the best: by the replicates' means if there are any, else by score."""
    best_trial = analysis.best_trial
    if best_trial is None:
        return []
    state = analysis.snapshot.state
    if is_best_trial_replicated(analysis):
        results = {trial: state.get_replicate_statistics(trial) for trial in state.get_top_trials()}
        scores = {trial: result["mean"] for trial, result in results.items() if result}
    else:
        scores = {trial: analysis.get_score(trial) for trial in analysis.ranking}
    best_score = scores.pop(best_trial, analysis.get_score(best_trial))
    return [trial for trial, score in scores.items() if abs(score - best_score) < analysis.noise.size]


def check_epoch_count(analysis: SearchAnalysis) -> LateImprovement | EarlyPeak | None:
    """Return the evidence that the top trials' epoch count is too low or too high, if there is any."""
    if not analysis.top_trials:
        return None
    epoch_count = len(analysis.top_trials[0].history)
    if epoch_count < 3:
        return None
    trials = [trial for trial in analysis.top_trials if len(trial.history) == epoch_count]

    def compute_gain_after(epoch: int) -> float:
        return statistics.median_low(
            analysis.get_best_cost(trial, epoch) - analysis.get_best_cost(trial) for trial in trials
        )

    min_change = analysis.noise.size
    if math.isfinite(total_gain := compute_gain_after(1)):
        # A curve without noise never stops improving entirely.
        min_change = max(min_change, 0.01 * total_gain)
    planned_count = analysis.space.get_epoch_count(trials[0].params)
    late_epoch = epoch_count * 2 // 3
    late_gain = compute_gain_after(late_epoch)
    final_gain = compute_gain_after(min(epoch_count - 1, math.ceil(epoch_count * 0.8)))
    # If `epochs` is searched, a longer trial that scored worse is evidence against training for longer.
    is_longest = all(analysis.space.get_epoch_count(trial.params) <= planned_count for trial in analysis.completed)
    if is_longest and math.inf > late_gain > 2 * min_change and final_gain > min_change / 2:
        return LateImprovement(late_epoch, epoch_count, late_gain)
    peak_epoch = statistics.median_high(trial.best["epoch"] for trial in trials if trial.best)
    decline = statistics.median_low(
        _compute_final_cost(analysis, trial) - analysis.get_best_cost(trial) for trial in trials
    )
    if peak_epoch <= late_epoch and decline > 3 * min_change:
        return EarlyPeak(peak_epoch, epoch_count, decline)
    return None


def _compute_final_cost(analysis: SearchAnalysis, trial: TrialRecord) -> float:
    """Return the median cost of the last quarter of the trial's epochs."""
    scores = [score for row in trial.history if (score := row.get(analysis.objective.metric)) is not None]
    return analysis.objective.to_cost(statistics.median(scores[-max(1, len(scores) // 4) :]))


def _compute_lr_ratio(best_lr: float, diverged_lr: float) -> float:
    if best_lr:
        return diverged_lr / best_lr
    return math.inf if diverged_lr else 0.0


def _iter_regions(analysis: SearchAnalysis, domain: Domain) -> Iterator[DivergenceRegion]:
    trials = [trial for trial in (*analysis.diverged, *analysis.ranking) if domain.key in trial.params]
    outcomes: dict[float, list[bool]] = {}
    for trial in sorted(trials, key=lambda trial: get_position(domain, trial.params[domain.key])):
        outcomes.setdefault(trial.params[domain.key], []).append(trial.state == TrialState.DIVERGED)
    if is_categorical(domain):
        scans = [("at", [value]) for value in outcomes]
    else:
        scans = [("at or above", list(reversed(outcomes))), ("at or below", list(outcomes))]
    for relation, values in scans:
        diverged_count = 0
        trial_count = 0
        for value in values:
            diverged_count += sum(outcomes[value])
            trial_count += len(outcomes[value])
            other_fraction = (trial_count - diverged_count) / len(analysis.ranking)
            separation = diverged_count / len(analysis.diverged) - other_fraction
            yield DivergenceRegion(domain, relation, value, diverged_count, trial_count, separation)
