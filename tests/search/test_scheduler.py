import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.search.simulated_search import LEARNING_RATES, compute_quadratic_score, run_search
from tune_harness.experiment.state import ExperimentState


@pytest.mark.parametrize(("sampler", "stop"), [("random", "none"), ("tpe", "asha"), ("auto", "auto")])
def test_resumed_search_makes_the_same_decisions(sampler, stop):
    values = {"lr": LEARNING_RATES, "epochs": 9, "search": {"sampler": sampler, "stop": stop, "trials": 14}}
    first_events = run_search(compute_quadratic_score, max_trials=9, **values).events
    resumed = run_search(compute_quadratic_score, events=first_events, **values)
    assert resumed.events == run_search(compute_quadratic_score, **values).events


def test_replicates_decide_the_best_trial():
    def compute_score(config, epoch):
        return 9 if config.lr == 1 and config.seed == 0 else config.lr + config.seed % 7 / 100

    state = run_search(compute_score, lr={"grid": [1, 2, 3, 4, 5]}, search={"confirm": 2}).state
    assert len(state.trials) == 5
    assert state.rank_trials()[0].id == "0000"
    assert state.get_best_trial().id == "0004"
    assert state.get_replicate_statistics(state.get_best_trial())["mean"] == pytest.approx(5.03, abs=0.03)


@pytest.mark.slow
@given(st.integers(0, 99), st.integers(2, 100), st.integers(1, 40))
def test_search_ends_with_the_best_trial_completed_and_pauses_few(seed, epochs, trials):
    values = {"lr": LEARNING_RATES, "seed": seed, "epochs": epochs, "search": {"sampler": "random", "trials": trials}}
    journal = run_search(compute_quadratic_score, **values)
    assert not journal.state.unfinished
    assert journal.state.get_best_trial().state == "completed"
    replayed = ExperimentState(journal.state.objective)
    for event in journal.events:
        replayed.apply(event)
        assert len(replayed.unfinished) <= 12


@pytest.mark.slow
@pytest.mark.parametrize("time_budget", [12, 25, 40, 77])
@pytest.mark.parametrize(("confirm", "epochs"), [(0, 9), (1, 9), (0, 45)])
def test_time_budget_ends_with_the_best_trial_completed(time_budget, confirm, epochs):
    time_budget *= epochs // 9
    state = run_search(
        lambda config, epoch: compute_quadratic_score(config, epoch) + epoch,
        time_budget=time_budget,
        lr=LEARNING_RATES,
        epochs=epochs,
        search={"trials": 999, "confirm": confirm},
    ).state
    assert state.elapsed <= time_budget
    assert state.get_best_trial().state == "completed"
    assert sum(trial.state == "running" for trial in state.trials) <= 1
    assert time_budget < 77 or not confirm or state.get_replicate_statistics(state.get_best_trial())
