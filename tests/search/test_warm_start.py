import statistics

import pytest

from tests.search.simulated_search import LEARNING_RATES, compute_quadratic_score, load_space, run_search
from tune_harness.errors import InputError
from tune_harness.experiment.events import LaunchStarted, serialize_event
from tune_harness.experiment.journal import encode_events
from tune_harness.experiment.location import open_storage
from tune_harness.experiment.reader import write_manifest
from tune_harness.search.warm_start import load_warm_start_params


def write_experiment(directory, events, **values):
    storage = open_storage(directory / "source")
    space = load_space(**values).to_json_dict()
    write_manifest(storage, {"name": "source", "space": space, "metric": "val_accuracy", "mode": "max"})
    storage.append_journal(encode_events(map(serialize_event, events)))
    return storage.location


def get_median_score(state):
    return statistics.median(trial.best["val_accuracy"] for trial in state.trials)


def test_warm_start_begins_at_the_best_trial_and_stays_near_the_optimum(tmp_path):
    source = run_search(compute_quadratic_score, lr=LEARNING_RATES)
    location = write_experiment(tmp_path, source.events, lr=LEARNING_RATES)
    values = {"lr": [{"loguniform": [1e-6, 10]}] * 2, "label_smoothing": {"uniform": [0, 0.2]}, "max_trials": 6}
    launch = LaunchStarted(warm_start_params=load_warm_start_params(location, load_space(lr=values["lr"])))
    warm = run_search(compute_quadratic_score, events=[launch], **values).state
    cold = run_search(compute_quadratic_score, **values).state
    assert warm.trials[0].params == source.state.get_best_trial().params | {"label_smoothing": 0.1}
    assert get_median_score(warm) > -1 > get_median_score(cold)


def test_warm_start_matches_options_by_value(tmp_path):
    values = {"lr": {"grid": [0.5, 0.1]}, "batch_size": {"grid": [32, 64]}, "schedule": {"warmup_epochs": "10%"}}
    source = run_search(lambda config, _: config.batch_size - config.lr, **values)
    location = write_experiment(tmp_path, source.events, **values)
    space = load_space(
        lr=LEARNING_RATES, batch_size={"choice": [64, 16]}, schedule={"warmup_epochs": {"uniform": ["0%", "20%"]}}
    )
    params_list = load_warm_start_params(location, space)
    assert params_list[0] == {"lr.0": 0.1, "lr.1": 0.1, "batch_size": 0, "schedule.warmup_epochs": 10}
    assert "batch_size" not in params_list[-1]
    with pytest.raises(InputError, match="no value for any setting"):
        load_warm_start_params(location, load_space(model={"args": {"width": {"int": [8, 32]}}}))
