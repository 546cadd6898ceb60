import time
from contextlib import closing, contextmanager

import pytest

from tune_harness.experiment import recovery
from tune_harness.experiment.checkpoints import Checkpoint
from tune_harness.experiment.events import EpochEnded, PartialEpochSaved, TrialCreated, TrialState
from tune_harness.experiment.lease import Lease
from tune_harness.experiment.location import open_storage
from tune_harness.experiment.reader import ExperimentSnapshot, write_manifest
from tune_harness.experiment.writer import JournalWriter
from tune_harness.space import Space


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def location(request, tmp_path):
    return request.getfixturevalue("bucket") + "/deep/run" if request.param == "s3" else str(tmp_path / "run")


@contextmanager
def open_writer(location, **checkpoints):
    """Open the experiment at a location or in a `Storage`, as a launch does."""
    storage = open_storage(location) if isinstance(location, str) else location
    space = Space.load({"data": "digits", "checkpoints": checkpoints})
    if not storage.list_directory():
        manifest = {"name": "test", "space": space.to_json_dict(), "metric": "val_accuracy", "mode": "max"}
        write_manifest(storage, manifest)
    lease = Lease(storage)
    try:
        snapshot = ExperimentSnapshot(storage)
        recovery.truncate_partial_record(snapshot)
        recovery.remove_orphans(snapshot)
        with closing(JournalWriter(snapshot, lease, space.base.checkpoints, time.monotonic())) as writer:
            recovery.verify_checkpoints(writer)
            yield writer
            writer.flush()
    finally:
        lease.release()


def append_epochs(writer, trial_id, scores, last_state="completed", losses=None):
    """Append an epoch with a checkpoint for each of `scores` that the trial does not have yet."""
    if trial_id not in writer.state.all_trials:
        writer.append(TrialCreated(trial=trial_id, params={}))
    for epoch in range(len(writer.state.all_trials[trial_id].history) + 1, len(scores) + 1):
        row = {"epoch": epoch, "val_accuracy": scores[epoch - 1], "val_loss": losses[epoch - 1] if losses else 1}
        files = {"weights.pt": f"{trial_id} {epoch}".encode(), "state.pt": b"state"}
        state = TrialState(last_state) if epoch == len(scores) else TrialState.RUNNING
        checkpoint = Checkpoint.create(trial_id, epoch, 0, files)
        writer.append(EpochEnded(trial=trial_id, state=state, row=row, seconds=1, checkpoint=checkpoint), files)
        writer.flush()


def append_partial_epoch(writer, trial_id, files):
    """Append a new trial, and a checkpoint with `files` inside its first epoch."""
    writer.append(TrialCreated(trial=trial_id, params={}))
    writer.append(PartialEpochSaved(trial=trial_id, checkpoint=Checkpoint.create(trial_id, 0, 3, files)), files)


def list_stored_epochs(storage, trial_id):
    names = storage.list_directory(f"trials/{trial_id}")
    return [int(name[-6:]) + 1 for name in names if name.startswith("checkpoint")]
