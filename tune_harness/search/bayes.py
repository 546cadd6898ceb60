"""The mathematics of the `auto` sampler: a Latin hypercube, and expected improvement under a Gaussian process."""

import statistics
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from tune_harness.search.extrapolation import subsample_trials
from tune_harness.search.gaussian_process import Array, GaussianProcess
from tune_harness.space import Choice, Domain, Params, Space

DESIGN_SIZE = 7
MIN_OBSERVATIONS = 3
_MAX_OBSERVATIONS = 60
_DESIGN_MARGIN = 0.15
"""The fraction at each end of a range that the Latin hypercube excludes."""
_PRIOR_MEAN_OFFSET = 1.0
"""The prior mean lies this many standard deviations below the mean of the observations."""
_STD_INFLATION = 1.8
"""Increases exploration. Most observations are first epochs, whose optimum is only near that of the last epoch."""
_CANDIDATE_COUNT = 256
_PERTURBATION_STDS = (0.05, 0.12, 0.25)
_GUESS_STD = 0.25
"""Of the prior around a guess, as a fraction of the range."""
_GUESS_WEIGHT = 3
"""Of that prior, in observations."""

_get_threadpool_controller = cache(ThreadpoolController)
_NORMAL = statistics.NormalDist()


def get_design_point(space: Space, index: int, fixed: Params) -> Params:
    """Return point `index` of a sequence of Latin hypercubes of `DESIGN_SIZE` points each.

    Point 0 is the center, because users put a range around the value that they expect to be best.
    """
    margin = _DESIGN_MARGIN if index else 0.5
    block, column = divmod(index, DESIGN_SIZE)
    generator = np.random.default_rng([space.base.seed, block])
    strata = generator.permuted(np.tile(np.arange(DESIGN_SIZE), (len(space.domains), 1)), axis=1)
    design = (strata + generator.random(strata.shape)) / DESIGN_SIZE
    quantiles = {
        key: _apply_margin(domain, quantile, margin)
        for (key, domain), quantile in zip(space.domains.items(), design[:, column].tolist(), strict=True)
    }
    return _convert_quantiles(space, quantiles, fixed)


def rank_candidates(
    space: Space,
    ranked: Sequence[Params],
    warm_start: Sequence[Params],
    pending: Sequence[Params],
    fixed: Params,
    seed: int,
) -> Iterator[Params]:
    """Return random candidates in descending order of the acquisition function.

    Args:
        space: The space to sample.
        ranked: This experiment's trials, best first.
        warm_start: Another experiment's trials, best first.
        pending: The trials that run and have no result yet.
        fixed: The values that every candidate keeps.
        seed: Of the candidates.
    """
    domains = list(space.domains.values())
    own_points, own_targets = _encode_observations(domains, ranked)
    warm_points, warm_targets = _encode_observations(domains, warm_start)
    warm_points[:, -1] = 1
    points = np.concatenate([own_points, warm_points])
    targets = np.concatenate([own_targets, warm_targets])
    top_points = np.concatenate([own_points[:3], warm_points[:1]])
    candidates = _sample_candidates(space, top_points, fixed, np.random.default_rng(seed))
    candidate_points = _encode_params(domains, candidates)
    pending_points = _encode_params(domains, pending[-_MAX_OBSERVATIONS:])
    is_categorical = np.array([*(isinstance(domain, Choice) for domain in domains), True])
    # More threads would only spin on the trials' cores.
    with _get_threadpool_controller().limit(limits=1):
        model = GaussianProcess(points, is_categorical, targets + _PRIOR_MEAN_OFFSET)
        mean, std = model.predict(np.concatenate([candidate_points, points, pending_points]), pending_points)
    count = len(candidates)
    # The incumbent includes the predictions for pending trials, so a candidate next to one has no improvement.
    improvement = _compute_expected_improvement(mean[:count], _STD_INFLATION * std[:count], mean[count:].max())
    log_prior = _compute_log_prior(domains, candidate_points) * _GUESS_WEIGHT / (len(points) + 1)
    acquisition = np.log(np.maximum(improvement, 1e-300)) + log_prior
    return (candidates[index] for index in np.argsort(-acquisition))


def _apply_margin(domain: Domain, quantile: float, margin: float) -> float:
    if isinstance(domain, Choice) or (domain.is_integer and not domain.is_log):
        return quantile
    return margin + quantile * (1 - 2 * margin)


def _compute_expected_improvement(mean: Array, std: Array, incumbent: float) -> Array:
    return std * [z * _NORMAL.cdf(z) + _NORMAL.pdf(z) for z in ((mean - incumbent) / std).tolist()]


def _encode_observations(domains: Sequence[Domain], ranked: Sequence[Params]) -> tuple[Array, Array]:
    """Return the points of a subsample of `ranked`, and the normal scores of their ranks."""
    kept = subsample_trials(ranked, _MAX_OBSERVATIONS)
    targets = [-_NORMAL.inv_cdf((rank + 0.5) / len(kept)) for rank in range(len(kept))]
    return _encode_params(domains, kept), np.array(targets)


def _sample_candidates(space: Space, top_points: Array, fixed: Params, generator: np.random.Generator) -> list[Params]:
    """Sample half of the candidates near `top_points`, and the others uniformly."""
    quantiles = generator.random((_CANDIDATE_COUNT, len(space.domains)))
    nearby = top_points[generator.integers(len(top_points), size=_CANDIDATE_COUNT // 2), :-1]
    for column, domain in enumerate(space.domains.values()):
        if isinstance(domain, Choice):
            nearby[:, column] = (nearby[:, column] + 0.5) / len(domain.options)
    nearby += generator.normal(size=nearby.shape) * generator.choice(_PERTURBATION_STDS, size=(len(nearby), 1))
    quantiles[: len(nearby)] = nearby.clip(0, 1)
    rows = (dict(zip(space.domains, row, strict=True)) for row in quantiles.tolist())
    return [_convert_quantiles(space, row, fixed) for row in rows]


def _convert_quantiles(space: Space, quantiles: Params, fixed: Params) -> Params:
    return space.sample_params(lambda domain: fixed.get(domain.key, domain.from_quantile(quantiles[domain.key])))


def _compute_log_prior(domains: Sequence[Domain], points: Array) -> Array:
    """Return the log density of a Gaussian around the guesses, up to a constant (Hvarfner et al., 2022)."""
    guess = _encode_params(domains, [{domain.key: domain.guess for domain in domains if domain.guess is not None}])
    distances = np.abs(points - guess)[:, :-1]
    distances = np.where([isinstance(domain, Choice) for domain in domains], _GUESS_STD * (distances > 0), distances)
    has_guess = [domain.guess is not None for domain in domains]
    return -((distances[:, has_guess] / _GUESS_STD) ** 2).sum(axis=1) / 2


def _encode_params(domains: Sequence[Domain], params_list: Sequence[Params]) -> Array:
    """Return a row for each params, with a column for each domain and a last one that marks a warm start's trials."""
    rows = [[*(_encode_value(domain, params) for domain in domains), 0] for params in params_list]
    return np.array(rows, dtype=float).reshape(len(params_list), len(domains) + 1)


def _encode_value(domain: Domain, params: Params) -> float:
    if domain.key not in params:
        return 0.5
    if isinstance(domain, Choice):
        return params[domain.key]
    return domain.to_quantile(params[domain.key])
