"""The command line, forked from a process that has imported torch and Ray: that is much of what a launch costs."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import COMMAND, BackgroundProcess

_fork_context = multiprocessing.get_context("forkserver")
_fork_context.set_forkserver_preload(
    ["tune_harness.cli", "tune_harness.api.execution", "tune_harness.trial.loop_runner"]
)
# Copied before any test adds a model's directory to it.
_PATH = sys.path.copy()


class ForkedProcess(BackgroundProcess):
    def _start(self, arguments, cwd, env):
        self.log.write_text("")
        process = _Fork(target=self._run_main, args=(arguments, self.log.absolute(), cwd or Path.cwd(), env, _PATH))
        process.start()
        return process

    def list_processes(self):
        # Other processes see only the initial environment, so the fork itself has no visible marker.
        processes = super().list_processes()
        if self.process.is_alive():
            with suppress(psutil.NoSuchProcess):
                processes.append(psutil.Process(self.process.pid))
        return processes

    @staticmethod
    def _run_main(arguments, log, cwd, env, path):
        os.setsid()
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        sys.path[:] = [str(cwd), *path]
        sys.argv[1:] = arguments
        sys.orig_argv = [*COMMAND, *arguments]
        runpy.run_module("tune_harness", run_name="__main__", alter_sys=True)


class _Fork(_fork_context.Process):
    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        return self.exitcode


def run_forked_cli(*arguments, code=0, **options):
    """Run a command, assert that it exits with `code`, and return both its output streams as one text."""
    with tempfile.NamedTemporaryFile() as log, ForkedProcess(*arguments, log=log.name, **options) as command:
        assert command.process.wait() == code, command.output
        assert "Traceback" not in command.output
        return command.output
