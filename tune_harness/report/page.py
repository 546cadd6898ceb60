"""The report as one HTML file that needs no network."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tune_harness.display.describe import describe_data, describe_score, format_value
from tune_harness.display.result import describe_search_failure
from tune_harness.display.table import describe_counts
from tune_harness.experiment.events import SearchStatus
from tune_harness.messages import escape_control_characters
from tune_harness.report.analysis import analyze_search
from tune_harness.report.checkpoints import CheckpointSummary
from tune_harness.report.plots import model, progress, settings, theme, timeline, trade_offs
from tune_harness.report.search_analysis import SearchAnalysis
from tune_harness.report.trial_table import build_trial_table
from tune_harness.space.durations import format_duration

HTML_SUFFIXES = (".html", ".htm")


@theme.apply_theme()
def render_page(analysis: SearchAnalysis, summary: CheckpointSummary, signature: str) -> bytes:
    """Return the page, with `signature` in its header. A section without data is left out."""
    snapshot = analysis.snapshot
    data = snapshot.manifest.get("data") or {}
    script = "".join(files(__package__).joinpath("templates", name).read_text() for name in ("sort.js", "reload.js"))
    failure = "No trial has a score yet."
    if snapshot.status == SearchStatus.FAILED:
        failure = describe_search_failure(snapshot)
    elif analysis.infeasible:
        failure = "No trial that satisfies search.constraints has a score yet."
    columns, rows = build_trial_table(analysis)
    return render_template(
        "report.html",
        **analyze_search(analysis),
        signature=signature,
        script=script,
        script_hash=_encode_base64(hashlib.sha256(script.encode()).digest()),
        name=snapshot.space.name,
        summary=f"{describe_counts(snapshot.space, snapshot.state)} in {format_duration(snapshot.state.elapsed)}.",
        data=describe_data(snapshot.space, data) if data or not snapshot.space.is_builtin else "",
        is_builtin=snapshot.space.is_builtin,
        failure=failure,
        search_charts=[*progress.iter_charts(analysis), *timeline.iter_charts(analysis)],
        trade_off_charts=list(trade_offs.iter_charts(analysis)),
        setting_charts=list(settings.iter_charts(analysis)),
        model_charts=list(model.iter_charts(summary, data.get("classes", []))),
        images={name: _encode_base64(file) for name, file in summary.artifacts.items() if name.endswith(".png")},
        histogram_charts=list(model.iter_histogram_charts(summary)),
        histogram_epochs=sorted({epoch for epochs in summary.histograms.values() for epoch in epochs}),
        checkpoint_errors=summary.errors,
        columns=columns,
        rows=rows,
    )


def render_template(template_name: str, **context: Any) -> bytes:
    """Return a page in which all text of `context` is escaped."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(value=format_value, score=describe_score)
    environment.globals.update(palette=theme.PALETTE, css_variables=theme.CSS_VARIABLES)
    return escape_control_characters(environment.get_template(template_name).render(context)).encode()


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
