"""Running the product as a user does."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tune_harness import Experiment, HarnessError

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "tune_harness"]
# As if Slurm had given one core, so that one worker runs all trials. Each worker takes seconds to start.
ONE_WORKER = {"SLURM_CPUS_ON_NODE": "1"}


def run_cli(*arguments, cwd=None, code=0, env=None):
    process = subprocess.run(
        [*COMMAND, *map(str, arguments)], cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True
    )
    assert process.returncode == code, process.stderr
    assert "Traceback" not in process.stderr
    return process


def get_status(directory):
    return json.loads(run_cli("status", directory, "--json").stdout)


def get_histories(directory):
    """Return each trial's rows without their times, by trial id."""
    return {
        trial.id: [{key: value for key, value in row.items() if key != "elapsed"} for row in trial.history]
        for trial in Experiment.open(directory).trials
    }


def count_epochs(directory):
    try:
        return sum(map(len, get_histories(directory).values()))
    except HarnessError:
        return 0


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was not check_condition within {seconds} seconds."
        time.sleep(0.1)
    return result


class BackgroundProcess:
    """A command in the background. A marker in the environment identifies all its processes, also orphans."""

    def __init__(self, *arguments, log, cwd=None, env=None):
        self.marker = uuid.uuid4().hex
        self.log = Path(log)
        # Ray's workers write their title over the environment unless they are told not to.
        marked_env = os.environ | (env or {}) | {"TEST_MARKER": self.marker, "SPT_NOENV": "1"}
        self.process = self._start([*map(str, arguments)], cwd, marked_env)

    def _start(self, arguments, cwd, env):
        with self.log.open("w") as file:
            command = [*COMMAND, *arguments]
            return subprocess.Popen(command, cwd=cwd, env=env, stdout=file, stderr=file, start_new_session=True)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill_all()

    @property
    def output(self):
        return self.log.read_text()

    def wait_until(self, condition):
        def check_condition():
            assert self.process.poll() is None or condition(), self.output
            return condition()

        return wait_until(check_condition)

    def list_processes(self):
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARKER") == self.marker and process.status() != psutil.STATUS_ZOMBIE:
                    processes.append(process)
        return processes

    def kill_all(self):
        self.process.kill()
        while alive := self.list_processes():
            for process in alive:
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
        self.process.wait()
