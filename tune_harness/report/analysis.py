"""The report as plain data: the document of `report --json`, from which the page is also rendered."""

import statistics
from dataclasses import asdict
from typing import Any

from tune_harness.display.export_command import format_export_command
from tune_harness.experiment.state import TrialRecord
from tune_harness.experiment.status import get_best_trial, get_trial_rows
from tune_harness.report.advice import list_advice
from tune_harness.report.pareto import TradeOff, find_trade_offs
from tune_harness.report.scores import get_best_scores
from tune_harness.report.search_analysis import SearchAnalysis


def analyze_search(analysis: SearchAnalysis) -> dict[str, Any]:
    """Return the document of `report --json`."""
    snapshot = analysis.snapshot
    return {
        "state": snapshot.status.value,
        "metric": snapshot.objective.metric,
        "mode": snapshot.objective.mode,
        "best": summarize_best_trial(analysis),
        "noise": asdict(analysis.noise) if analysis.noise.size else None,
        "importance": analysis.importance,
        "advice": [asdict(advice) for advice in list_advice(analysis)],
        "pareto": {one.metric: _list_front(analysis, one) for one in find_trade_offs(analysis)},
        "trials": get_trial_rows(snapshot),
    }


def summarize_best_trial(analysis: SearchAnalysis) -> dict[str, Any] | None:
    """Return the `best` field of `report --json`, or None if no trial has a score."""
    best = get_best_trial(analysis.snapshot)
    best_trial = analysis.best_trial
    if best is None or best_trial is None:
        return None
    return best | {
        "settings": analysis.space.get_sampled_values(best_trial.params),
        "scores": {split: asdict(score) for split, score in get_best_scores(analysis).items()},
        "baseline": _compare_with_baseline(analysis, best_trial),
        "export": format_export_command(analysis.snapshot, best_trial),
    }


def _list_front(analysis: SearchAnalysis, trade_off: TradeOff) -> list[dict[str, Any]]:
    return [
        {"trial": trial.id, "score": analysis.get_score(trial), "value": trade_off.values[trial]}
        for trial in trade_off.front
    ]


def _compare_with_baseline(analysis: SearchAnalysis, best_trial: TrialRecord) -> dict[str, Any] | None:
    """Return the gain over the trial of the guesses if it completed, else over the median completed trial."""
    first_trial = analysis.snapshot.state.trials[0]
    guesses = {key: domain.guess for key, domain in analysis.space.domains.items() if domain.guess is not None}
    has_guessed_params = all(first_trial.params.get(key, guess) == guess for key, guess in guesses.items())
    if guesses and has_guessed_params and first_trial in analysis.completed:
        kind = "guess"
        score = analysis.get_score(first_trial)
    elif len(analysis.completed) > 1:
        kind = "median"
        score = statistics.median(map(analysis.get_score, analysis.completed))
    else:
        return None
    gain = analysis.objective.to_cost(score) - analysis.objective.to_cost(analysis.get_score(best_trial))
    return {"kind": kind, "score": score, "gain": gain}
