"""The effect of each setting on the regret of a trial, from a Gaussian process."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tune_harness.experiment.events import TrialState
from tune_harness.experiment.state import TrialRecord
from tune_harness.report.domains import get_position, is_categorical, list_discrete_values
from tune_harness.search.gaussian_process import Array, GaussianProcess
from tune_harness.space import Domain

_MAX_FITTED_TRIAL_COUNT = 160
_MAX_ORIGIN_COUNT = 48
_LENGTH_SCALE_PRIOR_STD = 2.0
"""Wider than the sampler's, so that a setting without an effect can get a length scale far beyond its range."""
_FIT_STEP_COUNT = 24
_RIDGE = 1e-4
"""Gives an effect that the trials cannot show a large standard error."""


class EffectModel:
    """A model of `log(1 + regret / margin)`. The logarithm keeps a few very poor trials from dominating the fit.

    Trials that did not complete have estimated regrets, and so a noise variance of their own.

    Args:
        domains: The searched settings.
        regrets: By trial, best first, in margins.
    """

    def __init__(self, domains: Sequence[Domain], regrets: Mapping[TrialRecord, float]) -> None:
        self._domains = list(domains)
        self._trials = list(regrets)[:: math.ceil(len(regrets) / _MAX_FITTED_TRIAL_COUNT)]
        self._is_completed = np.array([trial.state == TrialState.COMPLETED for trial in self._trials])
        outcomes = np.log1p([regrets[trial] for trial in self._trials])
        self._outcome_std = float(outcomes.std()) or 1.0
        self._outcomes = (outcomes - outcomes.mean()) / self._outcome_std
        self._process = GaussianProcess(
            np.array([self._encode(trial) for trial in self._trials]),
            np.array([is_categorical(domain) for domain in domains]),
            self._outcomes,
            noise_groups=(self._is_completed != self._is_completed[0]).astype(int),
            length_scale_prior_std=_LENGTH_SCALE_PRIOR_STD,
            step_count=_FIT_STEP_COUNT,
        )

    def predict_profile(self, trial: TrialRecord, domain: Domain, positions: Array) -> Array:
        """Return the outcomes, up to a constant, of the trial's config with `domain` at each of `positions`."""
        points = self._replace_column(self._encode(trial)[None], domain, positions)
        return self._process.predict_mean(points) * self._outcome_std

    def predict_gain(self, trial: TrialRecord, domain: Domain, start: float, end: float) -> tuple[float, float]:
        """Return the decrease of the outcome as `domain` moves from `start` to `end`, and its standard deviation."""
        points = self._replace_column(self._encode(trial)[None], domain, np.array([start, end]))
        mean, std = self._process.predict_difference(*points)
        return mean * self._outcome_std, std * self._outcome_std

    def compute_total_effect(self, domain: Domain) -> float:
        """Return Sobol's total effect: the variance of the outcome along `domain`, averaged over the trials."""
        origins = self._process.points[:: math.ceil(len(self._trials) / _MAX_ORIGIN_COUNT)]
        outcomes = self._process.predict_mean(self._replace_column(origins, domain, _list_positions(domain)))
        return float(outcomes.reshape(len(origins), -1).var(axis=1).mean()) * self._outcome_std**2

    def estimate_effect(self, domain: Domain, *, completed_only: bool) -> tuple[float, float]:
        """Estimate the standard deviation, in margins, that `domain` adds to the score of a good trial.

        The effect is a parabola, or a level for each option. It is fitted by generalized least squares, with the
        other settings' effects as correlated noise.

        Args:
            domain: The setting.
            completed_only: Estimate an effect that appears late in training, and so in completed trials alone.

        Returns:
            The estimate and its standard error.
        """
        column = self._domains.index(domain)
        predictions = self._process.predict_mean(self._process.points) * self._outcome_std
        # The derivative of the logarithm: a difference in score changes a poor trial's outcome less.
        sensitivity = np.exp(predictions.min() - predictions) * [domain.key in trial.params for trial in self._trials]
        if completed_only:
            sensitivity *= self._is_completed
        grid_basis = _compute_basis(domain, _list_positions(domain))
        basis_mean = grid_basis.mean(axis=0)
        design = (_compute_basis(domain, self._process.points[:, column]) - basis_mean) * sensitivity[:, None]
        weighted_design = np.linalg.solve(self._process.compute_outcome_covariance(column), design).T
        covariance = np.linalg.inv(weighted_design @ design + _RIDGE * np.eye(design.shape[1]))
        grid_design = grid_basis - basis_mean
        effect = float((grid_design @ covariance @ weighted_design @ self._outcomes).std())
        error = math.sqrt(np.trace(grid_design @ covariance @ grid_design.T) / len(grid_design))
        return effect * self._outcome_std, error * self._outcome_std

    def _encode(self, trial: TrialRecord) -> Array:
        """Return the trial's positions. An inactive setting gets 0.5, which is no index of an option."""
        params = trial.params
        return np.array([get_position(one, params[one.key]) if one.key in params else 0.5 for one in self._domains])

    def _replace_column(self, origins: Array, domain: Domain, positions: Array) -> Array:
        """Return a point for each of `origins` with `domain` at each of `positions`."""
        points = np.repeat(origins, len(positions), axis=0)
        points[:, self._domains.index(domain)] = np.tile(positions, len(origins))
        return points


def _list_positions(domain: Domain) -> Array:
    if values := list_discrete_values(domain):
        return np.array([get_position(domain, value) for value in values])
    return np.linspace(0, 1, 11)


def _compute_basis(domain: Domain, positions: Array) -> Array:
    """Return an indicator of each value but the first of a discrete domain, or else the terms of a parabola."""
    if list_discrete_values(domain):
        return (positions[:, None] == _list_positions(domain)[1:]).astype(float)
    return np.stack([positions, positions**2], axis=1)
