import statistics

import pytest

from tests.search.simulated_search import list_epoch_counts, load_space, run_search
from tune_harness.display.constraints import describe_infeasibility
from tune_harness.experiment.events import TrialState
from tune_harness.search.extrapolation import rank_by_extrapolated_cost
from tune_harness.search.jobs import EndResult
from tune_harness.search.rungs import RungSchedule


def test_constant_metric_violation_prunes_after_the_first_epoch():
    state = run_search(
        lambda config, _: {"val_accuracy": config.lr, "latency_ms": config.lr},
        lr={"grid": [9, 2, 3]},
        epochs=4,
        search={"stop": "none", "constraints": {"latency_ms": {"max": 3}}},
    ).state
    assert list_epoch_counts(state) == [1, 4, 4]
    assert state.get_best_trial().id == "0002"


@pytest.mark.parametrize("stop", ["auto", "asha"])
def test_infeasible_trials_change_no_decision_on_feasible_ones(stop):
    def list_feasible_epoch_counts(rates):
        state = run_search(
            lambda config, _: {"val_accuracy": config.lr, "memory": config.lr},
            lr={"grid": rates},
            epochs=9,
            search={"stop": stop, "constraints": {"memory": {"max": 50}}},
        ).state
        assert state.get_best_trial().best["val_accuracy"] == 8
        return [len(trial.history) for trial in state.trials if trial.best["memory"] <= 50]

    feasible = [5, 4, 6, 3, 8, 7, 2, 1]
    assert list_feasible_epoch_counts([*range(60, 70), *feasible]) == list_feasible_epoch_counts(feasible)


def test_metric_that_becomes_feasible_late_keeps_the_nearest_trials():
    state = run_search(
        lambda config, epoch: {"val_accuracy": -config.lr, "recall": config.lr * epoch / 9},
        lr={"grid": list(range(1, 13))},
        epochs=9,
        search={"constraints": {"recall": {"min": 11}}},
    ).state
    assert state.get_best_trial().best.items() >= {"epoch": 9, "recall": 11}.items()


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["auto", "tpe"])
@pytest.mark.parametrize("is_known_before_training", [False, True])
def test_sampler_finds_the_constrained_optimum(sampler, is_known_before_training):
    """Maximize x * y where x + y <= 0.8. The optimum is 0.16, and 32% of the unit square is feasible."""

    def compute_score(config, epoch):
        size = sum(config.lr)
        if is_known_before_training and size > 0.8:
            return EndResult(TrialState.PRUNED, f"parameter_count={size} is above 0.8")
        return {"val_accuracy": config.lr[0] * config.lr[1], "parameter_count": size}

    def measure_sampler(name):
        search = {"sampler": name, "trials": 30, "constraints": {"parameter_count": {"max": 0.8}}}
        values = {"lr": [{"uniform": [0, 1]}] * 2, "search": search}
        states = [run_search(compute_score, seed=seed, **values).state for seed in range(5)]
        late_sizes = [sum(trial.params.values()) for state in states for trial in state.trials[12:]]
        score = statistics.fmean(state.get_best_trial().best["val_accuracy"] for state in states)
        return score, statistics.fmean(size <= 0.8 for size in late_sizes)

    score, feasible_fraction = measure_sampler(sampler)
    assert measure_sampler("random")[0] < score <= 0.16
    assert feasible_fraction > 0.5


def test_measured_violation_prunes_before_training_and_ranks_by_distance():
    search = {"stop": "none", "constraints": {"parameter_count": {"max": 3000}}}
    values = {"lr": {"grid": [9, 2, 5, 3]}, "epochs": 2, "search": search}
    state = run_search(
        lambda config, _: config.lr, measure=lambda config: {"parameter_count": config.lr * 1000}, **values
    ).state
    assert list_epoch_counts(state) == [0, 2, 0, 2]
    assert (state.trials[0].state, state.trials[0].error) == (
        TrialState.PRUNED,
        "parameter_count is 9,000, but search.constraints requires parameter_count <= 3,000.",
    )
    ranked = rank_by_extrapolated_cost(state, RungSchedule(load_space(**values), []))
    assert [trial.id for trial in ranked] == ["0003", "0001", "0002", "0000"]


def test_latency_noise_changes_no_resumed_trial_and_no_replicate():
    measured_rates = []

    def measure(config):
        measured_rates.append(config.lr)
        return {"latency_ms": measured_rates.count(config.lr)}

    search = {"confirm": 1, "constraints": {"latency_ms": {"max": 1}}}
    rates = {"grid": list(range(1, 14))}
    state = run_search(lambda config, _: config.lr, measure=measure, lr=rates, epochs=4, search=search).state
    assert len(measured_rates) > len(state.all_trials) > len(state.trials)
    assert {(trial.error, trial.measurements["latency_ms"]) for trial in state.all_trials.values()} == {(None, 1)}
    assert state.get_best_trial().id == "0012"


def test_best_epoch_satisfies_measured_and_reported_constraints():
    state = run_search(
        lambda _, epoch: {"val_accuracy": epoch, "val_loss": epoch},
        measure=lambda _: {"latency_ms": 1},
        epochs=4,
        search={"constraints": {"latency_ms": {"max": 1}, "val_loss": {"max": 2}}},
    ).state
    assert state.get_best_trial().best["epoch"] == 2


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        ({"latency_ms": {"max": 1.5}}, "requires latency_ms <= 1.5, but the closest value was 2, in trial 0001."),
        ({"val_accuracy": {"min": 10}}, "requires val_accuracy >= 10, but the closest value was 9, in trial 0000."),
        ({"memory": {"min": 1, "max": 2}}, "requires 1 <= memory <= 2, but no trial reported memory."),
        ({"latency_ms": {"max": 5}, "val_accuracy": {"min": 8}}, "closest value was 3, in trial 0002."),
        (
            {"val_loss": {"max": 2}, "val_accuracy": {"min": 9}},
            "at once. The closest was trial 0001: val_accuracy is 2",
        ),
    ],
)
def test_describe_infeasibility_names_constraint_and_closest_value(constraints, expected):
    state = run_search(
        lambda config, _: {"val_accuracy": config.lr, "val_loss": config.lr},
        measure=lambda config: {"latency_ms": config.lr},
        lr={"grid": [9, 2, 3]},
        search={"constraints": constraints},
    ).state
    assert state.get_best_trial() is None
    assert expected in describe_infeasibility(state)
