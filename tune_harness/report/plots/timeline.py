"""The chart of trials on workers over time."""

from collections.abc import Iterator
from dataclasses import dataclass

from tune_harness.experiment.events import StateChange, TrialEvent, TrialPlaced, TrialStarted, TrialState
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import TrialRecord
from tune_harness.report.plots import trials
from tune_harness.report.plots.chart import WIDE_WIDTH, Chart, Point, make_rectangle
from tune_harness.report.plots.scales import Scale, make_time_scale
from tune_harness.report.search_analysis import SearchAnalysis

_MAX_WORKER_COUNT = 64


@dataclass
class RunInterval:
    """A time span in which a trial occupied a worker."""

    trial: TrialRecord
    start: float
    end: float
    location: str = ""
    """The node and the GPUs."""


def iter_charts(analysis: SearchAnalysis) -> Iterator[Chart]:
    all_rows = _assign_rows(get_run_intervals(analysis.snapshot))
    if not all_rows:
        return
    rows = all_rows[:_MAX_WORKER_COUNT]
    caption = "A row for each worker."
    if len(rows) < len(all_rows):
        caption += f" Shows {len(rows)} of {len(all_rows)} workers."
    time_scale = make_elapsed_scale(analysis.snapshot)
    gap = (time_scale.high - time_scale.low) / WIDE_WIDTH
    first_rows: dict[str, int] = {}
    rectangles: dict[TrialRecord, list[list[Point]]] = {}
    for index, row in enumerate(rows):
        first_rows.setdefault(row[0].location or "not placed", index)
        for interval in row:
            end = max(interval.start + 0.6 * gap, interval.end - gap)
            rectangles.setdefault(interval.trial, []).append(make_rectangle(interval.start, end, index, 0.88))
    chart = Chart(
        "Trials on workers",
        time_scale,
        Scale("", len(rows) - 0.5, -0.5, {index: location for location, index in first_rows.items()}),
        caption,
        trials.make_legend(analysis, rectangles),
        width=WIDE_WIDTH,
        height=46 + len(rows) * max(10, min(24, 320 // len(rows))),
    )
    chart.axes.grid(False, axis="y")
    for style, group in trials.iter_groups(analysis, rectangles):
        polygons = [rectangle for trial in group for rectangle in rectangles[trial]]
        tooltips = trials.format_tooltips(analysis, (trial for trial in group for _ in rectangles[trial]))
        chart.add_polygons(polygons, tooltips, facecolor=style.color, alpha=0.45 if style.is_hollow else 1.0)
    yield chart


def make_elapsed_scale(snapshot: ExperimentSnapshot) -> Scale:
    """Return a time scale from the first trial's start, because reading the data may take longer than all trials."""
    start = next(event.elapsed for event in snapshot.events if isinstance(event, TrialStarted))
    return make_time_scale(start, snapshot.state.elapsed)


def get_run_intervals(snapshot: ExperimentSnapshot) -> list[RunInterval]:
    """Return the intervals of all trials and replicates, in the order of their starts."""
    intervals = []
    active: dict[str, RunInterval] = {}
    for event in snapshot.events:
        if not isinstance(event, TrialEvent):
            active.clear()
        elif isinstance(event, TrialStarted):
            active[event.trial] = RunInterval(snapshot.state.all_trials[event.trial], event.elapsed, event.elapsed)
            intervals.append(active[event.trial])
        elif interval := active.get(event.trial):
            interval.end = event.elapsed
            if isinstance(event, TrialPlaced):
                interval.location = " ".join([event.node or "", *(f"GPU {gpu}" for gpu in event.gpus)])
            if isinstance(event, StateChange) and event.state != TrialState.RUNNING:
                del active[event.trial]
    return [interval for interval in intervals if interval.location or interval.end > interval.start]


def _assign_rows(intervals: list[RunInterval]) -> list[list[RunInterval]]:
    """Group the intervals into rows that each have one location and no overlap."""
    rows_by_location: dict[str, list[list[RunInterval]]] = {}
    for interval in intervals:
        rows = rows_by_location.setdefault(interval.location, [])
        if free_row := next((row for row in rows if row[-1].end <= interval.start), None):
            free_row.append(interval)
        else:
            rows.append([interval])
    return [row for location in sorted(rows_by_location) for row in rows_by_location[location]]
