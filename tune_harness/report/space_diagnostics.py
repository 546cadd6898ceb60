"""Diagnostics of the space: ranges that are too narrow, settings without an effect, and poor options."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from tune_harness.experiment.events import TrialState
from tune_harness.report.domains import (
    find_extended_bound,
    get_levels,
    get_position,
    is_categorical,
    list_discrete_values,
)
from tune_harness.report.search_analysis import TOP_TRIAL_COUNT, SearchAnalysis
from tune_harness.space import Choice, Domain

_NEAR_BOUND_DISTANCE = 0.25
_FAR_FROM_BOUND_DISTANCE = 0.4
"""Both are fractions of a range."""
_MIN_SIGNIFICANT_EFFECT = 0.2
"""A standard deviation of the effect model's outcome. A constant slope of this size adds up to about one margin."""
_MIN_NO_EFFECT_TRIAL_COUNT = 12
_MAX_NO_EFFECT_BOUND = 0.6
"""In margins: the estimated standard deviation that a setting adds, plus its standard error."""
_MAX_COVERAGE_GAP = 0.5
_MIN_OPTION_TRIAL_COUNT = 4
_MIN_OPTION_FINISHED_COUNT = 2


@dataclass(frozen=True)
class BoundaryOptimum:
    """A bound of a domain toward which the score was still improving."""

    domain: Domain
    is_upper: bool
    extended_bound: float
    """A valid number beyond that bound."""


def find_boundary_optima(analysis: SearchAnalysis) -> list[BoundaryOptimum]:
    """Return the bounds toward which the score improves, except those that are the limit of their key."""
    if analysis.best_trial is None:
        return []
    params = analysis.best_trial.params
    optima = []
    for domain in analysis.domains:
        if domain.key not in params or is_categorical(domain):
            continue
        is_upper = get_position(domain, params[domain.key]) > 0.5
        is_improving = _is_last_level_best if get_levels(domain) else _is_improving_toward_bound
        if not is_improving(analysis, domain, is_upper):
            continue
        bound = find_extended_bound(analysis.space, params, domain, up=is_upper)
        if bound is not None:
            optima.append(BoundaryOptimum(domain, is_upper, bound))
    return optima


def find_ineffective_domains(analysis: SearchAnalysis) -> list[Domain]:
    """Return the domains whose effect the trials show to be small. A failure to detect an effect is not enough."""
    return [domain for domain in analysis.domains if _is_ineffective(analysis, domain)]


def is_poor_option(analysis: SearchAnalysis, domain: Choice, index: int) -> bool:
    """Return whether an option's trials all had a significant regret, including some that were not pruned."""
    regrets = {trial: regret for trial, regret in analysis.regrets.items() if trial.params.get(domain.key) == index}
    finished_count = sum(trial.state in (TrialState.COMPLETED, TrialState.DIVERGED) for trial in regrets)
    return (
        len(regrets) >= _MIN_OPTION_TRIAL_COUNT
        and finished_count >= _MIN_OPTION_FINISHED_COUNT
        and min(regrets.values()) > analysis.margin
        and analysis.importance.get(domain.key, 0) > 0.1
    )


def has_too_few_trials(analysis: SearchAnalysis) -> bool:
    """Return whether more trials are both possible and necessary to estimate the settings' effects."""
    return bool(analysis.domains) and analysis.effect_model is None and not analysis.is_exhausted


def _is_ineffective(analysis: SearchAnalysis, domain: Domain) -> bool:
    model = analysis.effect_model
    trial_count = sum(domain.key in trial.params for trial in analysis.regrets)
    if model is None or trial_count < max(analysis.required_trial_count, _MIN_NO_EFFECT_TRIAL_COUNT):
        return False
    return (
        _is_covered_by_completed_trials(analysis, domain)
        and math.sqrt(analysis.total_effects[domain.key]) < _MIN_SIGNIFICANT_EFFECT / 2
        and sum(model.estimate_effect(domain, completed_only=False)) < _MAX_NO_EFFECT_BOUND
        and sum(model.estimate_effect(domain, completed_only=True)) < _MAX_NO_EFFECT_BOUND
    )


def _is_covered_by_completed_trials(analysis: SearchAnalysis, domain: Domain) -> bool:
    """Return whether completed trials have each discrete value, or lie near both bounds with no large gap between.

    A pruned trial does not count, because a setting may matter only after the epoch at which it was pruned.
    """
    values = {trial.params[domain.key] for trial in analysis.completed if domain.key in trial.params}
    if discrete_values := list_discrete_values(domain):
        return values.issuperset(discrete_values)
    positions = sorted(get_position(domain, value) for value in values)
    if len(positions) < 3:
        return False
    is_near_bounds = max(positions[0], 1 - positions[-1]) <= _NEAR_BOUND_DISTANCE
    return is_near_bounds and float(np.diff(positions).max()) <= _MAX_COVERAGE_GAP


def _is_improving_toward_bound(analysis: SearchAnalysis, domain: Domain, is_upper: bool) -> bool:
    model = analysis.effect_model
    bound = float(is_upper)
    distances = {
        trial: abs(bound - get_position(domain, trial.params[domain.key]))
        for trial in analysis.ranking
        if domain.key in trial.params
    }
    if model is None or statistics.median(list(distances.values())[:TOP_TRIAL_COUNT]) > _NEAR_BOUND_DISTANCE:
        return False
    if any(
        distance > _FAR_FROM_BOUND_DISTANCE and analysis.regrets[trial] < analysis.margin / 2
        for trial, distance in distances.items()
        if trial.state == TrialState.COMPLETED
    ):
        return False
    assert analysis.best_trial
    profile = model.predict_profile(analysis.best_trial, domain, np.linspace(bound, 1 - bound, 21))
    gain, std = model.predict_gain(analysis.best_trial, domain, abs(bound - _FAR_FROM_BOUND_DISTANCE), bound)
    return int(profile.argmin()) <= 1 and gain > 2 * max(_MIN_SIGNIFICANT_EFFECT, std)


def _is_last_level_best(analysis: SearchAnalysis, domain: Domain, is_upper: bool) -> bool:
    """Return whether the best trial at the last level leads by the margin, and the next two levels were tried."""
    levels = get_levels(domain) or []
    if is_upper:
        levels.reverse()
    min_regrets: dict[float | None, float] = {}
    for trial, regret in analysis.regrets.items():
        min_regrets.setdefault(trial.params.get(domain.key), regret)
    if len(levels) < 3 or not all(level in min_regrets for level in levels[:3]):
        return False
    lead = min(min_regrets[level] for level in levels[1:] if level in min_regrets) - min_regrets[levels[0]]
    if lead <= analysis.margin:
        return False
    # With several domains, the lead may be caused by another.
    return len(analysis.domains) == 1 or math.sqrt(analysis.total_effects.get(domain.key, 0)) > _MIN_SIGNIFICANT_EFFECT
