import math
from functools import partial

import pytest
from scipy.stats import binomtest

from tests.report.no_effect_rates import PENALTIES, count_no_effect_advice
from tests.report.searches import SPACE, compute_accuracy, write_search
from tests.report.synthetic_objectives import (
    FAULTY_SEARCHES,
    SOUND_SEARCHES,
    compute_interaction_accuracy,
    count_advice,
    make_diverging_objective,
)
from tune_harness import Experiment
from tune_harness.report.advice import get_advice
from tune_harness.report.noise import compute_wilson_interval

SEED_COUNT = 8


def get_advice_text(snapshot, kind):
    return " ".join(advice.text for advice in get_advice(snapshot) if advice.kind == kind)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND_SEARCHES)
def test_advice_on_sound_search_is_only_about_ties(name, tmp_path):
    assert count_advice(tmp_path, SEED_COUNT, **SOUND_SEARCHES[name]).keys() <= {("noise", None)}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY_SEARCHES)
def test_advice_detects_known_fault(name, tmp_path):
    expected, search = FAULTY_SEARCHES[name]
    # The absence of an effect needs more evidence than its presence.
    min_count = {"no_effect": SEED_COUNT // 4, "noise": SEED_COUNT * 3 // 4}.get(expected[0], SEED_COUNT)
    assert count_advice(tmp_path, SEED_COUNT, **search)[expected] >= min_count


def test_advice_reports_no_tie_for_clear_best(tmp_path):
    grid = {"data": "digits", "epochs": 12, "lr": {"grid": [1e-4, 1e-3, 1e-2, 0.1, 1]}}
    assert get_advice(write_search(tmp_path, space=grid, prune=False)) == []


def test_no_effect_is_not_advised_for_interaction(tmp_path):
    assert not any(
        kind == "no_effect" for kind, _ in count_advice(tmp_path, SEED_COUNT, objective=compute_interaction_accuracy)
    )


def test_boundary_advice_names_direction(tmp_path):
    assert "upper edge of its range (0.0001 to 1)" in get_advice_text(
        write_search(tmp_path, partial(compute_accuracy, lr=10)), "boundary"
    )
    grid = {"data": "digits", "lr": {"grid": [0.01, 0.1, 1]}}
    assert "down to 0.001" in get_advice_text(
        write_search(tmp_path / "grid", partial(compute_accuracy, lr=1e-3), grid), "boundary"
    )


def test_boundary_advice_ignores_limit_of_key(tmp_path):
    space = SPACE | {"label_smoothing": {"uniform": [0, 0.3]}}
    assert ("boundary", "label_smoothing") not in count_advice(
        tmp_path, 4, objective=partial(compute_accuracy, smoothing=-0.2), space=space
    )


def test_divergence_advice_names_nearby_rate(tmp_path):
    grid = {"data": "digits", "lr": {"grid": [0.001, 0.003, 0.01, 0.015]}}
    text = get_advice_text(write_search(tmp_path, make_diverging_objective(0.012), grid, prune=False), "divergence")
    assert "The best lr, 0.01, is next to 0.015" in text


def test_advice_reports_too_few_trials(tmp_path):
    snapshot = write_search(tmp_path, partial(compute_accuracy, lr=10), trials=4)
    assert {advice.kind for advice in get_advice(snapshot)} == {"noise"}
    assert "Too few trials" in get_advice_text(snapshot, "noise")


def test_importance_matches_formula(tmp_path):
    def compute_score(config):
        return 0.9 - 0.05 * abs(math.log10(config.rates[0]) + 2)

    write_search(tmp_path, compute_score, trials=40)
    importance = Experiment.open(tmp_path).analysis()["importance"]
    assert importance["lr"] > 0.95
    assert sum(importance.values()) == pytest.approx(1)


@pytest.mark.parametrize(("correct_count", "sample_count"), [(0, 20), (81, 100), (270, 270)])
def test_wilson_interval_matches_scipy(correct_count, sample_count):
    expected = binomtest(correct_count, sample_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count / sample_count, sample_count) == pytest.approx(
        tuple(expected), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", PENALTIES)
def test_no_effect_is_not_advised_for_late_effect_under_default_pruning(tmp_path, shape):
    assert not count_no_effect_advice(tmp_path, SEED_COUNT, {"trials": 24}, shape=shape, is_late=True)


@pytest.mark.slow
def test_no_effect_is_advised_for_ineffective_setting_without_pruning(tmp_path):
    counts = count_no_effect_advice(tmp_path, SEED_COUNT, {"trials": 24, "stop": "none"}, size=0.0)
    assert counts.keys() == {"label_smoothing"}
    assert counts["label_smoothing"] >= SEED_COUNT // 2


@pytest.mark.parametrize("name", ["accuracy", "loss"])
def test_scores_use_interval_of_task(tmp_path, name):
    snapshot = write_search(
        tmp_path,
        trials=3,
        metric=f"val_{name}",
        extra_metrics={f"val_{name}_ci95": 0.098},
        test_metrics={name: 0.5, f"{name}_ci95": 0.25},
    )
    analysis = Experiment(snapshot).analysis()
    score = analysis["best"]["score"]
    assert analysis["best"]["scores"]["val"]["interval"] == pytest.approx((score - 0.098, score + 0.098))
    assert analysis["best"]["scores"]["test"]["interval"] == (0.25, 0.75)
    assert analysis["noise"] == {"size": pytest.approx(0.05), "source": "the task's own interval"}


@pytest.mark.parametrize("metric", ["val_accuracy", "val_loss"])
@pytest.mark.parametrize(
    ("correct_count", "expected"), [(60, True), (70, True), (76, False), (90, False), (100, False)]
)
def test_test_gap_advice_requires_disjoint_intervals(tmp_path, metric, correct_count, expected):
    """On 100 samples, a validation accuracy of 0.9 has the lower bound 0.826, and 0.76 the upper bound 0.833."""
    test_metrics = {"accuracy": correct_count / 100, "loss": 1.0}
    snapshot = write_search(
        tmp_path, lambda config: 0.9, trials=1, noise=0, samples=100, metric=metric, test_metrics=test_metrics
    )
    assert bool(get_advice_text(snapshot, "test_gap")) == expected


def test_test_score_of_retraining_has_metric_of_search(tmp_path):
    snapshot = write_search(tmp_path, trials=1, test_metrics={"accuracy": 0.9, "macro_f1": 0.7})
    snapshot.manifest["search_metric"] = "val_macro_f1"
    score = Experiment(snapshot).analysis()["best"]["scores"]["test"]
    assert (score["metric"], score["value"]) == ("macro_f1", 0.7)
