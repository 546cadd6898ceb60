"""Reading a program's metrics from its output."""

import math
import re
from collections.abc import Collection

from tune_harness.trial.progress_bars import Metrics, ProgressBarTracker, has_progress_indicator
from tune_harness.trial.terminal_output import OutputSplitter, Segment

_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b)"
_ASSIGNMENT = r"""(?<![\w/.-])["']?({name})["']?\s*[=:]\s*["']?(?:tensor\(|np\.float\d+\()?({number})"""
_ANY_ASSIGNMENT = re.compile(_ASSIGNMENT.format(name=r"[A-Za-z_][\w/.@-]{0,63}", number=_NUMBER))
_RESERVED_NAMES = ("epoch", "epochs", "best_epoch", "elapsed", "trial", "state")
"""The harness's own columns in `status`."""
_BEST_PREFIX = "best "
_MAX_METRIC_COUNT = 32


class MetricParser:
    """Converts a program's output to reports.

    A line that has the metric is one report. A progress bar redraws its line many times in an epoch, so it gives one
    report for each epoch, and none once plain lines have the metric.

    Args:
        metric: The name of the searched metric.
        pattern: A regular expression whose group is the metric's value, or None for `name=value` and `name: value`.
        epochs: The number of reports that a complete run makes.
        sticky_names: Metrics that may be printed on other lines. Each report gets their latest values.
    """

    def __init__(self, metric: str, pattern: str | None, epochs: int, sticky_names: Collection[str] = ()) -> None:
        self._metric = metric
        self._pattern = re.compile(pattern or _ASSIGNMENT.format(name=re.escape(metric), number=_NUMBER))
        self._epochs = epochs
        self._sticky_names = set(sticky_names) - {metric}
        self._sticky_values: Metrics = {}
        self._splitter = OutputSplitter()
        self._bars = ProgressBarTracker(metric, epochs)
        self._has_unprefixed_score = False
        self._has_redraws = False
        self._has_bar_reports = False
        self._ignores_bars = False
        self._scores: list[float | None] = []
        self._reports: list[Metrics] = []

    @property
    def tail(self) -> str:
        """The end of the output, as a terminal would display it."""
        return self._splitter.tail

    def parse_output(self, text: str, *, is_last: bool = False) -> list[Metrics]:
        """Return the reports that the next chunk of output completes. `is_last` marks the end of the output."""
        for segment in self._splitter.split_chunk(text + "\n" if is_last else text):
            self._parse_segment(segment)
        if is_last:
            self._add_bar_reports(self._bars.flush())
        reports = self._reports
        self._reports = []
        return reports

    def _parse_segment(self, segment: Segment) -> None:
        metrics = self._find_metrics(segment.text)
        if segment.is_redraw and (not segment.ends_line or has_progress_indicator(segment.text)):
            self._has_redraws = True
            self._add_bar_reports(self._bars.process_redraw(segment.text, metrics))
        elif metrics:
            self._add_plain_report(metrics)
        else:
            self._add_bar_reports(self._bars.process_plain_line(segment.text))

    def _find_metrics(self, line: str) -> Metrics | None:
        """Return the line's metrics if the searched one is among them."""
        score_match = self._find_score(line)
        if not score_match and not any(name in line for name in self._sticky_names):
            return None
        values: Metrics = {}
        for name, text in _ANY_ASSIGNMENT.findall(line):
            if name.lower() not in _RESERVED_NAMES and (len(values) < _MAX_METRIC_COUNT or name in self._sticky_names):
                values.setdefault(name, _parse_number(text))
        self._sticky_values |= {name: values[name] for name in self._sticky_names & values.keys()}
        if not score_match:
            return None
        try:
            return self._sticky_values | values | {self._metric: _parse_number(score_match.groups()[-1])}
        except TypeError, ValueError:  # The group of `pattern` captured no number.
            return None

    def _find_score(self, line: str) -> re.Match[str] | None:
        """Return the first match of the metric. `best NAME` counts only while `NAME` alone has never appeared."""
        match = None
        for match in self._pattern.finditer(line):
            if line[max(0, match.start() - len(_BEST_PREFIX)) : match.start()].lower() != _BEST_PREFIX:
                self._has_unprefixed_score = True
                return match
        return None if self._has_unprefixed_score else match

    def _add_plain_report(self, metrics: Metrics) -> None:
        is_repeat = False
        if self._has_bar_reports and not self._ignores_bars:
            self._add_bar_reports(self._bars.flush())
            is_repeat = self._scores[-1] == metrics[self._metric]
        # One line before any bar may be the untrained model's score.
        self._ignores_bars = self._has_redraws or bool(self._scores)
        if not is_repeat:
            self._add_report(metrics)

    def _add_bar_reports(self, reports: list[Metrics]) -> None:
        if not self._ignores_bars:
            for metrics in reports:
                self._has_bar_reports = True
                self._add_report(metrics)

    def _add_report(self, metrics: Metrics) -> None:
        score = metrics[self._metric]
        is_summary = len(self._scores) >= self._epochs and score in self._scores
        if not is_summary:
            self._scores.append(score)
            self._reports.append(metrics)


def _parse_number(text: str) -> float | None:
    number = float(text)
    return number if math.isfinite(number) else None
