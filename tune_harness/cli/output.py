"""Results go to standard output, and all else to standard error."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout

from tune_harness.messages import escape_control_characters


def run_with_stdout_redirected[Result](work: Callable[[], Result]) -> Result:
    """Call `work` with standard output sent to standard error: what the user's code prints is not a result."""
    with redirect_stdout(sys.stderr):
        return work()


def print_lines(lines: list[str]) -> None:
    print(escape_control_characters("\n".join(lines)))


def print_json(document: object) -> None:
    print(json.dumps(document, allow_nan=False))
