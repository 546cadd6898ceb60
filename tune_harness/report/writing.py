"""Writing the report's files."""

import os
from fnmatch import fnmatchcase
from pathlib import PurePath
from urllib.parse import quote

from tune_harness.errors import InputError, format_option, format_suggestion
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.export.output_file import OutputFile
from tune_harness.report.checkpoints import CheckpointSummary, summarize_checkpoints
from tune_harness.report.page import HTML_SUFFIXES, render_page
from tune_harness.report.plots.model import render_histogram_png
from tune_harness.report.search_analysis import SearchAnalysis

SIGNATURE = "tune_harness report"
"""In the header of each file, so that the next report may replace it."""


def write_report(
    snapshot: ExperimentSnapshot,
    to: str | os.PathLike[str] | None = None,
    histograms: str | None = None,
    force: bool = False,
) -> list[str]:
    """Write the HTML page, and optionally PNG files of weight histograms beside it.

    Args:
        snapshot: The experiment.
        to: The page's path. By default `report.html` in the experiment.
        histograms: A glob pattern of the layers that get a PNG file.
        force: Whether to replace files that are not previous reports.

    Returns:
        The locations of the files, the page first.

    Raises:
        InputError: `to` is not a local HTML file, another file is in the way, or `histograms` matches no layer.
    """
    page = get_page_file(snapshot, to)
    analysis = SearchAnalysis(snapshot)
    summary = summarize_checkpoints(snapshot, analysis.best_trial)
    layers = [] if histograms is None else _match_layers(snapshot, summary, histograms)
    directory = f"{PurePath(page.name).stem}-histograms"
    images = {layer: OutputFile(page.storage, f"{directory}/{quote(layer, safe='')}.png") for layer in layers}
    outputs = [page, *images.values()]
    for output in outputs:
        output.check_writable(force, signature=SIGNATURE)
    page.write(render_page(analysis, summary, SIGNATURE))
    for layer, output in images.items():
        output.write(render_histogram_png(layer, summary.histograms[layer], SIGNATURE))
    return list(map(str, outputs))


def get_page_file(snapshot: ExperimentSnapshot, to: str | os.PathLike[str] | None) -> OutputFile:
    """Return the file `to`, by default `report.html` in the experiment."""
    if to is None:
        return OutputFile(snapshot.storage, "report.html")
    return OutputFile.from_path(to, HTML_SUFFIXES)


def _match_layers(snapshot: ExperimentSnapshot, summary: CheckpointSummary, pattern: str) -> list[str]:
    option = format_option("histograms", pattern)
    if not snapshot.space.is_builtin:
        raise InputError(f"{option}: it needs the built-in loop, and this space has an objective or a command.")
    if not summary.histograms:
        raise InputError(" ".join([f"{option}: no trial has a checkpoint with weights to plot.", *summary.errors]))
    layers = [name for name in summary.histograms if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not layers:
        raise InputError(f"{option}: it matches no layer. {format_suggestion(pattern, summary.histograms)}")
    return layers
