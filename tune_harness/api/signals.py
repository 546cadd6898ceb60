"""Ending a search cleanly on a signal."""

import os
import shlex
import signal
import sys
import threading
from types import FrameType, TracebackType
from typing import Any, Self

from tune_harness.messages import get_logger

logger = get_logger(__name__)

# Slurm warns with SIGUSR1 before it ends a job, and a closed terminal sends SIGHUP.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_DEADLINE_SECONDS = 7.5


class Interrupted(KeyboardInterrupt):
    """A signal stopped the search. Nothing that was shown is lost."""

    def __init__(self, number: int, location: str | None = None) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number = number
        self.location = location


class Signals:
    """Raises `Interrupted` at once until `defer_interrupts` is called. From then on the search polls `received`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferred = False
        self._previous: dict[int, Any] = {}
        self._deadline: _Deadline | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # nohup asks for SIGHUP to be ignored.
            ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else set()
            self._previous = {number: signal.getsignal(number) for number in _SIGNALS if number not in ignored}
            self._deadline = _Deadline(set(self._previous) - {signal.SIGINT})
            # Otherwise a pool in the user's code would stop the search by ending its own workers.
            os.register_at_fork(after_in_child=self._restore_handlers)
        self.reinstall_handlers()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._restore_handlers()

    def defer_interrupts(self) -> None:
        """Make a signal only set `received`."""
        self._deferred = True

    def reinstall_handlers(self) -> None:
        """Install our handlers again. Ray and Tune replace them when they start."""
        for number in self._previous:
            signal.signal(number, self._handle_signal)

    def _restore_handlers(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        self._previous = {}
        self._deadline = None

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = number
            if not self._deferred:
                raise Interrupted(number)


class _Deadline:
    """Ends the process some seconds after a signal that by default would have ended it at once.

    Slurm and systemd signal a cluster's processes too, and then the driver hangs in a call to Ray, where no Python
    handler runs. The stored experiment is consistent at any moment, so this costs no more than a kill.
    """

    def __init__(self, numbers: set[int]) -> None:
        self._cancelled = threading.Event()
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._previous = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        threading.Thread(target=self._watch_signals, args=(reader, numbers), name="deadline", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()
        signal.set_wakeup_fd(self._previous)
        os.close(self._writer)

    def _watch_signals(self, reader: int, numbers: set[int]) -> None:
        with open(reader, "rb", buffering=0) as arrivals:
            while arrived := arrivals.read(1):
                if arrived[0] in numbers and not self._cancelled.wait(_DEADLINE_SECONDS):
                    try:
                        logger.warning(f"{Interrupted(arrived[0])} To go on:\n{shlex.join(sys.orig_argv)}")
                    finally:
                        os._exit(128 + arrived[0])
