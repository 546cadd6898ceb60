"""A journal in memory, with which tests and benchmarks drive `SearchController` without Ray or storage."""

from tune_harness.experiment.checkpoints import Checkpoint, Files
from tune_harness.experiment.events import EpochEnded, Event, PartialEpochSaved
from tune_harness.experiment.state import ExperimentState


class MemoryJournal:
    """Implements `Journal`. The caller advances `elapsed`, and every checkpoint is kept."""

    def __init__(self, state: ExperimentState) -> None:
        self.state = state
        self.elapsed = state.elapsed
        self.events: list[Event] = []
        self.logs: dict[str, bytes] = {}
        self._files: dict[str, Files] = {}

    def append(self, event: Event, files: Files | None = None) -> None:
        event.elapsed = self.elapsed
        self.state.apply(event)
        self.events.append(event)
        if isinstance(event, EpochEnded | PartialEpochSaved) and event.checkpoint:
            self._files[event.checkpoint.path] = files or {}

    def write_log(self, path: str, content: bytes) -> None:
        self.logs[path] = content

    def read_checkpoint(self, checkpoint: Checkpoint) -> Files:
        return self._files[checkpoint.path]
