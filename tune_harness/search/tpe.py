"""Optuna's tree-structured Parzen estimator, asked through a study that is rebuilt for each suggestion."""

import warnings
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from tune_harness.search.extrapolation import subsample_trials
from tune_harness.space import Choice, Domain, Params, Space

MIN_OBSERVATIONS = 6
_MAX_OBSERVATIONS = 150


def suggest_params(
    space: Space, ranked: Sequence[Params], pending: Sequence[Params], fixed: Params, seed: int
) -> Params:
    """Return the next params, given the `ranked` trials, best first, and the `pending` ones that have no result."""
    observed = subsample_trials(ranked, _MAX_OBSERVATIONS)
    distributions = {key: _create_distribution(domain) for key, domain in space.domains.items()}

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(n_startup_trials=0, multivariate=True, constant_liar=True, seed=seed)
    study = optuna.create_study(sampler=sampler)
    for rank, params in enumerate([*observed, *pending]):
        active = {key: distributions[key] for key in params}
        if rank < len(observed):
            study.add_trial(create_trial(state=TrialState.COMPLETE, value=rank, params=params, distributions=active))
        else:
            study.add_trial(create_trial(state=TrialState.RUNNING, params=params, distributions=active))
    trial = study.ask()
    return space.sample_params(
        lambda domain: fixed[domain.key] if domain.key in fixed else _suggest_value(trial, domain)
    )


def _create_distribution(domain: Domain) -> BaseDistribution:
    if isinstance(domain, Choice):
        return CategoricalDistribution(range(len(domain.options)))
    high = domain.snap(domain.high)
    if domain.is_integer:
        return IntDistribution(int(domain.low), int(high), log=domain.is_log, step=int(domain.step or 1))
    return FloatDistribution(domain.low, high, log=domain.is_log, step=domain.step)


def _suggest_value(trial: optuna.Trial, domain: Domain) -> float:
    if isinstance(domain, Choice):
        return trial.suggest_categorical(domain.key, range(len(domain.options)))
    high = domain.snap(domain.high)
    if domain.is_integer:
        return trial.suggest_int(domain.key, int(domain.low), int(high), log=domain.is_log, step=int(domain.step or 1))
    # Optuna's multiple of the step may differ from the domain's in the last digit.
    return domain.snap(trial.suggest_float(domain.key, domain.low, high, log=domain.is_log, step=domain.step))
