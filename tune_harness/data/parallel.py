"""Run jobs on all cores without forking this process, whose other threads may hold locks."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

Runner = Callable[[Sequence[Callable[[], Any]]], Iterator[Any]]

_MAX_WORKERS = 32


def run_in_process[Result](jobs: Sequence[Callable[[], Result]]) -> Iterator[Result]:
    """Run `jobs` one at a time in this process, and yield their results."""
    return (job() for job in jobs)


@contextmanager
def open_process_pool(max_workers: int = _MAX_WORKERS, setup: Callable[[], object] = object) -> Iterator[Runner]:
    """Yield a `Runner` that returns results in job order. No worker outlives the block or this process."""
    from joblib.externals.loky import ProcessPoolExecutor, cpu_count

    submitted: list[Future[Any]] = []

    def run[Result](jobs: Sequence[Callable[[], Result]]) -> Iterator[Result]:
        first_index = len(submitted)
        submitted.extend(executor.submit(job) for job in jobs)
        return (future.result() for future in submitted[first_index:])

    with ProcessPoolExecutor(
        min(cpu_count(), max_workers, _MAX_WORKERS),
        initializer=_start_worker,
        initargs=(os.getpid(), setup),
        env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    ) as executor:
        try:
            yield run
        finally:
            for future in submitted:
                future.cancel()


def _start_worker(parent_pid: int, setup: Callable[[], object]) -> None:
    def terminate_when_orphaned() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    # Only the parent handles SIGINT, so that workers print no tracebacks.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=terminate_when_orphaned, daemon=True).start()
    setup()
