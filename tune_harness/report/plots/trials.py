"""Drawing trials: their colors, tooltips and legend."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from tune_harness.display.describe import describe_score
from tune_harness.experiment.events import TrialState
from tune_harness.experiment.state import TrialRecord
from tune_harness.report.plots import theme
from tune_harness.report.plots.chart import Chart, LegendEntry, Point
from tune_harness.report.plots.scales import Scale, make_score_scale
from tune_harness.report.search_analysis import SearchAnalysis

BEST = LegendEntry("best", theme.ORANGE)
_UNFINISHED = LegendEntry("unfinished", theme.GREEN)
_INFEASIBLE = LegendEntry("infeasible", theme.RED, is_hollow=True)
_STYLES = {
    TrialState.COMPLETED: LegendEntry("completed", theme.BLUE),
    TrialState.PRUNED: LegendEntry("pruned", theme.MUTED, is_hollow=True),
    TrialState.STOPPED: LegendEntry("stopped", theme.PURPLE, is_hollow=True),
    TrialState.DIVERGED: LegendEntry("diverged", theme.RED),
    TrialState.FAILED: LegendEntry("failed", theme.PURPLE),
}
_LEGEND_ORDER = (BEST, *_STYLES.values(), _INFEASIBLE, _UNFINISHED)
_MAX_LINE_COUNT = 150
_MAX_TOOLTIP_MARKER_COUNT = 300


def iter_groups(
    analysis: SearchAnalysis, trials: Iterable[TrialRecord]
) -> Iterator[tuple[LegendEntry, list[TrialRecord]]]:
    """Yield the trials of each style in drawing order, which puts the best on top."""
    groups: dict[LegendEntry, list[TrialRecord]] = {}
    for trial in trials:
        style = BEST if trial is analysis.best_trial else _STYLES.get(trial.state, _UNFINISHED)
        if trial in analysis.infeasible:
            style = _INFEASIBLE
        groups.setdefault(style, []).append(trial)
    return ((style, groups[style][::-1]) for style in reversed(_LEGEND_ORDER) if style in groups)


def make_legend(analysis: SearchAnalysis, trials: Iterable[TrialRecord]) -> list[LegendEntry]:
    return [style for style, _ in iter_groups(analysis, trials)][::-1]


def format_tooltips(analysis: SearchAnalysis, trials: Iterable[TrialRecord]) -> list[str]:
    return [
        f"{trial.id} {trial.state} {describe_score(analysis.get_score(trial)) if trial.best else ''}".strip()
        for trial in trials
    ]


def make_ranking_scale(analysis: SearchAnalysis) -> Scale:
    return make_score_scale(analysis.objective, map(analysis.get_score, analysis.ranking))


def subsample_trials(analysis: SearchAnalysis, trials: list[TrialRecord]) -> tuple[list[TrialRecord], str]:
    """Return as many of `trials` as are legible as lines, and a sentence for the caption if that is not all."""
    if len(trials) <= _MAX_LINE_COUNT:
        return trials, ""
    selected = {*trials[:10], *trials[:: math.ceil(len(trials) / _MAX_LINE_COUNT)], analysis.best_trial}
    shown = [trial for trial in trials if trial in selected]
    return shown, f" Shows {len(shown)} of {len(trials):,} trials, with the ten best."


def compute_score_colors(analysis: SearchAnalysis, trials: Collection[TrialRecord]) -> list[tuple[float, ...]]:
    """Return a color of the gradient for each trial. Darker is better."""
    positions = make_ranking_scale(analysis).normalize([analysis.get_score(trial) for trial in trials])
    return list(theme.GRADIENT(1 - positions if analysis.objective.mode == "min" else positions))


def draw_trial_markers(
    chart: Chart,
    analysis: SearchAnalysis,
    points: Mapping[TrialRecord, Point],
    *,
    radius: float = 3.5,
    color_by_score: bool = False,
) -> None:
    """Draw a marker for each trial. With many trials the markers are small, and only the best has a tooltip."""
    is_dense = len(points) > _MAX_TOOLTIP_MARKER_COUNT
    for style, trials in iter_groups(analysis, points):
        centers = [points[trial] for trial in trials]
        if style is BEST:
            tooltips = format_tooltips(analysis, trials)
            chart.add_markers(centers, tooltips, 1.5 * radius, facecolors=style.color, edgecolors=theme.BACKGROUND)
            continue
        has_scores = all(trial.ranked for trial in trials)
        colors = compute_score_colors(analysis, trials) if color_by_score and has_scores else style.color
        chart.add_markers(
            centers,
            [] if is_dense else format_tooltips(analysis, trials),
            radius / 2 if is_dense else radius,
            facecolors="none" if style.is_hollow else colors,
            edgecolors=colors,
            linewidths=1.0,
            alpha=0.8,
        )
