"""The statistics of a search that the advice, the refinement and the plots share."""

import math
import statistics
from functools import cached_property

from tune_harness.experiment.events import TrialState
from tune_harness.experiment.ranking import LastEpoch
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.report.domains import add_values
from tune_harness.report.effects import EffectModel
from tune_harness.report.noise import estimate_noise
from tune_harness.space import Choice, Domain

TOP_TRIAL_COUNT = 3
_MAX_REFERENCE_TRIAL_COUNT = 50


class SearchAnalysis:
    """Makes completed, pruned and diverged trials comparable. The expensive parts are computed on first use."""

    def __init__(self, snapshot: ExperimentSnapshot) -> None:
        self.snapshot = snapshot
        self.space = snapshot.space
        self.objective = snapshot.objective
        self.has_validation = not isinstance(snapshot.objective, LastEpoch)
        """False for a training that includes its validation split."""
        self.ranking = snapshot.state.rank_trials()
        self.best_trial = snapshot.state.get_best_trial()
        self.completed = [trial for trial in self.ranking if trial.state == TrialState.COMPLETED]
        self.diverged = [trial for trial in snapshot.state.trials if trial.state == TrialState.DIVERGED]
        self.infeasible = set(filter(self._is_infeasible, snapshot.state.trials))
        """The trials that violate `search.constraints`. They are not in `ranking`."""
        self.is_exhausted = sum(trial.ended for trial in snapshot.state.trials) >= (self.space.size or math.inf)
        """Whether the search has tried every config of the space."""
        self.top_trials = self.completed[:TOP_TRIAL_COUNT]
        self.noise = estimate_noise(snapshot, self.top_trials or self.ranking[:1])
        self.domains = [
            domain
            for domain in map(self._add_enqueued_values, self.space.domains.values())
            if (len(domain.options) > 1 if isinstance(domain, Choice) else domain.low < domain.high)
        ]
        """Those with more than one value. A range also has the values of the enqueued trials."""
        self.required_trial_count = min(6 + 2 * len(self.domains), max(6, self.space.size or 10**9))
        """For `effect_model`."""

    def get_score(self, trial: TrialRecord) -> float:
        """Return the score of the trial's best epoch."""
        assert trial.best
        return trial.best[self.objective.metric]

    def get_best_cost(self, trial: TrialRecord, epoch_count: int | None = None) -> float:
        """Return the lowest cost in the trial's first `epoch_count` epochs, by default all. Infinite if none."""
        best_row = self.objective.select_best(trial.history[:epoch_count], trial.measurements)
        return self.objective.to_cost(best_row[self.objective.metric]) if best_row else math.inf

    @cached_property
    def regrets(self) -> dict[TrialRecord, float]:
        """By trial, best first, its final cost minus the lowest. A diverged trial gets the largest regret.

        An incomplete trial is assumed to gain as much as the median completed trial did after the same epoch, up
        to its own epoch count.
        """
        if not self.completed:
            return {}
        costs = {trial: self.objective.to_cost(self.get_score(trial)) for trial in self.ranking}
        min_cost = min(costs.values())
        references = self.completed[:: math.ceil(len(self.completed) / _MAX_REFERENCE_TRIAL_COUNT)]
        epoch_counts = {trial: self.space.get_epoch_count(trial.params) for trial in self.ranking}
        remaining_gains = {
            epoch: statistics.median(self.get_best_cost(trial, epoch) - costs[trial] for trial in references)
            for epoch in {len(trial.history) for trial in self.ranking}.union(epoch_counts.values())
        }
        regrets = {}
        for trial, cost in costs.items():
            gain = 0.0
            if trial.state != TrialState.COMPLETED:
                gain = remaining_gains[len(trial.history)] - remaining_gains[epoch_counts[trial]]
            if math.isfinite(gain):
                regrets[trial] = max(0.0, cost - gain - min_cost)
        max_regret = max(*regrets.values(), 10 * self.noise.size) or 1.0
        regrets |= dict.fromkeys(self.diverged, max_regret)
        return dict(sorted(regrets.items(), key=lambda item: item[1]))

    @cached_property
    def margin(self) -> float:
        """The smallest significant difference in score: twice the noise, or 5% of the median regret if larger."""
        regrets = [regret for regret in self.regrets.values() if regret]
        return max(2 * self.noise.size, 0.05 * statistics.median(regrets or [1e-9]))

    @cached_property
    def effect_model(self) -> EffectModel | None:
        """None if there are too few trials."""
        if not self.domains or len(self.regrets) < self.required_trial_count:
            return None
        return EffectModel(self.domains, {trial: regret / self.margin for trial, regret in self.regrets.items()})

    @cached_property
    def total_effects(self) -> dict[str, float]:
        """By the key of a domain. Empty without an `effect_model`."""
        if self.effect_model is None:
            return {}
        return {domain.key: self.effect_model.compute_total_effect(domain) for domain in self.domains}

    @property
    def importance(self) -> dict[str, float]:
        """Each setting's fraction of the total effects, largest first. All are 0 if no setting has an effect."""
        total = sum(self.total_effects.values())
        ordered = sorted(self.total_effects.items(), key=lambda item: -item[1])
        return {key: effect / total if total > 1e-12 else 0.0 for key, effect in ordered}

    def _is_infeasible(self, trial: TrialRecord) -> bool:
        if trial.ranked:
            return self.snapshot.state.compute_violation(trial) > 0
        return bool(self.space.base.search.find_violated_constraints(trial.measurements))

    def _add_enqueued_values(self, domain: Domain) -> Domain:
        if isinstance(domain, Choice):
            return domain
        enqueued = [trial for trial in self.snapshot.state.trials if trial.is_enqueued and domain.key in trial.params]
        return add_values(domain, [trial.params[domain.key] for trial in enqueued])
