import itertools
import math
import random
import statistics
from typing import get_args

import pytest

from tests.search.simulated_search import LEARNING_RATES, compute_quadratic_score, load_space, run_search
from tune_harness.experiment.events import TrialCreated
from tune_harness.search.samplers import SAMPLERS, Observations, SampleRequest
from tune_harness.search.scheduler import TrialScheduler
from tune_harness.space import combinations
from tune_harness.space.schema import SearchSpec

CONDITIONAL_DOMAINS = {
    "lr": {"grid": [0.1, 0.2]},
    "batch_size": {"int": [1, 4]},
    "optimizer": {"choice": [{"name": "sgd", "momentum": {"choice": [0, 0.5, 0.9]}}, {"name": "adam"}]},
}


@pytest.mark.parametrize("sampler", SAMPLERS)
class TestSamplerContract:
    def test_candidates_are_valid_repeatable_and_keep_fixed_values(self, sampler):
        space = load_space(search={"sampler": sampler}, **CONDITIONAL_DOMAINS)
        all_params = [combinations.get_combination(space.tree, index) for index in range(space.size)]
        fixed = all_params[-1] if SAMPLERS[sampler].enumerates_all_domains else {"lr": 1}

        def list_candidates(count):
            observations = Observations(ranked=all_params[:count], pending=all_params[20:22], warm_start=[])
            request = SampleRequest(space, count, fixed, random.Random(count), lambda: observations)
            return list(SAMPLERS[sampler]().iter_candidates(request))

        for count in (0, 2, 12):
            candidates = list_candidates(count)
            assert candidates
            assert candidates == list_candidates(count)
            assert all(params in all_params and params.items() >= fixed.items() for params in candidates)

    def test_guess_is_first_and_each_config_is_sampled_once(self, sampler):
        state = run_search(
            lambda config, _: config.batch_size,
            search={"sampler": sampler, "trials": 99},
            lr={"choice": [[1, 2], [3, 4], [5, 6]], "guess": [3, 4]},
            batch_size={"int": [1, 4], "guess": 3},
        ).state
        sampled = [(trial.params["lr"], trial.params["batch_size"]) for trial in state.trials]
        assert sampled[0] == (1, 3)
        assert sorted(sampled) == list(itertools.product(range(3), range(1, 5)))

    def test_logint_and_step_values_lie_on_their_lattice(self, sampler):
        state = run_search(
            lambda config, _: config.batch_size + config.label_smoothing,
            search={"sampler": sampler, "trials": 14},
            batch_size={"logint": [2, 40]},
            label_smoothing={"uniform": [0, 0.3], "step": 0.1},
            optimizer={"choice": ["adam", {"name": "sgd", "momentum": {"uniform": [0.5, 0.9], "step": 0.2}}]},
            model={"args": {"width": {"int": [8, 32], "step": 8}}},
        ).state
        assert len({frozenset(trial.params.items()) for trial in state.trials}) == 14
        for params in (trial.params for trial in state.trials):
            assert type(params["batch_size"]) is int
            assert 2 <= params["batch_size"] <= 40
            assert params["label_smoothing"] in (0, 0.1, 0.2, 0.3)
            assert params["model.args.width"] in (8, 16, 24, 32)
            assert params.get("optimizer[1].momentum") in ((0.5, 0.7, 0.9) if params["optimizer"] else (None,))

    def test_enqueued_trials_are_not_repeated_and_displace_no_config(self, sampler):
        enqueued = [(7, 0), (99, 1), (99, 1), (2, 1)]
        events = [
            TrialCreated(trial=f"{index:04d}", params={"batch_size": size, "lr": rate}, is_enqueued=True)
            for index, (size, rate) in enumerate(enqueued)
        ]
        state = run_search(
            lambda config, _: config.batch_size,
            events=events,
            search={"sampler": sampler},
            batch_size={"int": [1, 5], "guess": 3},
            lr={"grid": [0.1, 0.2]},
        ).state
        sampled = [(trial.params["batch_size"], trial.params["lr"]) for trial in state.trials[len(enqueued) :]]
        assert sampled[0] == (3, 0)
        assert sorted([*sampled, (2, 1)]) == list(itertools.product(range(1, 6), range(2)))
        assert not state.unfinished


def test_enqueued_trials_do_not_count_toward_the_trial_count():
    params = {"lr.0": 50.0, "lr.1": 1e-9}
    events = [TrialCreated(trial="0000", params=params, is_enqueued=True)]
    state = run_search(compute_quadratic_score, events=events, lr=LEARNING_RATES, search={"trials": 9}).state
    assert [trial.state for trial in state.trials] == ["completed"] * 10
    assert state.trials[1].params == pytest.approx({"lr.0": 0.01, "lr.1": 0.01})


def test_registry_has_each_sampler_of_the_schema():
    assert set(SAMPLERS) == set(get_args(SearchSpec.model_fields["sampler"].annotation))


def test_random_sampler_is_uniform_on_each_scale():
    domains = {"lr": LEARNING_RATES[0], "label_smoothing": {"uniform": [0.2, 0.4]}, "batch_size": {"int": [1, 3]}}
    domains["model"] = {"args": {"width": {"logint": [10, 1000]}}}
    state = run_search(lambda *_: 0, search={"sampler": "random", "trials": 600}, **domains).state
    sampled = {key: [trial.params[key] for trial in state.trials] for key in state.trials[0].params}
    assert statistics.median(sampled["model.args.width"]) == pytest.approx(100, rel=0.25)
    assert statistics.median(map(math.log10, sampled["lr"])) == pytest.approx(-2, abs=0.25)
    assert statistics.fmean(sampled["label_smoothing"]) == pytest.approx(0.3, abs=0.01)
    assert [sampled["batch_size"].count(size) for size in (1, 2, 3)] == pytest.approx([200] * 3, abs=40)


def test_bayes_sampler_starts_at_the_center_without_a_guess():
    domains = {"lr": LEARNING_RATES, "label_smoothing": {"uniform": [0.1, 0.3]}}
    state = run_search(compute_quadratic_score, max_trials=5, **domains).state
    assert state.trials[0].params == pytest.approx({"lr.0": 0.01, "lr.1": 0.01, "label_smoothing": 0.2})
    assert len({trial.params["lr.0"] for trial in state.trials}) == 5


def test_bayes_sampler_avoids_pending_trials():
    journal = run_search(compute_quadratic_score, max_trials=8, lr=LEARNING_RATES)
    scheduler = TrialScheduler(load_space(lr=LEARNING_RATES), journal.state)
    points = []
    for _ in range(4):
        journal.append(scheduler.create_trial())
        points.append([math.log10(rate) for rate in journal.state.trials[-1].params.values()])
    assert min(math.dist(*pair) for pair in itertools.combinations(points, 2)) > 0.15


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["auto", "tpe"])
def test_model_based_sampler_beats_random_and_avoids_divergence(sampler):
    def compute_score(config, epoch):
        return None if config.lr[1] > 0.01 else compute_quadratic_score(config, epoch)

    def measure_sampler(name):
        values = {"lr": LEARNING_RATES, "search": {"sampler": name}}
        states = [run_search(compute_score, seed=seed, **values).state for seed in range(6)]
        diverged_count = sum(trial.state == "diverged" for state in states for trial in state.trials[12:])
        return statistics.fmean(state.get_best_trial().best["val_accuracy"] for state in states), diverged_count

    score, diverged_count = measure_sampler(sampler)
    random_score, random_diverged_count = measure_sampler("random")
    assert score > random_score
    assert diverged_count < random_diverged_count / 2
