"""Charts of the search's progress: scores over time, learning curves and the learning rate schedule."""

import math
from collections.abc import Iterator, Mapping
from itertools import cycle

from tune_harness.experiment.events import TrialState
from tune_harness.experiment.state import TrialRecord
from tune_harness.report.plots import theme, trials
from tune_harness.report.plots.chart import WIDE_WIDTH, Chart, LegendEntry, Point
from tune_harness.report.plots.scales import make_epoch_scale, make_linear_scale, make_score_scale, make_time_scale
from tune_harness.report.plots.timeline import make_elapsed_scale
from tune_harness.report.search_analysis import SearchAnalysis

_MAX_CURVE_POINT_COUNT = 120
_MAX_SCHEDULE_MARKER_COUNT = 40
_SERIES_COLORS = (theme.BLUE, theme.ORANGE, theme.GREEN, theme.PURPLE, theme.RED, theme.MUTED)


def iter_charts(analysis: SearchAnalysis) -> Iterator[Chart]:
    best_trial = analysis.best_trial
    if best_trial is None:
        return
    yield _plot_best_score(analysis)
    if any(len(trial.history) > 1 for trial in analysis.ranking):
        yield _plot_learning_curves(analysis)
    if analysis.space.is_builtin and all("lr" in row for row in best_trial.history):
        yield _plot_schedule(analysis, best_trial)


def plot_compared_scores(analyses: Mapping[int, SearchAnalysis]) -> Chart:
    """Plot the best score against time of experiments, by index, that all have a score of the same metric."""
    objective = next(iter(analyses.values())).objective
    curves = {index: _list_best_score_steps(analysis) for index, analysis in analyses.items()}
    times, scores = zip(*(point for curve in curves.values() for point in curve), strict=True)
    chart = Chart(
        f"Best {objective.metric} against time",
        make_time_scale(0, max(times)),
        make_score_scale(objective, scores),
        "The time is that of all launches of a search. A dot marks its end.",
        width=WIDE_WIDTH,
        height=320,
    )
    for (index, curve), color in zip(curves.items(), cycle(_SERIES_COLORS), strict=False):
        label = f"#{index + 1} {analyses[index].snapshot.storage.location}"
        chart.legend.append(LegendEntry(label, color))
        chart.axes.step(*zip(*curve, strict=True), where="post", color=color, clip_on=False)
        chart.add_markers(curve[-1:], [label], 3.5, color=color)
        chart.axes.annotate(f"#{index + 1}", curve[-1], (0, -15), textcoords="offset points", ha="right", color=color)
    return chart


def _list_best_score_steps(analysis: SearchAnalysis) -> list[Point]:
    """Return the time and the score of each feasible epoch that improved on all earlier ones, then of the end."""
    objective = analysis.objective
    rows = [
        row
        for trial in analysis.ranking
        for row in trial.history
        if row.get(objective.metric) is not None and not objective.compute_violation(row, trial.measurements)
    ]
    # Scores below the worst trial's are outside the axis.
    max_cost = math.nextafter(analysis.get_best_cost(analysis.ranking[-1]), math.inf)
    steps: list[Point] = []
    for row in sorted(rows, key=lambda row: row["elapsed"]):
        if (cost := objective.to_cost(row[objective.metric])) < max_cost:
            steps.append((row["elapsed"], row[objective.metric]))
            max_cost = cost
    return [*steps, (analysis.snapshot.state.elapsed, steps[-1][1])]


def _plot_best_score(analysis: SearchAnalysis) -> Chart:
    metric = analysis.objective.metric
    chart = Chart(
        "Best score against time",
        make_elapsed_scale(analysis.snapshot),
        trials.make_ranking_scale(analysis),
        "Each dot is a trial's best epoch. The line is the best so far.",
        trials.make_legend(analysis, analysis.ranking),
    )
    steps = _list_best_score_steps(analysis)
    chart.axes.step(*zip(*steps, strict=True), where="post", color=theme.BLUE, clip_on=False)
    points = {trial: (trial.best["elapsed"], trial.best[metric]) for trial in analysis.ranking if trial.best}
    trials.draw_trial_markers(chart, analysis, points)
    return chart


def _plot_learning_curves(analysis: SearchAnalysis) -> Chart:
    metric = analysis.objective.metric
    scored_trials = [*analysis.ranking, *(trial for trial in analysis.diverged if trial.best)]
    shown, note = trials.subsample_trials(analysis, scored_trials)
    curves = {}
    for trial in shown:
        curve = [(row["epoch"], row[metric]) for row in trial.history if row.get(metric) is not None]
        curves[trial] = [*curve[: -1 : math.ceil(len(curve) / _MAX_CURVE_POINT_COUNT)], curve[-1]]
    chart = Chart(
        "Learning curves",
        make_epoch_scale(max(len(trial.history) for trial in shown)),
        make_score_scale(analysis.objective, (score for curve in curves.values() for _, score in curve)),
        f"A dot marks where a trial stopped.{note}",
        trials.make_legend(analysis, shown),
    )
    for style, group in trials.iter_groups(analysis, shown):
        width, alpha = (2.6, 1.0) if style is trials.BEST else (1.1, 0.5)
        lines = [curves[trial] for trial in group]
        chart.add_lines(lines, trials.format_tooltips(analysis, group), color=style.color, linewidth=width, alpha=alpha)
    ends = {
        trial: curve[-1] for trial, curve in curves.items() if trial.state != TrialState.COMPLETED or len(curve) == 1
    }
    trials.draw_trial_markers(chart, analysis, ends, radius=2.8)
    return chart


def _plot_schedule(analysis: SearchAnalysis, trial: TrialRecord) -> Chart:
    chart = Chart(
        "Learning rate schedule",
        make_epoch_scale(len(trial.history)),
        make_linear_scale("learning rate", [0, *(rate for row in trial.history for rate in row["lr"])]),
        "The best trial's rate at the first step of each epoch.",
    )
    for (index, group), color in zip(enumerate(analysis.space.base.groups), cycle(_SERIES_COLORS), strict=False):
        points = [(row["epoch"], row["lr"][index]) for row in trial.history]
        chart.legend.append(LegendEntry(group, color))
        # Groups often have equal rates, so every second line is dashed.
        chart.add_lines([points], [group], color=color, linestyle="dashed" if index % 2 else "solid")
        if len(points) <= _MAX_SCHEDULE_MARKER_COUNT:
            chart.add_markers(points, [f"{group} {rate:.4g}" for _, rate in points], 2.0, color=color)
    return chart
