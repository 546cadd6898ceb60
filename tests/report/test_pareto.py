import random

import pytest

from tests.report.journals import FUNCTION, TrialSpec, sample_params, write_trials
from tune_harness import Experiment

CONSTRAINED_SPACE = {
    "data": "digits",
    "epochs": 1,
    "model": {"args": {"width": {"logint": [8, 512]}}},
    "search": {"constraints": {"parameter_count": {"max": 1e6}, "latency_ms": {"max": 5}}},
}


def write_constrained_search(path):
    generator = random.Random(0)
    trials = []
    for params in sample_params(CONSTRAINED_SPACE, 40):
        width = params["model.args.width"]
        measurements = {"parameter_count": 20 * width**2 + 1, "latency_ms": width / 30 * generator.uniform(0.5, 1.5)}
        if width > 223:
            trials.append(TrialSpec(params, [], "pruned", measurements))
        else:
            rows = [{"val_accuracy": 0.85 - width**-0.5 + generator.gauss(0, 0.03)}]
            trials.append(TrialSpec(params, rows, measurements=measurements))
    write_trials(path, CONSTRAINED_SPACE, trials)
    return trials


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("seed", range(4))
def test_pareto_front_matches_brute_force(tmp_path, mode, seed):
    generator = random.Random(seed)
    rows = [{name: generator.randrange(12) for name in ("score", "latency_ms", "recall")} for _ in range(50)]
    states = [generator.choice(["completed", "completed", "pruned", "stopped", "failed"]) for _ in rows]
    search = {"metric": "score", "mode": mode, "constraints": {"recall": {"min": 3}}}
    trials = [TrialSpec({}, [row], state) for row, state in zip(rows, states, strict=True)]
    fronts = Experiment(write_trials(tmp_path, FUNCTION | {"search": search}, trials)).analysis()["pareto"]
    assert list(fronts) == ["latency_ms", "recall"]
    for metric, sign in (("latency_ms", 1), ("recall", -1)):
        costs = {
            f"{index:04d}": (sign * row[metric], row["score"] if mode == "min" else -row["score"])
            for index, row in enumerate(rows)
            if row["recall"] >= 3 and states[index] != "failed"
        }
        expected = [
            trial
            for trial, cost in costs.items()
            if not any(other != cost and other[0] <= cost[0] and other[1] <= cost[1] for other in costs.values())
        ]
        assert sorted(entry["trial"] for entry in fronts[metric]) == expected
        for entry in fronts[metric]:
            row = rows[int(entry["trial"])]
            assert (entry["score"], entry["value"]) == (row["score"], row[metric])


def test_page_marks_bounds_and_infeasible_trials(tmp_path):
    trials = write_constrained_search(tmp_path)
    Experiment.open(tmp_path).report()
    page = (tmp_path / "report.html").read_text()
    for text in ("Score against size", "Score against latency", "bound 1e+06", "bound 5", ">latency_ms</button>"):
        assert text in page
    infeasible = [trial for trial in trials if not trial.rows or trial.measurements["latency_ms"] > 5]
    assert {trial.state for trial in infeasible} == {"completed", "pruned"}
    assert page.count(", infeasible<td>") == len(infeasible)
    assert all(f"<td>{trial.measurements['parameter_count']}<td>" in page for trial in trials)


def test_page_plots_trade_off_when_no_trial_is_feasible(tmp_path):
    trial = TrialSpec({"model.args.width": 512}, [], "pruned", {"parameter_count": 2e6, "latency_ms": 1.0})
    experiment = Experiment(write_trials(tmp_path, CONSTRAINED_SPACE, [trial], is_finished=False))
    assert experiment.analysis()["pareto"] == {"parameter_count": [], "latency_ms": []}
    experiment.report()
    page = (tmp_path / "report.html").read_text()
    assert "No trial that satisfies search.constraints" in page
    assert "Score against size" in page


def test_page_omits_trade_offs_of_single_model(tmp_path):
    values = {"data": "digits", "epochs": 1, "lr": {"uniform": [0.1, 1]}}
    trials = [
        TrialSpec({"lr": lr}, [{"val_accuracy": lr}], measurements={"parameter_count": 10, "latency_ms": lr})
        for lr in (0.2, 0.3)
    ]
    Experiment(write_trials(tmp_path, values, trials)).report()
    assert "Trade-offs" not in (tmp_path / "report.html").read_text()
