"""Opening the workload that a space describes."""

from tune_harness.cache import Cache
from tune_harness.formats import FORMAT_VERSION
from tune_harness.space import CommandConfig, ObjectiveConfig, Space
from tune_harness.trial.command_runner import CommandWorkload
from tune_harness.trial.function_workload import FunctionWorkload
from tune_harness.trial.runner import Workload


def open_workload(space: Space, cache: Cache, format_version: int = FORMAT_VERSION) -> Workload:
    """Open the data and the code of `space`, by the rules of an experiment of `format_version`.

    Raises:
        InputError: They cannot be found or read.
    """
    if isinstance(space.base, CommandConfig):
        return CommandWorkload.open(space)
    if isinstance(space.base, ObjectiveConfig):
        return FunctionWorkload.open(space, cache, format_version)

    # Imported here, since torch takes seconds in which Ray can already start.
    from tune_harness.trial.loop_runner import LoopWorkload

    return LoopWorkload.open(space, cache, format_version)
