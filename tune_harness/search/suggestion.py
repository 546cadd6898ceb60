"""Choosing the next trial's params. The choice depends only on the space, its seed and the experiment's state."""

import random
from collections.abc import Iterator

from tune_harness.experiment.state import ExperimentState, TrialRecord
from tune_harness.search.extrapolation import rank_by_extrapolated_cost
from tune_harness.search.rungs import RungSchedule
from tune_harness.search.samplers import SAMPLERS, Observations, SampleRequest
from tune_harness.space import Choice, Domain, Params, Space, combinations


class ParamsSuggester:
    """Adds what all samplers have in common: the guess, the warm start, the order of a grid, and no duplicates."""

    def __init__(self, space: Space, state: ExperimentState, schedule: RungSchedule) -> None:
        self._space = space
        self._state = state
        self._schedule = schedule
        self._sampler = SAMPLERS[space.base.search.sampler]()
        self._grids_only = not self._sampler.enumerates_all_domains
        self._grid_size = combinations.count_combinations(space.tree, grids_only=self._grids_only)
        self._used_params: set[frozenset[tuple[str, float]]] = set()
        self._indexed_count = 0
        self._sampled_count = 0

    def count_remaining(self) -> int:
        """Return how many more trials the search samples. An enqueued trial counts only by using up a finite space."""
        self._index_new_trials()
        count = self._space.trials - self._sampled_count
        if self._space.size is not None:
            count = min(count, self._space.size - len(self._used_params))
        return max(0, count)

    def suggest_params(self) -> Params:
        """Return params that no trial has. `count_remaining` must be above 0."""
        self._index_new_trials()
        candidates = self._iter_candidates(self._sampled_count)
        return next(params for params in candidates if frozenset(params.items()) not in self._used_params)

    def _index_new_trials(self) -> None:
        for trial in self._state.trials[self._indexed_count :]:
            self._indexed_count += 1
            if not trial.is_enqueued:
                self._sampled_count += 1
            if self._get_params_in_space(trial) == trial.params:
                self._used_params.add(frozenset(trial.params.items()))

    def _iter_candidates(self, index: int) -> Iterator[Params]:
        space = self._space
        fixed = self._get_grid_point(index % self._grid_size)
        initial_values = self._list_initial_values()
        if index < len(initial_values):
            preferred = initial_values[index] | fixed
            yield space.sample_params(lambda domain: preferred.get(domain.key, _get_initial_value(domain)))
        generator = random.Random(f"sampler {space.base.seed} {index}")
        yield from self._sampler.iter_candidates(SampleRequest(space, index, fixed, generator, self._get_observations))
        # The sampler found only duplicates, so the space is finite and nearly exhausted.
        for combination_index in range(space.size or 0):
            yield combinations.get_combination(space.tree, combination_index)

    def _list_initial_values(self) -> list[Params]:
        """Return, for each trial that precedes the sampler's, the values that it takes in place of the guesses."""
        domains = self._space.domains
        initial_values: list[Params] = []
        if any(domain.guess is not None for domain in domains.values()):
            initial_values.append({})
        if warm_start_params := self._state.launch.warm_start_params:
            initial_values.append(self._clip_params(warm_start_params[0]))
        return initial_values

    def _clip_params(self, params: Params) -> Params:
        """Return the nearest value of each domain that `params` has."""
        snapped = {}
        for key, domain in self._space.domains.items():
            if key not in params:
                continue
            if isinstance(domain, Choice):
                snapped[key] = params[key]
            else:
                snapped[key] = domain.snap(params[key])
        return snapped

    def _get_params_in_space(self, trial: TrialRecord) -> Params:
        """An enqueued trial may lie outside the ranges. The sampler observes it at the nearest point inside."""
        return self._clip_params(trial.params) if trial.is_enqueued else trial.params

    def _get_observations(self) -> Observations:
        state = self._state
        ranked = rank_by_extrapolated_cost(state, self._schedule)
        pending = [trial for trial in state.unfinished.values() if not trial.rerun_of and trial not in ranked]
        return Observations(
            ranked=[self._get_params_in_space(trial) for trial in ranked],
            pending=[self._get_params_in_space(trial) for trial in pending],
            warm_start=state.launch.warm_start_params,
        )

    def _get_grid_point(self, position: int) -> Params:
        """Return a point of the grid in its written order, but with the guessed point moved to position 0."""
        guess_index = combinations.find_guess_index(self._space.tree, grids_only=self._grids_only)
        if position == 0:
            index = guess_index
        elif position <= guess_index:
            index = position - 1
        else:
            index = position
        return combinations.get_combination(self._space.tree, index, grids_only=self._grids_only)


def _get_initial_value(domain: Domain) -> float:
    return domain.from_quantile(0.5) if domain.guess is None else domain.guess
