"""A time budget that does not depend on the speed of the machine."""

from unittest import mock

from tests.forked import ForkedProcess
from tune_harness.experiment.writer import JournalWriter


class SearchWithClockJump(ForkedProcess):
    """Its clock advances by an hour when the third trial ends, so a time budget expires there on any machine."""

    @staticmethod
    def _run_main(*arguments):
        def append_and_advance_clock(writer, event, files=None, append=JournalWriter.append):
            previous_count = sum(trial.ended for trial in writer.state.trials)
            append(writer, event, files)
            if previous_count < 3 <= sum(trial.ended for trial in writer.state.trials):
                writer._time_origin -= 3600

        with mock.patch.object(JournalWriter, "append", append_and_advance_clock):
            ForkedProcess._run_main(*arguments)
