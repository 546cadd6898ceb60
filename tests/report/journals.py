"""Experiments of any kind of space, written trial by trial from given rows."""

import random
from dataclasses import dataclass, field

from tune_harness.experiment import events, journal
from tune_harness.experiment.checkpoints import Checkpoint
from tune_harness.experiment.location import open_storage
from tune_harness.experiment.reader import ExperimentSnapshot, write_manifest
from tune_harness.space import Space

DATA_SUMMARY = {"train": 1000, "val": 10_000, "test": 10_000, "classes": ["a", "b"], "shape": [1, 8, 8]}
FUNCTION = {"objective": "package.module:train"}
COMMAND = {"command": ["train", "{x}"]}
USER_SPACE = {"params": {"x": {"uniform": [0, 1]}}, "search": {"metric": "reward", "mode": "max"}}


@dataclass
class TrialSpec:
    params: dict
    rows: list
    state: str = "completed"
    measurements: dict = field(default_factory=dict)
    is_enqueued: bool = False
    file_names: tuple = ()
    """Of the checkpoint of the last epoch. The files are not written, so a reader of them fails."""


def sample_params(values, count, seed=0):
    space = Space.load(values)
    generator = random.Random(seed)
    return [space.sample_params(lambda domain: domain.from_quantile(generator.random())) for _ in range(count)]


def write_trials(location, values, trials, *, is_finished=True, **manifest):
    """Write an experiment of the space `values` with `trials`, and return its snapshot."""
    space = Space.load(values)
    search = space.base.search
    storage = open_storage(location)
    defaults = {
        "name": "formula",
        "space": space.to_json_dict(),
        "metric": search.metric or "val_accuracy",
        "mode": search.mode or "max",
        "data": DATA_SUMMARY if space.is_builtin else {},
    }
    write_manifest(storage, defaults | manifest)
    append_trials(storage, trials, is_finished=is_finished)
    return ExperimentSnapshot(storage)


def append_trials(storage, trials, *, is_finished=False):
    state = ExperimentSnapshot(storage).state
    new_events = []
    for index, spec in enumerate(trials, len(state.trials)):
        trial = f"{index:04d}"
        new_events.append(events.TrialCreated(trial=trial, params=spec.params, is_enqueued=spec.is_enqueued))
        new_events.append(events.TrialStarted(trial=trial))
        new_events.append(events.TrialMeasured(trial=trial, measurements=spec.measurements))
        for epoch, row in enumerate(spec.rows, 1):
            ended = events.EpochEnded(trial=trial, state="running", row={"epoch": epoch, **row})
            if spec.file_names and epoch == len(spec.rows):
                ended.checkpoint = Checkpoint.create(trial, epoch, 0, spec.file_names)
            new_events.append(ended)
        new_events.append(events.TrialEnded(trial=trial, state=spec.state))
    if is_finished:
        new_events.append(events.LaunchEnded(state="finished"))
    for index, event in enumerate(new_events):
        event.elapsed = state.elapsed + index
    storage.append_journal(journal.encode_events(map(events.serialize_event, new_events)))
