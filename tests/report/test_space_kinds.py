"""The page, the advice and `refine` for each kind of space, of domain and of trial."""

import math

import pytest

from tests.report.journals import COMMAND, FUNCTION, USER_SPACE, TrialSpec, sample_params, write_trials
from tune_harness import Experiment, InputError
from tune_harness.space import Space


def write_scores(path, values, compute_score, extra_trials=(), trial_count=20):
    """Write random trials whose every epoch scores `compute_score(params)`, then `extra_trials`."""
    space = Space.load(values)
    metric = space.base.search.metric or "val_accuracy"
    trials = [
        TrialSpec(params, [{metric: compute_score(params)}] * space.get_epoch_count(params))
        for params in sample_params(values, trial_count)
    ]
    return Experiment(write_trials(path, values, [*trials, *extra_trials]))


def render_page(experiment, tmp_path):
    experiment.report(tmp_path / "page.html")
    return (tmp_path / "page.html").read_text()


def refine_domains(experiment, tmp_path):
    return Space.load(experiment.refine(tmp_path / "next.yaml")).domains


def get_advice_texts(experiment, kind):
    return [advice["text"] for advice in experiment.analysis()["advice"] if advice["kind"] == kind]


@pytest.mark.parametrize(
    ("kind", "file_names", "expected"),
    [
        (FUNCTION, (), "best.yaml"),
        (FUNCTION, ("state.pt",), "best.yaml"),
        (FUNCTION, ("weights.pt",), "best.pt"),
        (COMMAND, ("output/model.bin",), "best/"),
    ],
)
def test_page_of_user_code_claims_no_split_and_reads_no_checkpoint(tmp_path, monkeypatch, kind, file_names, expected):
    values = kind | USER_SPACE | {"search": {"metric": "error", "mode": "min"}}
    trial = TrialSpec({"params.x": 0.5}, [{"error": 0.1234, "lr": 0.1}], file_names=file_names)
    experiment = Experiment(write_trials(tmp_path, values, [trial]))
    monkeypatch.setattr("tune_harness.report.checkpoints.read_checkpoint", lambda *_: pytest.fail("read a checkpoint"))
    page = render_page(experiment, tmp_path)
    assert f"--to {expected}</pre>" in page
    assert "<h3>error</h3>" in page
    assert "<td>0.1234<td>0.5" in page
    assert ("the function package.module:train" if kind is FUNCTION else "the command train") in page
    for text in ("Validation", "Test ", " split", "Learning", "Inside the best trial"):
        assert text not in page
    with pytest.raises(InputError, match="built-in loop"):
        experiment.report(histograms="*")


def test_advice_for_command_names_no_builtin_key(tmp_path):
    rows = [{"reward": float(epoch)} for epoch in range(6)]
    trials = [TrialSpec({"params.x": index / 12}, rows) for index in range(0, 12, 2)]
    trials += [TrialSpec({"params.x": index / 12}, [], "diverged") for index in range(1, 12, 2)]
    experiment = Experiment(write_trials(tmp_path, COMMAND | USER_SPACE | {"epochs": 6}, trials))
    [divergence] = get_advice_texts(experiment, "divergence")
    assert "clip_norm" not in divergence
    [train_longer] = get_advice_texts(experiment, "train_longer")
    assert "12 epochs both in the command and in `epochs`" in train_longer


@pytest.mark.parametrize(
    ("domain", "step"),
    [({"logint": [8, 512]}, 1), ({"int": [16, 512], "step": 16}, 16), ({"uniform": [2, 8], "step": 0.25}, 0.25)],
)
def test_refine_extends_discrete_range_on_its_steps(tmp_path, domain, step):
    values = FUNCTION | USER_SPACE | {"params": {"x": domain}}
    experiment = write_scores(tmp_path, values, lambda params: math.log(params["params.x"]), trial_count=30)
    old = Space.load(values).domains["params.x"]
    new = refine_domains(experiment, tmp_path)["params.x"]
    assert (new.kind, new.step) == (old.kind, old.step)
    assert old.low < new.low <= new.guess <= old.high < new.high
    assert new.low % step == new.high % step == 0


def test_refine_accepts_searched_model_size_and_epochs(tmp_path):
    values = {
        "data": {"source": "digits", "size": {"int": [8, 36]}},
        "model": {"choice": ["resnet18", "resnet34"]},
        "epochs": {"int": [1, 4]},
    }
    experiment = write_scores(tmp_path, values, lambda params: params["data.size"] / 40, trial_count=30)
    page = render_page(experiment, tmp_path)
    assert all(f"Score against {key}" in page for key in ("model", "data.size", "epochs"))
    # Two models allow 32 sizes.
    assert 36 < refine_domains(experiment, tmp_path)["data.size"].high < 40


@pytest.mark.parametrize(("best_epoch_count", "expected_count"), [(6, 0), (9, 1)])
def test_train_longer_requires_longest_searched_epochs(tmp_path, best_epoch_count, expected_count):
    trials = []
    for count in (3, 6, 9):
        final_reward = 2 if count == best_epoch_count else 1
        rows = [{"reward": final_reward * epoch / count} for epoch in range(1, count + 1)]
        trials.append(TrialSpec({"params.x": 0.5, "epochs": count}, rows))
    experiment = Experiment(write_trials(tmp_path, FUNCTION | USER_SPACE | {"epochs": {"int": [3, 9]}}, trials))
    assert len(get_advice_texts(experiment, "train_longer")) == expected_count


@pytest.mark.parametrize("trial_count", [2, 20])
@pytest.mark.parametrize(
    ("domain", "value"),
    [({"uniform": [0, 1]}, 3.0), ({"loguniform": [0.1, 1]}, 0.001), ({"int": [16, 64], "step": 16}, 4)],
)
def test_refine_includes_best_enqueued_value(tmp_path, domain, value, trial_count):
    enqueued = TrialSpec({"params.x": value}, [{"reward": 0.0}], is_enqueued=True)
    values = FUNCTION | USER_SPACE | {"params": {"x": domain}}
    experiment = write_scores(
        tmp_path, values, lambda params: -abs(params["params.x"] - value), [enqueued], trial_count
    )
    assert any("outside its range" in text for text in get_advice_texts(experiment, "boundary"))
    refined = refine_domains(experiment, tmp_path)["params.x"]
    assert 0 <= refined.low <= refined.guess == value <= refined.high


def test_refine_ignores_poor_enqueued_value(tmp_path):
    enqueued = TrialSpec({"params.x": 9.0}, [{"reward": -8.5}], is_enqueued=True)
    experiment = write_scores(
        tmp_path, FUNCTION | USER_SPACE, lambda params: -abs(params["params.x"] - 0.5), [enqueued]
    )
    refined = refine_domains(experiment, tmp_path)["params.x"]
    assert 0 < refined.low < 0.5 < refined.high < 1
    assert ">8</text>" in render_page(experiment, tmp_path), "The axis of params.x must reach the enqueued value."


def test_report_accepts_stopped_and_untrained_trials(tmp_path):
    extra_trials = [
        TrialSpec({"params.x": 0.5}, [{"reward": -0.1}], "stopped"),
        TrialSpec({"params.x": 0.6}, [], "stopped"),
        TrialSpec({"params.x": 0.7}, [], "pruned"),
    ]
    values = FUNCTION | USER_SPACE | {"epochs": 2}
    experiment = write_scores(tmp_path, values, lambda params: -abs(params["params.x"] - 0.5), extra_trials)
    page = render_page(experiment, tmp_path)
    assert "</i>stopped</span>" in page
    assert "unfinished" not in page
    assert '<td>0022<td class="pruned">pruned<td>0<td><td><td>0.7' in page
    assert refine_domains(experiment, tmp_path)["params.x"].guess == experiment.best.config["params"]["x"]
