"""A search that is killed, and the numbers that it must still reach."""

import threading
from unittest import mock

from tests.forked import ForkedProcess, run_forked_cli
from tests.support import ONE_WORKER, count_epochs, get_histories
from tune_harness import Experiment
from tune_harness.experiment.events import LaunchEnded
from tune_harness.experiment.writer import JournalWriter


class NonTerminatingSearch(ForkedProcess):
    """It never finishes, so the kill finds it running however late it comes."""

    @staticmethod
    def _run_main(*arguments):
        def append_unless_last(writer, event, files=None, append=JournalWriter.append):
            if isinstance(event, LaunchEnded):
                threading.Event().wait()
            append(writer, event, files)

        with mock.patch.object(JournalWriter, "append", append_unless_last):
            ForkedProcess._run_main(*arguments)


def assert_resumes_after_kills(arguments, tmp_path, kills=3):
    """Kill every process of a search several times. Its numbers must equal an uninterrupted run's, bit for bit."""
    arguments = [*arguments, "--set", "search.sampler=random", "--set", "search.stop=none"]
    baseline = tmp_path / "baseline"
    killed = tmp_path / "killed"
    run_forked_cli(*arguments, "--out", baseline, env=ONE_WORKER)
    total_epoch_count = count_epochs(baseline)
    for kill in range(1, kills + 1):
        target_epoch_count = min(
            total_epoch_count, max(count_epochs(killed) + 1, total_epoch_count * kill // (kills + 2))
        )
        command = ["resume", killed] if kill == 2 else [*arguments, "--out", killed]
        with NonTerminatingSearch(*command, log=tmp_path / "log") as search:
            search.wait_until(lambda: count_epochs(killed) >= target_epoch_count)  # noqa: B023
            shown = Experiment.open(killed).trials
        stopped = Experiment.open(killed)
        assert stopped.state == "interrupted"
        assert "running" not in {trial.state for trial in stopped.trials}
    run_forked_cli("resume", killed)
    assert get_histories(killed) == get_histories(baseline)
    # The times are unchanged too, so no epoch that had been shown was trained again.
    for previous, trial in zip(shown, Experiment.open(killed).trials, strict=False):
        assert trial.history[: len(previous.history)] == previous.history
    return Experiment.open(killed)
