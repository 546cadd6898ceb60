"""Charts of the settings: importance, the score against each, two learning rates, and parallel coordinates."""

from collections.abc import Iterator

from tune_harness.experiment.events import TrialState
from tune_harness.experiment.state import TrialRecord
from tune_harness.report.plots import theme, trials
from tune_harness.report.plots.chart import CHARACTER_WIDTH, WIDE_WIDTH, Chart, Point, make_rectangle
from tune_harness.report.plots.scales import Scale, get_coordinate, make_domain_scale
from tune_harness.report.search_analysis import SearchAnalysis
from tune_harness.space import Domain


def iter_charts(analysis: SearchAnalysis) -> Iterator[Chart]:
    if not analysis.ranking or not analysis.domains:
        return
    if any(analysis.importance.values()):
        yield _plot_importance(analysis.importance)
    for domain in sorted(analysis.domains, key=lambda domain: -analysis.total_effects.get(domain.key, 0)):
        yield _plot_score_against_setting(analysis, domain)
    lr_domains = [domain for domain in analysis.domains if domain.key in ("lr.0", "lr.1")]
    if len(lr_domains) == 2:
        yield _plot_learning_rates(analysis, *lr_domains)
    if len(analysis.domains) > 1:
        yield _plot_parallel_coordinates(analysis)


def _plot_importance(importance: dict[str, float]) -> Chart:
    chart = Chart(
        "Importance",
        Scale("", 0, 1, {}),
        Scale("", len(importance) - 0.5, -0.5, dict(enumerate(importance))),
        "Each setting's fraction of the variation in score that the settings explain.",
        height=16 + 30 * len(importance),
        right_margin=34,
    )
    chart.axes.grid(False)
    chart.axes.tick_params(labelcolor=theme.INK)
    chart.axes.barh(range(len(importance)), 1, 0.55, color=theme.GRID, alpha=0.6)
    bars = [make_rectangle(0, fraction, row, 0.55) for row, fraction in enumerate(importance.values())]
    chart.add_polygons(bars, list(importance), facecolor=theme.BLUE, zorder=2)
    for row, fraction in enumerate(importance.values()):
        chart.add_text(1.03, row, f"{fraction:.0%}", ha="left", color=theme.MUTED)
    return chart


def _plot_score_against_setting(analysis: SearchAnalysis, domain: Domain) -> Chart:
    shown = [trial for trial in (*analysis.ranking, *analysis.diverged) if domain.key in trial.params]
    score_scale = trials.make_ranking_scale(analysis)
    legend = trials.make_legend(analysis, shown)
    chart = Chart(f"Score against {domain.key}", make_domain_scale(domain), score_scale, legend=legend)
    diverged_score = score_scale.padded_limits[0 if analysis.objective.mode == "max" else 1]
    points = {}
    for trial in shown:
        score = analysis.get_score(trial) if trial.ranked else diverged_score
        points[trial] = get_coordinate(domain, trial.params[domain.key]), score
    trials.draw_trial_markers(chart, analysis, points)
    return chart


def _plot_learning_rates(analysis: SearchAnalysis, first: Domain, second: Domain) -> Chart:
    groups = list(analysis.space.base.groups)
    chart = Chart(
        f"Rate of {groups[0]} against rate of {groups[1]}",
        make_domain_scale(first),
        make_domain_scale(second),
        "Darker is better. Hollow dots were pruned.",
        [trials.BEST, *trials.make_legend(analysis, analysis.diverged)],
    )
    points = {
        trial: (get_coordinate(first, trial.params[first.key]), get_coordinate(second, trial.params[second.key]))
        for trial in (*analysis.ranking, *analysis.diverged)
    }
    trials.draw_trial_markers(chart, analysis, points, color_by_score=True)
    return chart


def _plot_parallel_coordinates(analysis: SearchAnalysis) -> Chart:
    shown, note = trials.subsample_trials(analysis, analysis.ranking)
    scales = [*map(make_domain_scale, analysis.domains), trials.make_ranking_scale(analysis)]
    chart = Chart(
        "Parallel coordinates",
        Scale("", 0, len(scales) - 1, {}),
        Scale("", 0, 1, {}),
        f"A line for each trial. Darker is better, and dashed ones did not complete.{note}",
        [trials.BEST],
        width=max(WIDE_WIDTH, 110 * len(scales)),
        height=300,
        top_margin=26,
        right_margin=45,
    )
    for style, group in trials.iter_groups(analysis, shown):
        lines = [_compute_parallel_line(analysis, scales, trial) for trial in group]
        tooltips = trials.format_tooltips(analysis, group)
        if style is trials.BEST:
            chart.add_lines(lines, tooltips, color=style.color, linewidth=2.6)
        else:
            line_style, alpha = ("solid", 1.0) if group[0].state == TrialState.COMPLETED else ((0, (2, 2)), 0.7)
            colors = trials.compute_score_colors(analysis, group)
            chart.add_lines(lines, tooltips, color=colors, linestyle=line_style, alpha=alpha)
    chart.axes.vlines(range(len(scales)), *chart.y.padded_limits, color=theme.MUTED, linewidth=1.0)
    max_label_length = min(24, int(chart.width / len(scales) / CHARACTER_WIDTH))
    label_offset = 6 * (len(scales) - 1) / chart.width
    label_box = {"facecolor": theme.BACKGROUND, "edgecolor": "none", "alpha": 0.75, "pad": 1}
    for column, scale in enumerate(scales):
        chart.add_text(column, 1.085, scale.label, max_label_length)
        for position, text in zip(scale.normalize(list(scale.ticks)), scale.ticks.values(), strict=True):
            chart.add_text(column - label_offset, position, text, 11, ha="right", color=theme.MUTED, bbox=label_box)
    return chart


def _compute_parallel_line(analysis: SearchAnalysis, scales: list[Scale], trial: TrialRecord) -> list[Point]:
    values = {
        column: get_coordinate(domain, trial.params[domain.key])
        for column, domain in enumerate(analysis.domains)
        if domain.key in trial.params
    }
    values[len(analysis.domains)] = analysis.get_score(trial)
    return [(column, scales[column].normalize(value).item()) for column, value in values.items()]
