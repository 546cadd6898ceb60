"""Keeping the report's page current while a search runs."""

import os
import sys
import time
import webbrowser
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

from tune_harness.experiment.events import SearchStatus
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.storage import LocalStorage
from tune_harness.export.output_file import OutputFile
from tune_harness.messages import get_logger
from tune_harness.report.checkpoints import CheckpointSummary
from tune_harness.report.page import render_page
from tune_harness.report.search_analysis import SearchAnalysis
from tune_harness.report.writing import SIGNATURE, get_page_file, write_report

logger = get_logger(__name__)

_POLL_SECONDS = 3.0
_MAX_CPU_FRACTION = 0.1


def watch_report(
    snapshot: ExperimentSnapshot,
    to: str | os.PathLike[str] | None = None,
    histograms: str | None = None,
    force: bool = False,
) -> list[str]:
    """Open the page in the browser, and rewrite it until the search is no longer running.

    The page stops reloading when this returns or raises. The arguments, the result and the errors are those of
    `write_report`, but the page of an experiment on S3 is by default `NAME-report.html` in the working directory.
    """
    if to is None and not isinstance(snapshot.storage, LocalStorage):
        to = f"{PurePosixPath(snapshot.storage.location).name}-report.html"
    output = get_page_file(snapshot, to)
    output.check_writable(force, signature=SIGNATURE)
    write_final_report = partial(write_report, snapshot, to, histograms, force)
    if snapshot.status == SearchStatus.RUNNING:
        return _update_until_search_ends(snapshot, output, write_final_report)
    paths = write_final_report()
    _open_browser(output)
    return paths


def _update_until_search_ends(
    snapshot: ExperimentSnapshot, output: OutputFile, write_final_report: Callable[[], list[str]]
) -> list[str]:
    page = _render_progress_page(snapshot)
    try:
        _write_reloading_page(output, page)
        logger.info(f"Updating {output} until the search ends. Ctrl-C ends only the updates.")
        _open_browser(output)
        cpu_seconds = 0.0
        while snapshot.status == SearchStatus.RUNNING:
            time.sleep(max(_POLL_SECONDS, cpu_seconds / _MAX_CPU_FRACTION))
            start = time.process_time()
            event_count = len(snapshot.events)
            snapshot.refresh()
            if len(snapshot.events) > event_count and snapshot.status == SearchStatus.RUNNING:
                page = _render_progress_page(snapshot)
                _write_reloading_page(output, page)
            cpu_seconds = time.process_time() - start
        return write_final_report()
    except BaseException:
        # The snapshot may be partly updated, or its storage unreachable, so the last page becomes the final one.
        output.write(page)
        raise


def _render_progress_page(snapshot: ExperimentSnapshot) -> bytes:
    """Render the page without the checkpoints, which are large and which the driver deletes as it goes."""
    return render_page(SearchAnalysis(snapshot), CheckpointSummary(), SIGNATURE)


def _write_reloading_page(output: OutputFile, page: bytes) -> None:
    """Write `page` with the attribute on which reload.js reloads it."""
    output.write(page.replace(b"<html", b'<html data-reload-seconds="%g"' % _POLL_SECONDS, 1))


def _open_browser(output: OutputFile) -> None:
    # Without a display, webbrowser would start a text browser in this terminal.
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        webbrowser.open(Path(str(output)).as_uri())
