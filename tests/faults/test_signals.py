import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PRELUDE = """
import ctypes, multiprocessing, os, signal, threading, time
from tune_harness.api import signals
signals._DEADLINE_SECONDS = 0.1
with signals.Signals() as handler:
    handler.defer_interrupts()
"""


def run_program(*lines):
    program = PRELUDE + "".join(f"    {line}\n" for line in lines)
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)


def test_sigterm_ends_driver_blocked_in_native_code():
    process = run_program(
        "threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()",
        # Taking a held mutex again waits forever, and no signal interrupts that.
        "mutex, lock = ctypes.create_string_buffer(256), ctypes.CDLL(None).pthread_mutex_lock",
        "lock(mutex), lock(mutex)",
    )
    assert "Stopped by SIGTERM. To go on:" in process.stderr
    assert process.returncode == 128 + signal.SIGTERM


def test_sigterm_to_forked_child_does_not_stop_search():
    process = run_program(
        "forks = multiprocessing.get_context('fork')",
        "ready = forks.Event()",
        "child = forks.Process(target=lambda: (ready.set(), time.sleep(60)))",
        "child.start(), ready.wait(), child.terminate(), child.join(), time.sleep(0.5)",
        "print(child.exitcode, handler.received)",
    )
    assert (process.returncode, process.stdout) == (0, "-15 None\n"), process.stderr
