"""One-line descriptions of exceptions in the user's code."""

import traceback

from tune_harness.usercode.sources import is_library_file


def describe_failure(error: BaseException) -> str:
    """Return the type and message of `error`, with the innermost line of the user's code in its traceback."""
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library_file(frame.filename)]
    location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{location}"
