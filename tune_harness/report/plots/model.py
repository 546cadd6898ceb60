"""Charts of the best trial's checkpoints: its confusion matrix, its norms and its weight histograms."""

import io
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D

from tune_harness.report.checkpoints import CheckpointSummary, Histogram
from tune_harness.report.plots import theme
from tune_harness.report.plots.chart import (
    CHARACTER_WIDTH,
    POINTS_PER_INCH,
    Chart,
    LegendEntry,
    make_rectangle,
    truncate_text,
)
from tune_harness.report.plots.scales import Scale, make_epoch_scale, make_linear_scale, make_log_scale

_MAX_CLASS_COUNT = 20
_MAX_CLASS_NAME_LENGTH = 14
_MAX_HISTOGRAM_COUNT = 12
_MAX_NORM_LAYER_COUNT = 60


def iter_charts(summary: CheckpointSummary, class_names: Sequence[str]) -> Iterator[Chart]:
    if class_names and "confusion.json" in summary.artifacts:
        yield _plot_confusion_matrix(json.loads(summary.artifacts["confusion.json"]), class_names)
    layers = _select_layers(summary, _MAX_NORM_LAYER_COUNT)
    if weight_norms := {entry.epoch: entry.weights for entry in summary.norms if entry.weights}:
        yield _plot_norms("Weight norms", weight_norms, layers)
    if gradient_norms := {entry.epoch: entry.gradients for entry in summary.norms if entry.gradients}:
        yield _plot_norms("Gradient norms", gradient_norms, layers)


def iter_histogram_charts(summary: CheckpointSummary) -> Iterator[Chart]:
    for layer in _select_layers(summary, _MAX_HISTOGRAM_COUNT):
        yield _plot_histograms(layer, summary.histograms[layer], height=190)


@theme.apply_theme()
def render_histogram_png(layer: str, histograms: Mapping[int, Histogram], signature: str) -> bytes:
    """Return an image of 800 by 500 pixels, with `signature` in its header."""
    chart = _plot_histograms(layer, histograms, width=576, height=360, top_margin=34, right_margin=100)
    chart.axes.set_title(truncate_text(layer, 70), loc="left")
    handles = [Line2D([], [], color=color, linewidth=3) for color in _list_epoch_colors(len(histograms))]
    labels = [f"epoch {epoch}" for epoch in histograms]
    chart.axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=1)
    content = io.BytesIO()
    dpi = 800 * POINTS_PER_INCH / chart.width
    chart.figure.savefig(content, format="png", dpi=dpi, metadata={"Software": signature})
    return content.getvalue()


def _select_layers(summary: CheckpointSummary, max_count: int) -> list[str]:
    """Return evenly spaced layers. Biases and scales are left out if there is any matrix or kernel."""
    names = [name for name, epochs in summary.histograms.items() if next(iter(epochs.values())).tensor_rank > 1]
    names = names or list(summary.histograms)
    return [names[round(index)] for index in np.linspace(0, len(names) - 1, min(len(names), max_count))]


def _list_epoch_colors(count: int) -> list[tuple[float, float, float, float]]:
    """Return colors of the gradient that end with the darkest."""
    return [theme.GRADIENT(position) for position in np.linspace(1, 0, count)[::-1]]


def _plot_histograms(layer: str, histograms: Mapping[int, Histogram], **layout: float) -> Chart:
    outlines = [histogram.outline for histogram in histograms.values()]
    weights, densities = zip(*(point for outline in outlines for point in outline), strict=True)
    chart = Chart(
        layer, make_linear_scale("weight", weights), make_linear_scale("density", densities), "", [], **layout
    )
    colors = _list_epoch_colors(len(outlines))
    chart.add_polygons(
        outlines,
        [f"epoch {epoch}" for epoch in histograms],
        closed=False,
        edgecolors=colors,
        facecolors=[to_rgba(color, 0.08) for color in colors],
        linewidths=1.5,
    )
    return chart


def _plot_norms(title: str, norms_by_epoch: Mapping[int, Mapping[str, float]], layers: Sequence[str]) -> Chart:
    curves = {
        layer: [(epoch, norms[layer]) for epoch, norms in norms_by_epoch.items() if layer in norms] for layer in layers
    }
    colors = dict(zip(layers, theme.GRADIENT(np.linspace(0, 1, len(layers))), strict=True))
    total = LegendEntry("all layers", theme.ORANGE)
    curves[total.label] = [(epoch, math.hypot(*norms.values())) for epoch, norms in norms_by_epoch.items()]
    colors[total.label] = to_rgba(total.color)
    scale = make_log_scale("L2 norm", (norm for curve in curves.values() for _, norm in curve))
    caption = "At each epoch's last step. Darker layers are nearer the output."
    chart = Chart(title, make_epoch_scale(max(norms_by_epoch)), scale, caption, [total])
    # A logarithmic axis has no position for a norm of 0.
    curves = {
        name: [(epoch, max(norm, scale.low)) for epoch, norm in curve if math.isfinite(norm)]
        for name, curve in curves.items()
    }
    names = [name for name, curve in curves.items() if curve]
    line_colors = [colors[name] for name in names]
    widths = [2.6 if name == total.label else 1.5 for name in names]
    chart.add_lines([curves[name] for name in names], names, color=line_colors, linewidths=widths)
    chart.add_markers([curves[name][-1] for name in names], names, 2.0, color=line_colors)
    return chart


def _plot_confusion_matrix(cells: Sequence[Sequence[int]], class_names: Sequence[str]) -> Chart:
    """Plot `cells`, which each hold a label, a prediction and a count."""
    totals = Counter[int]()
    errors = Counter[int]()
    for label, prediction, count in cells:
        totals[label] += count
        if label != prediction:
            errors.update({label: count, prediction: count})
    shown = sorted(sorted(range(len(class_names)), key=lambda index: -errors[index])[:_MAX_CLASS_COUNT])
    caption = "On the validation split. Rows are the labels, columns the predictions."
    if len(shown) < len(class_names):
        caption += f" Shows the {len(shown)} most confused of {len(class_names):,} classes."
    names = [truncate_text(class_names[index], _MAX_CLASS_NAME_LENGTH) for index in shown]
    name_length = max(map(len, names))
    margin = 14 + CHARACTER_WIDTH * name_length
    side = min(44.0, (300 if len(shown) > 10 else 230) / len(shown))
    end = len(shown) - 0.5
    chart = Chart(
        "Confusion matrix",
        Scale("", -0.5, end, {}),
        Scale("", end, -0.5, dict(enumerate(names))),
        caption,
        width=max(360, margin + side * len(shown) + 14),
        height=margin + side * len(shown) + 8,
        top_margin=margin,
    )
    chart.axes.set(xlim=(-0.5, end), ylim=(end, -0.5), aspect="equal")
    chart.axes.set_xticks(range(len(names)), names)
    chart.axes.tick_params("x", labeltop=True, labelbottom=False, labelrotation=90 if name_length > 2 else 0)
    chart.axes.grid(False)
    chart.add_polygons([make_rectangle(-0.5, end, (end - 0.5) / 2, len(shown))], [], facecolor=theme.GRID, alpha=0.6)
    rectangles = []
    tooltips = []
    colors = []
    for label, prediction, count in cells:
        if label not in shown or prediction not in shown:
            continue
        column = shown.index(prediction)
        row = shown.index(label)
        rectangles.append(make_rectangle(column - 0.5, column + 0.5, row, 1))
        tooltips.append(f"{class_names[label]} as {class_names[prediction]}: {count}")
        opacity = 0.15 + 0.55 * math.sqrt(count / totals[label])
        colors.append(to_rgba(theme.BLUE if label == prediction else theme.RED, opacity))
        if len(str(count)) * CHARACTER_WIDTH < side:
            chart.add_text(column, row, str(count))
    chart.add_polygons(rectangles, tooltips, facecolors=colors)
    return chart
