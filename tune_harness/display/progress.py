"""The display of a running search: a live table in a terminal, and plain lines anywhere else."""

import time
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from tune_harness.display.describe import describe_numerics, describe_score, describe_settings
from tune_harness.display.table import build_trial_table, describe_counts
from tune_harness.experiment.events import EpochEnded, TrialEnded, TrialPlaced, TrialState
from tune_harness.experiment.state import TrialRecord
from tune_harness.experiment.writer import JournalWriter
from tune_harness.messages import console, get_logger
from tune_harness.search.controller import SearchController
from tune_harness.space.durations import format_duration

logger = get_logger(__name__)

_SHOWN_TOP_TRIAL_COUNT = 5
_SHOWN_RUNNING_TRIAL_COUNT = 8
_REDRAW_SECONDS = 0.5
_LINE_SECONDS = 60.0


class ProgressDisplay:
    """A context manager that shows only stored events, so that nothing that it shows can be lost."""

    def __init__(self, writer: JournalWriter, controller: SearchController) -> None:
        self._writer = writer
        self._controller = controller
        self._space = controller.plan.space
        self._state = writer.snapshot.state
        self._live: Live | None = None
        if console.is_interactive:
            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._draw_time = time.monotonic()
        self._logged_errors: set[str | None] = set()
        self._logged_precisions: set[str | None] = {None}

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._log_stored_events()
        if self._live:
            self._live.stop()

    def update(self) -> None:
        """Log the trials that have ended, and redraw if it is due."""
        self._log_stored_events()
        if time.monotonic() - self._draw_time < (_REDRAW_SECONDS if self._live else _LINE_SECONDS):
            return
        self._draw_time = time.monotonic()
        elapsed = self._writer.elapsed
        seconds_left = self._estimate_seconds_left()
        headline = f"{describe_counts(self._space, self._state)}. {format_duration(elapsed)} so far"
        headline += "." if seconds_left is None else f", about {format_duration(seconds_left)} left."
        if self._live is None:
            logger.info(headline)
            return
        shown = self._state.rank_trials()[:_SHOWN_TOP_TRIAL_COUNT]
        running = [trial for trial in self._state.unfinished.values() if trial.state == TrialState.RUNNING]
        shown += [trial for trial in running if trial not in shown][:_SHOWN_RUNNING_TRIAL_COUNT]
        bar = ProgressBar(total=None if seconds_left is None else elapsed + seconds_left, completed=elapsed, width=60)
        table = build_trial_table(self._space, self._state, shown, self._controller.epoch_fractions)
        self._live.update(Group(Text(headline), bar, Text(), table), refresh=True)

    def _log_stored_events(self) -> None:
        for event in self._writer.publish_events():
            if isinstance(event, TrialPlaced) and event.precision not in self._logged_precisions:
                self._logged_precisions.add(event.precision)
                logger.info(describe_numerics(event))
            elif isinstance(event, EpochEnded | TrialEnded) and event.state.is_final:
                self._log_trial_end(self._state.all_trials[event.trial])

    def _log_trial_end(self, trial: TrialRecord) -> None:
        if self._live is None:
            epochs = self._space.get_config(trial.params).epochs
            parts = [f"Trial {trial.id} {trial.state} at epoch {len(trial.history)}/{epochs}"]
            if trial.best:
                metric = self._state.objective.metric
                parts.append(f"{metric} {describe_score(trial.best[metric])}")
            parts.append(describe_settings(self._space.get_sampled_values(trial.params)))
            if trial.state == TrialState.PRUNED and trial.error:
                parts.append(trial.error)
            logger.info("  ".join(filter(None, parts)))
            self._draw_time = time.monotonic()
        # Until some trial has a score, the search may end with this very error, which is then shown once.
        if trial.state == TrialState.FAILED and trial.error not in self._logged_errors and self._state.get_best_trial():
            self._logged_errors.add(trial.error)
            logger.warning(f"Trial {trial.id} failed: {trial.error}")

    def _estimate_seconds_left(self) -> float | None:
        budget_seconds = self._controller.seconds_left
        trial_count, work_seconds = self._controller.scheduler.estimate_remaining_work()
        if not work_seconds:
            return budget_seconds
        seconds = work_seconds / min(self._controller.slot_count, trial_count)
        if budget_seconds is None:
            return seconds
        return max(0, min(seconds, budget_seconds))
