import fcntl
import subprocess
import sys

import psutil
import pytest

from tune_harness.processes import kill_with_descendants

# Each generation leaves its parent's process group, as Ray's workers do. The last has memory that takes time to free.
PROCESS_TREE_PROGRAM = """
import os, time
for _ in range(3):
    if os.fork():
        break
    os.setpgrp()
else:
    memory = b"x" * 200_000_000
    print("up", flush=True)
time.sleep(60)
"""


@pytest.mark.slow
def test_kill_with_descendants_waits_for_processes_in_other_groups(tmp_path):
    with (tmp_path / "lock").open("w") as inherited:
        fcntl.flock(inherited, fcntl.LOCK_EX)
        root = subprocess.Popen(
            [sys.executable, "-c", PROCESS_TREE_PROGRAM], stdout=subprocess.PIPE, pass_fds=[inherited.fileno()]
        )
    with root, (tmp_path / "lock").open() as lock:
        assert root.stdout.readline() == b"up\n"
        with pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert kill_with_descendants(psutil.Process(root.pid))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert root.returncode == -9
