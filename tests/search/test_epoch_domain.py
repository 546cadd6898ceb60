"""Searches in which `epochs` is a domain."""

import statistics

import pytest

from tests.search.simulated_search import create_journal, load_space, run_search
from tune_harness.experiment.events import TrialCreated
from tune_harness.search.extrapolation import rank_by_extrapolated_cost
from tune_harness.search.pruners import create_pruner

DOMAINS = {"lr": {"uniform": [1, 2]}, "epochs": {"choice": [15, 60]}}


def compute_score_by_epoch(config, epoch):
    """At the same fraction, the longer trial is ahead. Both end at `lr`."""
    return config.lr - 4 * max(0, 1 - epoch / 15)


def compute_score_by_fraction(config, epoch):
    """At the same epoch, the shorter trial is ahead. Both end at `lr`."""
    return config.lr - 4 * (1 - epoch / config.epochs)


def test_rungs_lie_at_the_same_fractions_of_each_trial():
    space = load_space(epochs={"int": [1, 60]})
    journal = create_journal(space, [TrialCreated(trial=str(n), params={"epochs": n}) for n in (60, 15, 4, 1, 120)])
    pruner = create_pruner(space, journal.state)
    rungs = [pruner.get_rungs(trial) for trial in journal.state.trials]
    assert rungs == [(4, 8, 16), (1, 2, 4), (1,), (), (8, 16, 32)]


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["auto", "asha"])
@pytest.mark.parametrize("compute_score", [compute_score_by_epoch, compute_score_by_fraction])
def test_pruner_favors_neither_long_nor_short_trials(compute_score, stop):
    completed_lengths = []
    for seed in range(8):
        state = run_search(compute_score, seed=seed, search={"sampler": "random", "stop": stop}, **DOMAINS).state
        completed = [trial for trial in state.trials if trial.state == "completed"]
        assert all(len(trial.history) == (15, 60)[trial.params["epochs"]] for trial in completed)
        assert len(completed) < len(state.trials) / 2
        completed_lengths += [len(trial.history) for trial in completed]
    assert completed_lengths.count(60) / len(completed_lengths) == pytest.approx(0.5, abs=0.2)


@pytest.mark.parametrize("long_trial_gain", [-3, 0, 3])
def test_extrapolation_ranks_lengths_by_their_final_scores(long_trial_gain):
    def compute_score(config, epoch):
        if epoch < config.epochs:
            return compute_score_by_epoch(config, epoch) - 5
        return config.lr + (long_trial_gain if epoch == 60 else 0)

    values = {"search": {"sampler": "random", "trials": 60}, **DOMAINS}
    state = run_search(compute_score, **values).state
    ranked = rank_by_extrapolated_cost(state, create_pruner(load_space(**values), state).schedule)
    final_scores = [trial.params["lr"] + long_trial_gain * trial.params["epochs"] for trial in ranked]
    assert statistics.correlation(range(60), final_scores, method="ranked") < -0.9


@pytest.mark.parametrize("time_budget", [100, 150, 250])
def test_time_budget_ends_with_the_best_trial_completed(time_budget):
    search = {"sampler": "random", "trials": 999}
    state = run_search(compute_score_by_epoch, time_budget=time_budget, search=search, **DOMAINS).state
    assert time_budget - 60 <= state.elapsed <= time_budget
    assert state.get_best_trial().state == "completed"
