"""Reducing the many redraws of a program's progress bars to one report for each epoch."""

import re
from collections import deque

type Metrics = dict[str, float | None]

_COUNTER = re.compile(r"(?<![\w./])(\d{1,9})/(\d{1,9})(?![\w./])")
_EPOCH_LABEL = re.compile(r"(?i)(?<![\w/])epoch\W{0,3}(\d++)(?!%)")
_EPOCH_HEADING = re.compile(r"(?i)\W*+epoch\W{0,3}(\d++)(?:\W++\d++)?\W*")


def has_progress_indicator(line: str) -> bool:
    """Return whether `line` has a counter such as `3/10` or a label such as `Epoch 3`."""
    return bool(_COUNTER.search(line) or _EPOCH_LABEL.search(line))


class ProgressBarTracker:
    """Detects the ends of epochs. Each method returns the metrics of the epochs that have ended with its call.

    The first rule that applies delimits the epochs:

    1. The output has labels such as `Epoch 3`: the label changes.
    2. The bar's total is `epochs`: its position advances.
    3. The bar has another total, so it counts batches: its position decreases.
    4. The line has no counter: the metric's value changes.

    Args:
        metric: The name of the searched metric.
        epochs: The number of reports that a complete run makes.
    """

    def __init__(self, metric: str, epochs: int) -> None:
        self._metric = metric
        self._epochs = epochs
        self._label: int | None = None
        self._epoch_position = 0
        self._batch_counter = (0, 0)
        self._displayed: Metrics | None = None
        self._unreported: deque[Metrics] = deque(maxlen=epochs)
        self._is_lagging = False
        """Whether a bar over epochs advances before it displays the epoch's value."""

    def process_plain_line(self, line: str) -> list[Metrics]:
        """Take the label from a line that has nothing else, such as Keras's `Epoch 3/10`."""
        heading = _EPOCH_HEADING.fullmatch(line)
        return self._set_label(int(heading[1][:9])) if heading else []

    def process_redraw(self, line: str, metrics: Metrics | None) -> list[Metrics]:
        """Process one state of a bar. `metrics` is None if it lacks the searched metric. A repeat has no effect."""
        counters = [(int(position), int(total)) for position, total in _COUNTER.findall(line)]
        labels = [int(number[:9]) for number in _EPOCH_LABEL.findall(line)]
        labels += [position for position, total in counters[:-1] if total == self._epochs]
        reports = self._set_label(labels[0]) if labels else []
        if self._label is None:
            if not counters:
                return [metrics] if metrics and self._update_displayed(metrics) else []
            position, total = counters[-1]
            if total == self._epochs:
                return self._process_epoch_bar(position, metrics)
            previous_position, previous_total = self._batch_counter
            if total == previous_total and position < previous_position:
                reports = self._pop_last_value()
            if metrics or total == previous_total:
                self._batch_counter = position, total
        if metrics:
            self._unreported.append(metrics)
        return reports

    def flush(self) -> list[Metrics]:
        """End the current epoch, at the end of the bars."""
        if self._is_lagging and self._displayed and self._label is None:
            self._is_lagging = False
            self._unreported.append(self._displayed)
        return self._pop_last_value()

    def _set_label(self, label: int) -> list[Metrics]:
        if label == self._label:
            return []
        self._label = label
        return self._pop_last_value()

    def _process_epoch_bar(self, position: int, metrics: Metrics | None) -> list[Metrics]:
        if metrics is None:
            if self._displayed is None:
                self._epoch_position = position
            return []
        step_count = position - self._epoch_position
        self._epoch_position = position
        if self._displayed is None:
            self._is_lagging = position > 0 and step_count == 0
        is_new = self._update_displayed(metrics)
        reports = []
        if step_count > 0:
            # tqdm skips positions when epochs are short, and a plateau displays no new value.
            reports = list(self._unreported)[-step_count:]
            self._unreported.clear()
            is_new = is_new and len(reports) == step_count
            reports += [metrics] * (step_count - len(reports))
        if is_new:
            self._unreported.append(metrics)
        return reports

    def _update_displayed(self, metrics: Metrics) -> bool:
        """Store `metrics`, and return whether the searched one has changed."""
        is_new = self._displayed is None or self._displayed[self._metric] != metrics[self._metric]
        self._displayed = metrics
        return is_new

    def _pop_last_value(self) -> list[Metrics]:
        reports = [self._unreported[-1]] if self._unreported else []
        self._unreported.clear()
        return reports
