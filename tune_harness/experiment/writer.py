"""Writing an experiment's journal and checkpoints. Only the driver does, so workers need no access to the storage."""

import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

from tune_harness.errors import HarnessError
from tune_harness.experiment import checkpoints, journal, retention
from tune_harness.experiment.checkpoints import Checkpoint, Files
from tune_harness.experiment.events import (
    CheckpointsDropped,
    EpochEnded,
    Event,
    PartialEpochSaved,
    TrialEvent,
    TrialRolledBack,
    serialize_event,
)
from tune_harness.experiment.lease import Lease
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.state import ExperimentState
from tune_harness.space.schema import CheckpointsSpec

_MAX_QUEUED_BYTES = 2**30
_FILE_THREAD_COUNT = 8


class Journal(Protocol):
    """What the search controller needs of an experiment. A simulation implements it in memory."""

    state: ExperimentState
    """With every appended event applied."""

    @property
    def elapsed(self) -> float:
        """The seconds for which the experiment has run, over all launches."""

    def append(self, event: Event, files: Files | None = None) -> None:
        """Set `event.elapsed`, apply the event to `state` and store it, with the `files` of its checkpoint."""

    def write_log(self, path: str, content: bytes) -> None:
        """Replace a file that no event names, before the next event is stored."""

    def read_checkpoint(self, checkpoint: Checkpoint) -> Files:
        """Return a checkpoint's files.

        Raises:
            CorruptCheckpointError: A file is missing or its checksum differs.
        """


@dataclass(frozen=True)
class _File:
    checkpoint: Checkpoint
    name: str
    content: bytes

    @property
    def path(self) -> str:
        return self.checkpoint.get_file_path(self.name)


@dataclass
class _Commit:
    """Files, then events, then deletions: in this order the journal never names an incomplete checkpoint."""

    trial_id: str | None
    files: list[_File] = field(default_factory=list)
    logs: dict[str, bytes] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    deletions: list[str] = field(default_factory=list)
    done: Future[None] = field(default_factory=Future)

    def has_deletion_of(self, file: _File) -> bool:
        return file.path.startswith(tuple(self.deletions))


class JournalWriter:
    """Applies each event to `state` synchronously, and appends it to the journal on a background thread, in order.

    The stored journal is therefore always a prefix of what the driver knows. Show users only `snapshot`, which
    `publish_events` keeps equal to the storage.

    Args:
        snapshot: The experiment, read under `lease`.
        lease: This driver's lease on the experiment.
        policy: Which checkpoints to keep.
        start_time: The `time.monotonic()` at which this launch began.
    """

    def __init__(self, snapshot: ExperimentSnapshot, lease: Lease, policy: CheckpointsSpec, start_time: float) -> None:
        self.snapshot = snapshot
        self.storage = snapshot.storage
        self.state = snapshot.state.copy()
        self.lease = lease
        self._policy = policy
        self._time_origin = start_time - self.state.elapsed
        self._queue: queue.SimpleQueue[_Commit | None] = queue.SimpleQueue()
        self._pending_commits: deque[_Commit] = deque()
        self._unpublished: deque[tuple[list[Event], int]] = deque()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._process_queue, name="journal-writer", daemon=True)
        self._thread.start()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._time_origin

    def append(self, event: Event, files: Files | None = None) -> None:
        """Implement `Journal.append`, and delete the checkpoints that the retention policy no longer keeps."""
        self.raise_if_failed()
        commit = _Commit(event.trial if isinstance(event, TrialEvent) else None)
        if files is not None:
            self._wait_for_capacity(commit.trial_id)
        dropped = self._list_dropped_by(event)
        self._apply(commit, event)
        trial = self.state.all_trials.get(commit.trial_id or "")
        if trial:
            dropped += self._drop(
                commit, retention.select_replaced_checkpoints(trial, self.state.objective, self._policy)
            )
        if trial is None or trial.ended:
            dropped += self._drop(commit, retention.select_outranked_checkpoints(self.state, self._policy))
        commit.deletions = self._get_directories(dropped)
        if isinstance(event, EpochEnded | PartialEpochSaved) and event.checkpoint and event.checkpoint not in dropped:
            commit.files = [_File(event.checkpoint, name, content) for name, content in (files or {}).items()]
        self._submit(commit)

    def write_log(self, path: str, content: bytes) -> None:
        self._submit(_Commit(None, logs={path: content}))

    def read_checkpoint(self, checkpoint: Checkpoint) -> Files:
        self.flush(checkpoint.trial)
        return checkpoints.read_checkpoint(self.storage, checkpoint)

    def publish_events(self) -> list[Event]:
        """Apply the events that were stored since the last call to `snapshot`, and return them."""
        published = []
        while self._unpublished:
            events, byte_count = self._unpublished.popleft()
            self.snapshot.extend(events, byte_count)
            published += events
        return published

    def flush(self, trial_id: str | None = None) -> None:
        """Wait until all events are stored, or only those of `trial_id`."""
        self._wait_for_commits(trial_id)
        self.raise_if_failed()

    def close(self) -> None:
        self._wait_for_commits(None)
        self._queue.put(None)
        self._thread.join()
        self.publish_events()

    def raise_if_failed(self) -> None:
        """Raise the error that stopped the background thread, if any."""
        if isinstance(self._error, OSError):
            raise HarnessError(
                f"Could not write to {self.storage.location}: {self._error.strerror or self._error}. "
                "The last valid checkpoints are kept, and the search can be resumed once that is fixed."
            ) from self._error
        if self._error:
            raise self._error

    def _submit(self, commit: _Commit) -> None:
        while self._pending_commits and self._pending_commits[0].done.done():
            self._pending_commits.popleft()
        self._pending_commits.append(commit)
        self._queue.put(commit)

    def _list_dropped_by(self, event: Event) -> list[Checkpoint]:
        if isinstance(event, CheckpointsDropped):
            return [self.state.all_trials[event.trial].checkpoints[name] for name in event.names]
        if isinstance(event, TrialRolledBack):
            existing = self.state.all_trials[event.trial].checkpoints.values()
            return [checkpoint for checkpoint in existing if checkpoint.name not in event.keep]
        return []

    def _apply(self, commit: _Commit, event: Event) -> None:
        event.elapsed = round(self.elapsed, 3)
        self.state.apply(event)
        commit.events.append(event)

    def _drop(self, commit: _Commit, dropped: list[Checkpoint]) -> list[Checkpoint]:
        for trial_id in dict.fromkeys(checkpoint.trial for checkpoint in dropped):
            names = [checkpoint.name for checkpoint in dropped if checkpoint.trial == trial_id]
            self._apply(commit, CheckpointsDropped(trial=trial_id, names=names))
        return dropped

    def _get_directories(self, dropped: list[Checkpoint]) -> list[str]:
        paths = []
        for checkpoint in dropped:
            if checkpoint.trial in self.state.trials_with_checkpoints:
                paths.append(checkpoint.path)
            else:
                paths.append(checkpoints.get_trial_directory(checkpoint.trial))
        return list(dict.fromkeys(paths))

    def _wait_for_commits(self, trial_id: str | None) -> None:
        for commit in self._pending_commits:
            if trial_id in (None, commit.trial_id):
                commit.done.result()

    def _wait_for_capacity(self, trial_id: str | None) -> None:
        """Keep a trial at most one checkpoint ahead of the storage, and bound the memory that queued files take."""
        queued_bytes = 0
        for commit in reversed(self._pending_commits):
            byte_count = sum(len(file.content) for file in commit.files)
            queued_bytes += byte_count
            if (byte_count and commit.trial_id == trial_id) or queued_bytes > _MAX_QUEUED_BYTES:
                commit.done.result()
                return

    def _process_queue(self) -> None:
        with ThreadPoolExecutor(_FILE_THREAD_COUNT, "checkpoint") as pool:
            while commit := self._queue.get():
                # Queued commits share one append, but no file may be written before an earlier deletion of it.
                batch = [commit]
                while not self._queue.empty() and (following := self._queue.get()):
                    if any(queued.has_deletion_of(file) for file in following.files for queued in batch):
                        self._write_batch(batch, pool)
                        batch = []
                    batch.append(following)
                self._write_batch(batch, pool)

    def _write_batch(self, batch: Sequence[_Commit], pool: ThreadPoolExecutor) -> None:
        try:
            if not self._error:
                self.lease.check()
                list(pool.map(self._write_file, [file for commit in batch for file in commit.files]))
                logs = {path: content for commit in batch for path, content in commit.logs.items()}
                list(pool.map(self.storage.write, logs, logs.values()))
                if events := [event for commit in batch for event in commit.events]:
                    content = journal.encode_events(map(serialize_event, events))
                    self.lease.check()
                    self.storage.append_journal(content)
                    self._unpublished.append((events, len(content)))
                for path in (path for commit in batch for path in commit.deletions):
                    self.storage.delete(path)
        except BaseException as error:
            self._error = error
        for commit in batch:
            commit.done.set_result(None)

    def _write_file(self, file: _File) -> None:
        # Computed here, since on the driver's main thread it would delay every trial.
        file.checkpoint.sha256[file.name] = checkpoints.compute_checksum(file.content)
        self.storage.write(file.path, file.content)
