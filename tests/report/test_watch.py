import itertools
import signal
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from tests.report.journals import FUNCTION, USER_SPACE, TrialSpec, append_trials, write_trials
from tune_harness.cli import app
from tune_harness.experiment import lease
from tune_harness.report import watch

RELOAD_ATTRIBUTE = "data-reload-seconds"


def make_trials(*rewards):
    return [TrialSpec({"params.x": 0.5}, [{"reward": reward}]) for reward in rewards]


@pytest.fixture(autouse=True)
def opened_urls(monkeypatch):
    """Simulate a display and a live driver, and record what the browser is asked to open."""
    urls = []
    monkeypatch.setenv("DISPLAY", ":simulated")
    monkeypatch.setattr(watch.webbrowser, "open", urls.append)
    monkeypatch.setattr(lease, "is_held", lambda storage: True)
    return urls


def run_between_polls(monkeypatch, steps):
    """Replace each sleep with the next step of a generator. Each poll takes 2 s of CPU. Return the sleeps' lengths."""
    durations = []

    def sleep(seconds):
        durations.append(seconds)
        next(steps, None)

    monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=sleep, process_time=itertools.count(0, 2).__next__))
    return durations


@pytest.mark.slow
@pytest.mark.parametrize("is_on_s3", [False, True])
def test_watch_updates_page_until_search_ends(tmp_path, monkeypatch, request, opened_urls, is_on_s3):
    monkeypatch.chdir(tmp_path)
    location = f"{request.getfixturevalue('bucket')}/search" if is_on_s3 else tmp_path
    page = tmp_path / ("search-report.html" if is_on_s3 else "report.html")
    snapshot = write_trials(location, FUNCTION | USER_SPACE, make_trials(1), is_finished=False)

    def iter_steps():
        assert "Best so far: trial 0000" in page.read_text()
        yield append_trials(snapshot.storage, make_trials(2))
        assert "Best so far: trial 0001" in page.read_text()
        assert RELOAD_ATTRIBUTE in page.read_text()
        yield page.unlink()
        assert not page.exists(), "The page was rewritten although the journal had not grown."
        yield append_trials(snapshot.storage, make_trials(3), is_finished=True)

    durations = run_between_polls(monkeypatch, iter_steps())
    assert watch.watch_report(snapshot) == [str(page)]
    assert "Best: trial 0002" in page.read_text()
    assert RELOAD_ATTRIBUTE not in page.read_text()
    assert opened_urls == [page.as_uri()]
    assert durations == [3, 20, 20]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_watch_command_leaves_final_page_on_signal(tmp_path, monkeypatch, number):
    write_trials(tmp_path, FUNCTION | USER_SPACE, [], is_finished=False)
    run_between_polls(monkeypatch, map(signal.raise_signal, [number]))
    assert CliRunner().invoke(app, ["report", str(tmp_path), "--watch"]).exit_code == 128 + number
    page = (tmp_path / "report.html").read_text()
    assert "No trial has a score yet" in page
    assert RELOAD_ATTRIBUTE not in page


@pytest.mark.parametrize("is_finished", [True, False])
def test_watch_returns_without_driver_or_display(tmp_path, monkeypatch, opened_urls, is_finished):
    monkeypatch.setattr(lease, "is_held", lambda storage: False)
    monkeypatch.setattr(watch, "sys", SimpleNamespace(platform="linux"))
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    watch.watch_report(write_trials(tmp_path, FUNCTION | USER_SPACE, [], is_finished=is_finished))
    assert RELOAD_ATTRIBUTE not in (tmp_path / "report.html").read_text()
    assert not opened_urls


@pytest.mark.slow
def test_watched_page_reloads_and_keeps_view(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_POLL_SECONDS", 1.0)
    snapshot = write_trials(tmp_path, FUNCTION | USER_SPACE, make_trials(*range(60)), is_finished=False)
    view = "[scrollY, tableViewport.scrollTop, headings[0].ariaSort, details.open]"

    def assert_view_is_kept(heading):
        """Retry, because the browser may be between two loads."""
        expression = f"[document.readyState, document.querySelector('#answer h2').textContent, {view}]"
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            with suppress(AssertionError, KeyError):
                state, text, actual_view = browser.evaluate(expression)
                if state == "complete" and text.startswith(heading):
                    break
            time.sleep(0.1)
        assert text.startswith(heading)
        assert actual_view == [400, 150, "descending", True]

    def iter_steps():
        browser.open(tmp_path / "report.html", 1280)
        browser.evaluate(
            "headings[0].click(); headings[0].click(); details.open = true;"
            "tableViewport.scrollTop = 150; scrollTo(0, 400)"
        )
        yield append_trials(snapshot.storage, make_trials(60))
        assert_view_is_kept("Best so far: trial 0060")
        yield append_trials(snapshot.storage, make_trials(61), is_finished=True)

    run_between_polls(monkeypatch, iter_steps())
    watch.watch_report(snapshot)
    assert_view_is_kept("Best: trial 0061")
    browser.events.clear()
    browser.send("Runtime.evaluate", expression="new Promise(resolve => setTimeout(resolve, 1500))", awaitPromise=True)
    assert not browser.get_events("Page.frameStartedLoading")
