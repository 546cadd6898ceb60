import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from tune_harness.search.gaussian_process import GaussianProcess

GENERATOR = np.random.default_rng(0)
POINTS = GENERATOR.random((20, 3))
QUERIES = GENERATOR.random((7, 3))
OUTCOMES = np.sin(5 * POINTS[:, 0]) + POINTS[:, 1]


def fit_reference(model, noise_variance):
    kernel = model.amplitude * kernels.Matern(model.inverse_squared_length_scales**-0.5, nu=2.5)
    return GaussianProcessRegressor(kernel, alpha=noise_variance, optimizer=None).fit(POINTS, OUTCOMES)


@pytest.mark.parametrize("group_count", [1, 2])
def test_gaussian_process_matches_scikit_learn(group_count):
    groups = np.arange(len(POINTS)) % group_count
    model = GaussianProcess(POINTS, np.zeros(3, bool), OUTCOMES, noise_groups=groups)
    reference = fit_reference(model, model.noise_variances[groups])
    assert model.inverse_squared_length_scales[0] > model.inverse_squared_length_scales[2]
    expected = reference.predict(QUERIES, return_std=True)
    np.testing.assert_allclose(model.predict(QUERIES, POINTS[:0]), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict_mean(QUERIES), expected[0], atol=1e-6)
    gradient = reference.log_marginal_likelihood(reference.kernel_.theta, eval_gradient=True)[1]
    np.testing.assert_allclose(model.compute_log_likelihood_gradient()[:4], np.roll(gradient, -1))


def test_predict_difference_matches_scikit_learn():
    model = GaussianProcess(POINTS, np.zeros(3, bool), OUTCOMES)
    mean, covariance = fit_reference(model, model.noise_variances[0]).predict(QUERIES[:2], return_cov=True)
    signs = np.array([1, -1])
    expected = signs @ mean, np.sqrt(signs @ covariance @ signs)
    assert model.predict_difference(*QUERIES[:2]) == pytest.approx(expected)


def test_noise_groups_get_their_own_variance():
    groups = np.arange(len(POINTS)) % 2
    outcomes = POINTS[:, 0] + groups * np.random.default_rng(1).normal(size=len(POINTS))
    exact, noisy = GaussianProcess(POINTS, np.zeros(3, bool), outcomes, noise_groups=groups).noise_variances
    assert noisy > 10 * exact
