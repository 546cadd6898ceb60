"""The next space to search, derived from a search's results."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from tune_harness.display.describe import describe_score, format_value
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.export.space_file import write_space
from tune_harness.report import space_diagnostics
from tune_harness.report.advice import iter_epoch_count_advice
from tune_harness.report.domains import add_values, format_domain_value, round_bound
from tune_harness.report.search_analysis import SearchAnalysis
from tune_harness.space import Choice, Domain, Range, Space
from tune_harness.space.domains import serialize_domains

_PADDING = 0.12
"""The fraction of the old range that is kept on each side of the good trials."""
_MIN_GOOD_TRIAL_COUNT = 4


def refine_space(
    snapshot: ExperimentSnapshot, to: str | os.PathLike[str], force: bool = False
) -> tuple[Path, list[str]]:
    """Write the next space to search.

    Args:
        snapshot: The search.
        to: The YAML file to write.
        force: Whether to replace an existing file.

    Returns:
        The file's path, and a sentence for each change.

    Raises:
        HarnessError: No trial has a score.
        InputError: `to` is not a local YAML file, or exists and `force` is False.
    """
    analysis = SearchAnalysis(snapshot)
    best_trial = snapshot.get_trial()
    refiner = _SpaceRefiner(analysis, best_trial)
    values = _remove_inactive_keys(serialize_domains(refiner.refine(snapshot.space.tree)))
    heading = (
        f"Refined from a search of {len(snapshot.state.trials):,} trials. The guesses are its best, trial "
        f"{best_trial.id}, with {analysis.objective.metric} {describe_score(analysis.get_score(best_trial))}."
    )
    comments = {"": [heading], "epochs": [advice.text for advice in iter_epoch_count_advice(analysis)]}
    for key, change in refiner.changes.items():
        comments.setdefault(snapshot.space.domains[key].path.partition(".")[0], []).append(change)
    return write_space(values, comments, to, force), list(refiner.changes.values())


class _SpaceRefiner:
    def __init__(self, analysis: SearchAnalysis, best_trial: TrialRecord) -> None:
        self._analysis = analysis
        self._best_params = best_trial.params
        self._optima = {optimum.domain.key: optimum for optimum in space_diagnostics.find_boundary_optima(analysis)}
        self._ineffective_keys = {domain.key for domain in space_diagnostics.find_ineffective_domains(analysis)}
        # If the scores distinguish no trials, the next space must still be a search.
        if self._ineffective_keys >= best_trial.params.keys():
            self._ineffective_keys = set()
        min_count = max(_MIN_GOOD_TRIAL_COUNT, math.isqrt(len(analysis.regrets)))
        self._good_trials = [best_trial]
        for rank, (trial, regret) in enumerate(analysis.regrets.items()):
            if trial.ranked and (rank < min_count or regret < analysis.margin / 2):
                self._good_trials.append(trial)
        self.changes: dict[str, str] = {}
        """By the key of a domain, a sentence on how `refine` changed it."""

    def refine(self, node: Any) -> Any:
        """Return a node of the space's tree with its domains refined."""
        if isinstance(node, dict):
            return {name: self.refine(item) for name, item in node.items()}
        if isinstance(node, list):
            return [self.refine(item) for item in node]
        if not isinstance(node, Range | Choice) or node.key not in self._best_params:
            return node
        if node.key in self._ineffective_keys and _can_drop_options(node):
            return self._replace_with_best_value(node)
        if isinstance(node, Range):
            return self._refine_range(node)
        return self._refine_choice(node)

    def _replace_with_best_value(self, domain: Domain) -> Any:
        value = self._best_params[domain.key]
        text = format_domain_value(domain, value)
        self._record_change(domain, f"fixed at the best trial's {text}, since it made no difference")
        if isinstance(domain, Range):
            return domain.format_value(value)
        return self.refine(domain.options[int(value)])

    def _refine_range(self, domain: Range) -> Range:
        old_bounds = f"{format_domain_value(domain, domain.low)} to {format_domain_value(domain, domain.high)}"
        optimum = self._optima.get(domain.key)
        good_values = [trial.params[domain.key] for trial in self._good_trials if domain.key in trial.params]
        searched = domain
        # The extended bound was validated for the steps of the optimum's domain.
        domain = optimum.domain if optimum and isinstance(optimum.domain, Range) else add_values(domain, good_values)
        has_enough_trials = self._analysis.effect_model is not None
        low, high = domain.low, domain.high
        if has_enough_trials:
            low, high = self._compute_narrowed_bounds(domain, good_values)
        if optimum and optimum.is_upper:
            high = optimum.extended_bound
            change = "widened upwards, since the best trials lay at that edge"
        elif optimum:
            low = optimum.extended_bound
            change = "widened downwards, since the best trials lay at that edge"
        elif domain != searched:
            change = "changed to include enqueued trials that were among the best"
        elif (low, high) != (domain.low, domain.high):
            change = "narrowed to where the best trials lay"
        elif has_enough_trials:
            change = "kept, since good trials span it"
        else:
            change = "kept, since there were too few trials"
        self._record_change(domain, f"{change}; it was {old_bounds}")
        refined = domain.with_bounds(low, high)
        return replace(refined, guess=refined.snap(self._best_params[domain.key]))

    def _compute_narrowed_bounds(self, domain: Range, values: list[float]) -> tuple[float, float]:
        low = domain.from_quantile(max(0, domain.to_quantile(min(values)) - _PADDING))
        high = domain.from_quantile(min(1, domain.to_quantile(max(values)) + _PADDING))
        if domain.value_count is not None:
            index = domain.get_index(self._best_params[domain.key])
            low = min(low, domain.get_value(index - 1))
            high = max(high, domain.get_value(index + 1))
            return max(domain.low, low), min(domain.high, high)
        return max(domain.low, round_bound(low, up=False)), min(domain.high, round_bound(high, up=True))

    def _refine_choice(self, domain: Choice) -> Any:
        kept_indices = []
        changes = []
        for index in range(len(domain.options)):
            if self._should_drop_option(domain, index):
                changes.append(f"dropped {format_domain_value(domain, index)}, which was never near the best")
            else:
                kept_indices.append(index)
        options = [self.refine(domain.options[index]) for index in kept_indices]
        if optimum := self._optima.get(domain.key):
            options.append(optimum.extended_bound)
            extreme = "highest" if optimum.is_upper else "lowest"
            changes.append(f"added {format_value(optimum.extended_bound)}, since the best value was the {extreme}")
        if changes:
            self._record_change(domain, "; ".join(changes))
        if len(options) == 1:
            return options[0]
        return replace(domain, options=tuple(options), guess=kept_indices.index(int(self._best_params[domain.key])))

    def _should_drop_option(self, domain: Choice, index: int) -> bool:
        return (
            _can_drop_options(domain)
            and space_diagnostics.is_poor_option(self._analysis, domain, index)
            and all(trial.params.get(domain.key) != index for trial in self._good_trials)
        )

    def _record_change(self, domain: Domain, change: str) -> None:
        self.changes[domain.key] = f"{domain.key}: {change}."


def _can_drop_options(domain: Domain) -> bool:
    """Return False for a `name` inside another choice, which determines the keys that are valid beside it."""
    return domain.key == domain.path or not domain.path.endswith(".name")


def _remove_inactive_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Remove the keys that a constant `name` made inactive, such as a cosine's milestones. A space rejects them."""
    space = Space(values)
    inactive_keys = [set(space.get_config(params).get_inactive_keys()) for params in space.iter_boundary_params()]
    for section, key in set.intersection(*inactive_keys):
        values[section].pop(key, None)
    return values
