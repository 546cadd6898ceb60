"""Gaussian process regression over configs, with priors that make it usable after a few trials.

The kernel is Matérn 5/2 with one length scale for each setting. The sampler and the report both use it.
"""

import math

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_PRIOR_LENGTH_SCALE = 0.6
"""The prior median of a length scale, as a fraction of a range."""
_PRIOR_AMPLITUDE = 1.5
_PRIOR_NOISE_VARIANCE = 0.05
_CATEGORY_SQUARED_DISTANCE = 0.25
"""Between any two options of a categorical setting."""
_PENDING_NOISE_VARIANCE = 1e-6


class GaussianProcess:
    """The posterior given `outcomes`, with the maximum a posteriori length scales, amplitude and noise variances.

    Args:
        points: One row for each observation, with the quantile of each range or the index of a categorical option.
        is_categorical: For each column of `points`, whether its values have no order.
        outcomes: One for each point. They have a variance near 1, and a prior mean of 0.
        noise_groups: For each point, an index from 0. Each group has its own noise variance. By default there is one.
        length_scale_prior_std: The standard deviation of the prior on the logarithm of a length scale.
        step_count: The number of optimizer steps of the fit.
    """

    def __init__(
        self,
        points: Array,
        is_categorical: NDArray[np.bool_],
        outcomes: Array,
        *,
        noise_groups: NDArray[np.int_] | None = None,
        length_scale_prior_std: float = 0.7,
        step_count: int = 12,
    ) -> None:
        self.points = points
        self.is_categorical = is_categorical
        self._outcomes = outcomes
        self._noise_groups = np.zeros(len(points), dtype=int) if noise_groups is None else noise_groups
        self._fit(length_scale_prior_std, step_count)

    def predict(self, points: Array, pending: Array) -> tuple[Array, Array]:
        """Return the posterior means and standard deviations at `points`.

        Args:
            points: Where to predict.
            pending: Points whose outcomes are not known yet. They reduce the deviations, but do not move the means.
        """
        known = np.concatenate([self.points, pending])
        count = len(self.points)
        noise = np.concatenate([self._get_point_noise(), np.full(len(pending), _PENDING_NOISE_VARIANCE)])
        covariance = self._compute_covariance(known, known) + np.diag(noise)
        cross_covariance = self._compute_covariance(points, known)
        mean = cross_covariance[:, :count] @ self._weights
        explained_variance = (cross_covariance @ np.linalg.inv(covariance) * cross_covariance).sum(axis=1)
        return mean, np.sqrt(np.maximum(self.amplitude - explained_variance, 1e-9))

    def predict_mean(self, points: Array) -> Array:
        """Return the posterior means at `points`."""
        return self._compute_covariance(points, self.points) @ self._weights

    def predict_difference(self, first: Array, second: Array) -> tuple[float, float]:
        """Return the posterior mean and standard deviation of the value at `first` minus the value at `second`."""
        pair = np.stack([first, second])
        signs = np.array([1.0, -1.0])
        cross_covariance = signs @ self._compute_covariance(pair, self.points)
        variance = signs @ self._compute_covariance(pair, pair) @ signs
        variance -= cross_covariance @ np.linalg.solve(self.compute_outcome_covariance(), cross_covariance)
        return float(cross_covariance @ self._weights), math.sqrt(max(0.0, variance))

    def compute_outcome_covariance(self, ignored_column: int | None = None) -> Array:
        """Return the prior covariance of the outcomes, with their noise.

        Args:
            ignored_column: A setting to leave out of the kernel.
        """
        distances = self._compute_squared_distances(self.points, self.points)
        if ignored_column is not None:
            distances[:, :, ignored_column] = 0.0
        return self._compute_kernel(distances)[0] + np.diag(self._get_point_noise())

    def compute_log_likelihood_gradient(self, squared_distances: Array | None = None) -> Array:
        """Return the gradient of the log marginal likelihood by the log length scales, amplitude and noise variances.

        Args:
            squared_distances: Those between the points, if they are already computed.
        """
        if squared_distances is None:
            squared_distances = self._compute_squared_distances(self.points, self.points)
        kernel, slope = self._compute_kernel(squared_distances)
        precision = np.linalg.inv(kernel + np.diag(self._get_point_noise()))
        weights = precision @ self._outcomes
        by_covariance = (np.outer(weights, weights) - precision) / 2
        by_length_scale = np.tensordot(by_covariance * slope, squared_distances) * self.inverse_squared_length_scales
        by_noise = np.bincount(self._noise_groups, np.diag(by_covariance)) * self.noise_variances
        return np.array([*by_length_scale, (by_covariance * kernel).sum(), *by_noise])

    def _fit(self, length_scale_prior_std: float, step_count: int) -> None:
        """Maximize the posterior under log-normal priors by Rprop, which uses only the signs of the gradient."""
        column_count = self.points.shape[1]
        counts = np.array([column_count, 1, self._noise_groups.max() + 1])
        length_scale = _PRIOR_LENGTH_SCALE * max(1, column_count / 3) ** 0.5
        prior_mean = np.log(np.repeat([length_scale, _PRIOR_AMPLITUDE, _PRIOR_NOISE_VARIANCE], counts))
        prior_std = np.repeat([length_scale_prior_std, 0.7, 1.0], counts)
        distances = self._compute_squared_distances(self.points, self.points)
        log_values = prior_mean
        step_sizes = np.full_like(prior_mean, 0.3)
        previous_signs = np.zeros_like(prior_mean)
        for _ in range(step_count):
            self._set_hyperparameters(log_values)
            signs = np.sign(self.compute_log_likelihood_gradient(distances) - (log_values - prior_mean) / prior_std**2)
            step_sizes *= np.where(signs * previous_signs < 0, 0.5, 1.0)
            log_values = log_values + signs * step_sizes
            previous_signs = signs
        self._set_hyperparameters(log_values)
        self._weights = np.linalg.solve(self.compute_outcome_covariance(), self._outcomes)

    def _set_hyperparameters(self, log_values: Array) -> None:
        column_count = self.points.shape[1]
        variances = np.exp(log_values[column_count:])
        self.inverse_squared_length_scales = np.exp(-2 * log_values[:column_count])
        self.amplitude = variances[0]
        self.noise_variances = variances[1:]

    def _get_point_noise(self) -> Array:
        return self.noise_variances[self._noise_groups]

    def _compute_covariance(self, first: Array, second: Array) -> Array:
        return self._compute_kernel(self._compute_squared_distances(first, second))[0]

    def _compute_kernel(self, squared_distances: Array) -> tuple[Array, Array]:
        """Return the kernel, and its derivative by a log length scale for each unit of scaled squared distance."""
        distance = np.sqrt(5 * (squared_distances @ self.inverse_squared_length_scales))
        decay = self.amplitude * np.exp(-distance)
        return (1 + distance + distance**2 / 3) * decay, 5 / 3 * (1 + distance) * decay

    def _compute_squared_distances(self, first: Array, second: Array) -> Array:
        """Return an array of shape (first, second, settings)."""
        differences = first[:, None] - second[None]
        return np.where(self.is_categorical, _CATEGORY_SQUARED_DISTANCE * (differences != 0), differences**2)
