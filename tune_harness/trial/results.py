"""Turning an exception in a trial into its result."""

import sys
import traceback

from tune_harness.errors import HarnessError
from tune_harness.experiment.events import TrialState
from tune_harness.search.jobs import EndResult
from tune_harness.usercode import describe_failure


def describe_error(error: BaseException) -> EndResult:
    """Return the result of a trial that raised `error`."""
    message = str(error) if isinstance(error, HarnessError) else describe_failure(error)
    torch = sys.modules.get("torch")
    is_out_of_memory = torch is not None and isinstance(error, torch.OutOfMemoryError)
    return EndResult(TrialState.FAILED, message, "".join(traceback.format_exception(error)), is_out_of_memory)
