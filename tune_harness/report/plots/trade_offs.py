"""Charts of the Pareto fronts."""

from collections.abc import Iterator

from tune_harness.experiment.metrics import LATENCY_MS, PARAMETER_COUNT
from tune_harness.report.pareto import TradeOff, find_trade_offs
from tune_harness.report.plots import theme, trials
from tune_harness.report.plots.chart import Chart, LegendEntry
from tune_harness.report.plots.scales import make_linear_scale, make_log_scale, make_score_scale
from tune_harness.report.search_analysis import SearchAnalysis
from tune_harness.space.keys import has_overlap

_FRONT = LegendEntry("Pareto front", theme.INK)
_MODEL_KEYS = ("model", "data.size", "task")
_TITLES = {PARAMETER_COUNT: "size", LATENCY_MS: "latency"}


def iter_charts(analysis: SearchAnalysis) -> Iterator[Chart]:
    is_model_searched = any(has_overlap(domain.path, key) for domain in analysis.domains for key in _MODEL_KEYS)
    # The latencies of one model differ only by the error of the measurement.
    can_vary = is_model_searched or not analysis.space.is_builtin
    for trade_off in find_trade_offs(analysis):
        if trade_off.bounds or (can_vary and len(set(trade_off.values.values())) > 1):
            yield _plot_trade_off(analysis, trade_off)


def _plot_trade_off(analysis: SearchAnalysis, trade_off: TradeOff) -> Chart:
    values = {trial: value for trial, value in trade_off.values.items() if trial.ranked or trial in analysis.infeasible}
    scores = {trial: analysis.get_score(trial) for trial in values if trial.ranked}
    x_values = [*values.values(), *trade_off.bounds]
    make_scale = make_log_scale if min(x_values, default=0) > 0 else make_linear_scale
    score_scale = make_score_scale(analysis.objective, scores.values())
    caption = "The line joins the trials that no feasible trial beats on both axes."
    if trade_off.bounds:
        caption += " A dashed line is a bound of search.constraints."
    if len(scores) < len(values):
        caption += " Trials without a score are drawn past the worst one."
    chart = Chart(
        f"Score against {_TITLES.get(trade_off.metric, trade_off.metric)}",
        make_scale(trade_off.metric, x_values),
        score_scale,
        caption,
        [*trials.make_legend(analysis, values), _FRONT],
    )
    bottom, top = score_scale.padded_limits
    bound_lines = [[(bound, bottom), (bound, top)] for bound in trade_off.bounds]
    chart.add_lines(bound_lines, [f"bound {bound:g}" for bound in trade_off.bounds], color=theme.RED, linestyle="--")
    front = [(values[trial], scores[trial]) for trial in trade_off.front]
    if front:
        chart.axes.step(*zip(*front, strict=True), where="post", color=_FRONT.color, linewidth=1.2, clip_on=False)
    missing_score = bottom if analysis.objective.mode == "max" else top
    points = {trial: (value, scores.get(trial, missing_score)) for trial, value in values.items()}
    trials.draw_trial_markers(chart, analysis, points)
    return chart
