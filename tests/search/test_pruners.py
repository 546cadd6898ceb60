from typing import get_args

import pytest

from tests.search.simulated_search import create_journal, list_epoch_counts, load_space, run_search
from tune_harness.experiment.events import EpochEnded, TrialCreated, TrialState
from tune_harness.search.pruners import PRUNERS, create_pruner
from tune_harness.search.rungs import EpochCost
from tune_harness.space.schema import SearchSpec


def create_peers(space, peer_count, epoch_count, params=None):
    """Return a pruner, and a new trial whose peers have the costs 0, 1, 2 and so on for `epoch_count` epochs."""
    journal = create_journal(space)
    for index in range(peer_count):
        journal.append(TrialCreated(trial=str(index), params=params or {}))
        for epoch in range(1, epoch_count + 1):
            row = {"epoch": epoch, "val_accuracy": -index}
            journal.append(EpochEnded(trial=str(index), state=TrialState.RUNNING, row=row))
    journal.append(TrialCreated(trial="new", params=params or {}))
    return create_pruner(space, journal.state), journal.state.all_trials["new"]


@pytest.mark.parametrize("stop", PRUNERS)
@pytest.mark.parametrize("peer_count", [0, 2, 5, 20])
class TestPrunerContract:
    EPOCHS = 12

    @pytest.fixture
    def setting(self, stop, peer_count):
        space = load_space(epochs=self.EPOCHS, lr={"uniform": [1, 2]}, search={"stop": stop})
        return create_peers(space, peer_count, self.EPOCHS - 1, {"lr": 1.5})

    def test_only_a_rung_stops_a_trial(self, setting):
        pruner, trial = setting
        assert set(pruner.get_averaged_epochs(trial)) <= set(pruner.get_rungs(trial)) <= set(range(1, self.EPOCHS))
        for epoch in set(range(1, self.EPOCHS)) - set(pruner.get_rungs(trial)):
            assert pruner.decide_state(trial, EpochCost(epoch, 99), True) == "running"

    @pytest.mark.parametrize("can_wait", [False, True])
    def test_decision_is_monotonic_in_the_cost(self, setting, peer_count, can_wait):
        pruner, trial = setting
        order = ["running", "pending", "pruned"] if can_wait else ["running", "pruned"]
        costs = [*(rank - 0.5 for rank in range(peer_count + 1)), None]
        for epoch in range(1, self.EPOCHS):
            decisions = [pruner.decide_state(trial, EpochCost(epoch, cost), can_wait) for cost in costs]
            assert decisions[0] != "pruned"
            assert decisions == sorted(decisions, key=order.index)


def test_registry_has_each_pruner_of_the_schema():
    assert set(PRUNERS) == set(get_args(SearchSpec.model_fields["stop"].annotation))


def test_asha_promotes_the_best_third_at_each_rung():
    grid = {"grid": [5, 4, 6, 3, 5.5, 7, 5.2]}
    state = run_search(lambda config, _: config.lr, lr=grid, epochs=9, search={"stop": "asha"}).state
    assert list_epoch_counts(state) == [9, 1, 9, 1, 3, 9, 1]


def test_auto_pauses_the_first_trials_until_they_have_peers():
    grid = {"grid": [1, 2, 3, 4, 5, 6, 7, 8]}
    state = run_search(lambda config, epoch: config.lr + epoch / 100, lr=grid, epochs=9).state
    epoch_counts = list_epoch_counts(state)
    # Plain ASHA trains all of them to the end here, since each is the best so far.
    assert epoch_counts[:4] == [1, 1, 1, 1]
    assert epoch_counts[-1] == 9
    assert {trial.state for trial in state.trials} == {"pruned", "completed"}


def test_auto_does_not_complete_the_best_of_the_first_few_trials():
    # Each block of eight is better than the one before, and has its best first.
    rates = [10 * (index // 8) + 8 - index % 8 for index in range(24)]
    state = run_search(lambda config, epoch: config.lr + epoch / 100, lr={"grid": rates}, epochs=9).state
    completed = [rates[int(trial.id)] for trial in state.trials if trial.state == "completed"]
    assert 28 in completed
    assert min(completed) > 10


@pytest.mark.parametrize(
    ("epochs", "warmup", "expected"),
    [(10, 0, [1, 2, 4]), (40, 0, [2, 4, 8, 16]), (100, 0, [6, 12, 24, 48]), (100, 10, [10, 20, 40])],
)
def test_auto_rungs_start_at_a_fifteenth_or_after_the_warmup(epochs, warmup, expected):
    space = load_space(epochs=epochs, schedule={"warmup_epochs": warmup})
    assert create_pruner(space, create_journal(space).state).schedule.epochs == expected


@pytest.mark.parametrize(
    ("epochs", "warmup", "rung", "promotion_count"),
    [(9, 0, 1, 3), (9, 0, 2, 7), (9, 0, 4, 7), (9, 2, 2, 3), (9, 2, 4, 7), (30, 0, 2, 3), (30, 0, 8, 7)],
)
def test_auto_promotes_a_sixth_from_a_first_rung_and_half_from_later_ones(epochs, warmup, rung, promotion_count):
    space = load_space(epochs=epochs, schedule={"warmup_epochs": {"uniform": [0, 2]}})
    pruner, trial = create_peers(space, 11, rung, {"schedule.warmup_epochs": warmup})
    decisions = [pruner.decide_state(trial, EpochCost(rung, rank - 0.5), False) for rank in range(12)]
    assert decisions == ["running"] * promotion_count + ["pruned"] * (12 - promotion_count)


def test_auto_prunes_nothing_with_fewer_than_three_peers():
    state = run_search(lambda config, _: config.lr, lr={"grid": [3, 2, 1]}, epochs=9).state
    assert [trial.state for trial in state.trials] == ["completed"] * 3


@pytest.mark.parametrize("stop", PRUNERS)
def test_trial_that_cannot_pause_is_never_pending(stop):
    grid = {"grid": [5, 4, 3, 2, 1, 6, 1.5, 2.5]}
    journal = run_search(lambda config, _: config.lr, can_pause=False, lr=grid, epochs=9, search={"stop": stop})
    assert not [event for event in journal.events if isinstance(event, EpochEnded) and event.state == "pending"]
    expected = {"auto": [9, 9, 9, 1, 1, 9, 1, 1], "asha": [9, 1, 1, 1, 1, 9, 1, 1], "none": [9] * 8}
    assert list_epoch_counts(journal.state) == expected[stop]


def test_auto_ignores_scores_inside_the_warmup():
    def run_with_warmup_factor(factor):
        state = run_search(
            lambda config, epoch: config.lr * (1 if epoch >= config.schedule.warmup_epochs else factor),
            search={"sampler": "random"},
            lr={"uniform": [1, 2]},
            schedule={"warmup_epochs": {"uniform": [0, 4]}},
            epochs=16,
        ).state
        assert all(len(trial.history) >= trial.params["schedule.warmup_epochs"] for trial in state.trials)
        return list_epoch_counts(state)

    epoch_counts = run_with_warmup_factor(9)
    assert run_with_warmup_factor(-9) == epoch_counts
    assert {1, 2, 4, 16} <= set(epoch_counts)
