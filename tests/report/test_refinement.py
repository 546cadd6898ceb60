import math
from functools import partial

import pytest

from tests.report.no_effect_rates import compute_score as compute_late_score
from tests.report.searches import SPACE, compute_accuracy, run_simulated_search, write_search
from tune_harness import Experiment, HarnessError, InputError
from tune_harness.space import Space
from tune_harness.space.file import list_shipped_spaces, read_space_file


def refine_search(tmp_path, *arguments, **search):
    snapshot = write_search(tmp_path / "search", *arguments, **search)
    path = Experiment(snapshot).refine(tmp_path / "spaces/next.yaml")
    return snapshot, Space.load(path), path.read_text()


def test_refine_extends_range_to_include_optimum(tmp_path):
    snapshot, space, text = refine_search(tmp_path, partial(compute_accuracy, lr=10))
    rate = space.domains["lr"]
    assert 1e-3 < rate.low < 10 < rate.high
    assert {key: domain.guess for key, domain in space.domains.items()} == snapshot.state.get_best_trial().params
    assert "# lr: widened upwards" in text


@pytest.mark.parametrize("seed", range(5))
def test_refine_narrows_range_around_optimum(tmp_path, seed):
    _, space, _ = refine_search(tmp_path, seed=seed)
    rate, smoothing = space.domains["lr"], space.domains["label_smoothing"]
    assert 1e-4 < rate.low < 0.01 < rate.high < 1
    assert smoothing.low < 0.2 < smoothing.high


def test_refine_fixes_ineffective_setting_and_drops_poor_option(tmp_path):
    def compute_score(config):
        return compute_accuracy(config, smoothing_weight=0) * (0.7 if config.optimizer.name == "sgd" else 1)

    space = SPACE | {"lr": 0.01, "optimizer": {"name": {"choice": ["sgd", "adam"]}, "momentum": 0.8}}
    snapshot, space, text = refine_search(tmp_path, compute_score, space, trials=48, prune=False)
    assert not space.domains
    assert space.base.label_smoothing == snapshot.state.get_best_trial().params["label_smoothing"]
    assert space.base.optimizer.name == "adam"
    assert "since it made no difference" in text


def test_refine_keeps_domains_when_all_trials_tie(tmp_path):
    snapshot, space, _ = refine_search(tmp_path, lambda config: 1.0, noise=0, trials=48, prune=False)
    assert space.domains.keys() == snapshot.space.domains.keys()


@pytest.mark.parametrize("name", list_shipped_spaces())
def test_refine_and_export_reproduce_best_config_of_shipped_space(name, tmp_path):
    written = read_space_file(list_shipped_spaces()[name]) | {"epochs": 4}
    snapshot, space, _ = refine_search(tmp_path, compute_accuracy, written, trials=30)
    exported = Space.load(Experiment(snapshot).export(tmp_path / "best.yaml"))
    best = snapshot.get_config(snapshot.state.get_best_trial()).to_json_dict()
    guessed = space.get_config(space.sample_params(lambda domain: domain.guess)).to_json_dict()
    for config in (guessed, exported.base.to_json_dict()):
        assert config | {"description": "", "search": {}} == best | {"description": "", "search": {}}
    assert exported.trials == 1


def test_refine_writes_relative_paths_to_same_files(tmp_path):
    (photos := tmp_path / "fotos é: #1").mkdir()
    _, space, text = refine_search(tmp_path, space=SPACE | {"data": str(photos), "model": f"{tmp_path}/net.py:make"})
    assert (space.base.data.source, space.base.model.name) == (str(photos), f"{tmp_path}/net.py:make")
    assert str(tmp_path) not in text


def test_refine_and_export_overwrite_only_with_force(tmp_path):
    experiment = Experiment(write_search(tmp_path / "search"))
    (existing := tmp_path / "mine.yaml").write_text("mine")
    for write in (experiment.refine, experiment.export):
        with pytest.raises(InputError, match="force=True"):
            write(existing)
    assert existing.read_text() == "mine"
    assert Space.load(experiment.refine(existing, force=True)).domains


def test_refine_rejects_search_without_score(tmp_path):
    with pytest.raises(HarnessError, match="no trial with a usable model"):
        refine_search(tmp_path, lambda config: None)


@pytest.mark.parametrize("seed", range(4))
def test_refine_keeps_setting_that_matters_late(tmp_path, seed):
    snapshot = run_simulated_search(tmp_path / "search", partial(compute_late_score, is_late=True), seed=seed)
    assert Space.load(Experiment(snapshot).refine(tmp_path / "next.yaml")).domains.keys() == {"lr", "label_smoothing"}


def test_refine_keeps_option_whose_trials_were_all_pruned(tmp_path):
    def compute_score(config, epoch):
        return 0.1 + 0.07 * epoch if config.optimizer.name == "sgd" else 0.8

    space = SPACE | {"optimizer": {"name": {"choice": ["adam", "sgd"]}}}
    snapshot = run_simulated_search(tmp_path / "search", compute_score, space, sampler="random", seed=1)
    states = [trial.state for trial in snapshot.state.trials if trial.params["optimizer.name"] == 1]
    assert len(states) >= 4
    assert set(states) == {"pruned"}
    refined = Space.load(Experiment(snapshot).refine(tmp_path / "next.yaml"))
    assert refined.domains["optimizer.name"].options == ("adam", "sgd")


@pytest.mark.parametrize("domain", [{"logint": [8, 256]}, {"int": [16, 256], "step": 16}])
@pytest.mark.parametrize("optimum", [64, 2000])
def test_refine_keeps_discrete_range_valid(tmp_path, domain, optimum):
    def compute_score(config):
        return 0.9 - 0.1 * abs(math.log(config.batch_size / optimum))

    _, space, _ = refine_search(tmp_path, compute_score, {"data": "digits", "epochs": 8, "batch_size": domain})
    refined = space.domains["batch_size"]
    assert refined.step == domain.get("step")
    assert refined.low <= min(optimum, 300) <= refined.high
