"""Scripts and space files for the tests of `command`."""

import textwrap
from contextlib import suppress

import psutil
import yaml

# Starts a child, a process in a new session, and a daemon that ignores SIGTERM. Each appends its id to `pids`.
START_TREE = """
import os, signal, sys, time

def record_pid():
    with open("pids", "a") as file:
        print(os.getpid(), file=file)

record_pid()
for kind in ("child", "session", "daemon"):
    reader, writer = os.pipe()
    if os.fork() == 0:
        if kind != "child":
            os.setsid()
        if kind == "daemon" and os.fork():
            os._exit(0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        record_pid()
        os.write(writer, b".")
        time.sleep(600)
        os._exit(0)
    os.read(reader, 1)
"""
TREE_SIZE = 4


def write_script_space(directory, source, arguments=("{x}",), search=None, **values):
    """Write `train.py` and a space that runs it, and return the path of the space."""
    (directory / "train.py").write_text(textwrap.dedent(source))
    space = {
        "command": ["python", "train.py", *arguments],
        "params": {"x": {"uniform": [0, 1]}},
        "search": {"metric": "score", "mode": "max", **(search or {})},
        **values,
    }
    (directory / "space.yaml").write_text(yaml.safe_dump(space))
    return directory / "space.yaml"


def read_pids(directory):
    path = directory / "pids"
    return list(map(int, path.read_text().split())) if path.exists() else []


def list_live_pids(pids):
    live_pids = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                live_pids.append(pid)
    return live_pids
