"""Runs a program, and ends its whole process tree when it exits or when standard input closes.

Usage: python -m tune_harness.supervisor ENVIRONMENT_JSON TEMP_DIRECTORY PROGRAM [ARGUMENT...]

Standard input closes when the parent says so and when the parent is killed. `TEMP_DIRECTORY` is then deleted.
`ENVIRONMENT_JSON` has the variables to change for the program, with null for those to remove.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import threading

import psutil

from tune_harness.processes import kill_processes

_PR_SET_CHILD_SUBREAPER = 36
_START_ERROR_EXIT_CODE = 127


def main() -> None:
    changes, temp_directory, *arguments = sys.argv[1:]
    # Ray kills the direct children of a worker that it ends, so the work is done in a grandchild.
    if child_id := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1]) % 256)
    if psutil.LINUX:
        # Orphans become children of this process and not of init, so a daemon stays in the tree.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    environment = {name: value for name, value in (dict(os.environ) | json.loads(changes)).items() if value is not None}
    try:
        program = subprocess.Popen(arguments, env=environment, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"Could not start {arguments[0]}: {error.strerror}", flush=True)
        os._exit(_START_ERROR_EXIT_CODE)
    is_input_closed = threading.Event()
    threading.Thread(target=_kill_when_input_closes, args=(program, is_input_closed), daemon=True).start()
    exit_code = program.wait()
    while kill_processes(descendants := psutil.Process().children(recursive=True)) and _reap_children(descendants):
        pass
    if is_input_closed.is_set():
        shutil.rmtree(temp_directory, ignore_errors=True)
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


def _kill_when_input_closes(program: subprocess.Popen[bytes], is_input_closed: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    is_input_closed.set()
    program.kill()


def _reap_children(killed: list[psutil.Process]) -> bool:
    """Collect the killed processes. Return whether there were any, since one may have started another meanwhile."""
    psutil.wait_procs(killed, timeout=1)
    return bool(killed)


if __name__ == "__main__":
    main()
