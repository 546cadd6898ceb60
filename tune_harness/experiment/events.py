"""The events of an experiment's journal, and their stored form."""

from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, ClassVar

from tune_harness.experiment.checkpoints import Checkpoint
from tune_harness.experiment.ranking import EpochMetrics
from tune_harness.space import Params


class TrialState(StrEnum):
    PENDING = "pending"
    """Not started, or paused at a rung."""
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    COMPLETED = "completed"
    PRUNED = "pruned"
    DIVERGED = "diverged"
    FAILED = "failed"
    STOPPED = "stopped"
    """Ended by the user. Like a pruned trial, it keeps its scores."""

    @property
    def is_final(self) -> bool:
        return self not in _UNFINISHED_STATES


_UNFINISHED_STATES = frozenset({TrialState.PENDING, TrialState.RUNNING, TrialState.INTERRUPTED})


class SearchStatus(StrEnum):
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    FINISHED = "finished"
    FAILED = "failed"


@dataclass(kw_only=True, slots=True)
class Event:
    """One line of the journal."""

    type: ClassVar[str]
    elapsed: float = 0.0
    """The seconds for which the experiment had run, over all launches. The journal sets it."""


@dataclass(kw_only=True, slots=True)
class LaunchStarted(Event):
    type = "launch"
    space: dict[str, Any] | None = None
    time_budget: float | None = None
    warm_start_params: list[Params] = field(default_factory=list)
    """The trials of `search.warm_start`, best first, so that a resume does not need that experiment."""
    command: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True, slots=True)
class LaunchEnded(Event):
    type = "stop"
    state: SearchStatus
    reason: str | None = None


@dataclass(kw_only=True, slots=True)
class TrialEvent(Event):
    trial: str


@dataclass(kw_only=True, slots=True)
class StateChange(TrialEvent):
    """An event that sets the trial's state."""

    state: TrialState


@dataclass(kw_only=True, slots=True)
class TrialCreated(TrialEvent):
    type = "trial"
    params: Params
    rerun_of: str | None = None
    """For a replicate, the trial that it trains again on `seed`."""
    seed: int | None = None
    is_enqueued: bool = False
    """Whether the user chose `params`. Such a trial does not count toward `search.trials`."""


@dataclass(kw_only=True, slots=True)
class TrialStarted(StateChange):
    type = "start"
    state: TrialState = TrialState.RUNNING


@dataclass(kw_only=True, slots=True)
class TrialPlaced(TrialEvent):
    """Where a trial runs, and with which numeric settings."""

    type = "placed"
    node: str | None = None
    gpus: list[str] = field(default_factory=list)
    threads: int | None = None
    precision: str | None = None
    optimizations: list[str] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class TrialMeasured(TrialEvent):
    """The properties of a trial's model that training does not change."""

    type = "measured"
    measurements: dict[str, float]


@dataclass(kw_only=True, slots=True)
class EpochEnded(StateChange):
    type = "epoch"
    row: EpochMetrics
    pruning_score: float | None = None
    """The score that the pruner compares, if it is not the row's own."""
    seconds: float = 0.0
    checkpoint: Checkpoint | None = None


@dataclass(kw_only=True, slots=True)
class PartialEpochSaved(TrialEvent):
    type = "partial"
    checkpoint: Checkpoint
    seconds: float = 0.0
    """The training time of the epoch so far."""


@dataclass(kw_only=True, slots=True)
class CheckpointsDropped(TrialEvent):
    type = "drop"
    names: list[str]


@dataclass(kw_only=True, slots=True)
class WorkerLost(StateChange):
    type = "fault"
    state: TrialState = TrialState.INTERRUPTED
    error: str
    counts_toward_retry_limit: bool


@dataclass(kw_only=True, slots=True)
class TrialRolledBack(StateChange):
    type = "rewind"
    state: TrialState = TrialState.INTERRUPTED
    epoch: int
    keep: list[str]
    """The names of the checkpoints that remain."""
    reason: str = ""


@dataclass(kw_only=True, slots=True)
class TrialEnded(StateChange):
    type = "end"
    error: str | None = None
    traceback: str | None = None


@dataclass(kw_only=True, slots=True)
class TrialTested(TrialEvent):
    type = "test"
    epoch: int
    metrics: dict[str, float | None]


@dataclass(kw_only=True, slots=True)
class FilesUsed(TrialEvent):
    """The user's code read or imported files that the launch had not seen."""

    type = "files"
    digests: dict[str, str]


_EVENT_CLASSES: dict[str, type[Event]] = {
    event_class.type: event_class
    for event_class in (
        LaunchStarted,
        LaunchEnded,
        TrialCreated,
        TrialStarted,
        TrialPlaced,
        TrialMeasured,
        EpochEnded,
        PartialEpochSaved,
        CheckpointsDropped,
        WorkerLost,
        TrialRolledBack,
        TrialEnded,
        TrialTested,
        FilesUsed,
    )
}
_STORED_KEYS = {"warm_start_params": "earlier", "pruning_score": "signal", "counts_toward_retry_limit": "counts"}
"""The fields whose key in the journal is not their name."""
_FIELD_KEYS = {
    event_class: {item.name: _STORED_KEYS.get(item.name, item.name) for item in fields(event_class)}
    for event_class in _EVENT_CLASSES.values()
}


def parse_event(stored: dict[str, Any]) -> Event:
    """Build an event from the JSON object of a journal line."""
    event_class = _EVENT_CLASSES[stored["type"]]
    values = {name: stored[key] for name, key in _FIELD_KEYS[event_class].items() if key in stored}
    if event_class is LaunchEnded:
        values["state"] = SearchStatus(values["state"])
    elif "state" in values:
        values["state"] = TrialState(values["state"])
    if "checkpoint" in values:
        values["checkpoint"] = Checkpoint(stored["trial"], **values["checkpoint"])
    return event_class(**values)


def serialize_event(event: Event) -> dict[str, Any]:
    """Return the JSON object of an event's journal line. Fields that are None are omitted."""
    stored: dict[str, Any] = {"type": event.type}
    for name, key in _FIELD_KEYS[type(event)].items():
        value = getattr(event, name)
        if isinstance(value, Checkpoint):
            value = {"name": value.name, "epoch": value.epoch, "step": value.step, "sha256": value.sha256}
        if value is not None:
            stored[key] = value
    return stored
