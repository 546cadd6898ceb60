"""Ray's messages, which go to the experiment's log and not to the terminal."""

import logging
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tune_harness.engine import ray_compat

_MAX_ENTRIES = 2000
_MAX_BYTES_PER_WORKER = 2**16


class RayLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._entries: deque[str] = deque(maxlen=_MAX_ENTRIES)

    def emit(self, record: logging.LogRecord) -> None:
        self._entries.append(self.format(record))

    @contextmanager
    def capture_messages(self) -> Iterator[None]:
        logger = logging.getLogger("ray")
        previous = logger.handlers, logger.propagate
        logger.handlers, logger.propagate = [self], False
        try:
            with warnings.catch_warnings(), ray_compat.redirect_driver_notices(self._entries.extend):
                warnings.filterwarnings("ignore", module=r"ray\b")
                yield
        finally:
            logger.handlers, logger.propagate = previous

    def read_content(self, temp_directory: Path) -> bytes:
        """Return the messages, and the end of what each worker of a private cluster has printed."""
        parts = ["\n".join(list(self._entries)).encode(errors="replace")]
        for path in sorted(temp_directory.glob("session_latest/logs/worker-*")):
            with suppress(OSError), path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _MAX_BYTES_PER_WORKER))
                if printed := b"".join(line for line in file if not line.startswith(b":")):
                    parts.append(b"--- %s\n%s" % (path.name.encode(), printed))
        return b"\n".join(parts) + b"\n"
