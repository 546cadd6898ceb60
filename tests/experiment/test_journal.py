import errno
import itertools
import json
import os
import tempfile
import threading
import time
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.experiment.conftest import append_epochs, append_partial_epoch, list_stored_epochs, open_writer
from tune_harness.errors import HarnessError, InputError
from tune_harness.experiment import checkpoints, journal, lease, s3
from tune_harness.experiment.checkpoints import read_checkpoint
from tune_harness.experiment.events import EpochEnded, LaunchStarted, TrialEnded, TrialState
from tune_harness.experiment.lease import Lease
from tune_harness.experiment.location import open_storage
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.experiment.storage import LocalStorage


@pytest.mark.slow
@given(st.lists(st.sampled_from([None, 0.1, 0.2, 0.3]), min_size=1, max_size=7), st.integers(0, 3), st.randoms())
def test_retention_keeps_latest_best_and_periodic_checkpoints(scores, keep_every, rng):
    losses = [rng.choice([1, 2]) for _ in scores]
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as directory:
        with open_writer(directory, keep_every=keep_every) as writer:
            append_epochs(writer, "0000", scores, last_state="running", losses=losses)
        ranked = sorted(
            (-score, loss, epoch) for epoch, (score, loss) in enumerate(zip(scores, losses, strict=True), 1) if score
        )
        expected = {len(scores), *(epoch for _, _, epoch in ranked[:1])}
        if keep_every:
            expected.update(range(keep_every, len(scores) + 1, keep_every))
        assert list_stored_epochs(writer.storage, "0000") == sorted(expected)


def test_retention_keeps_only_top_trials_and_ignores_diverged(location):
    with open_writer(location, keep_trials=2) as writer:
        append_epochs(writer, "0000", [0.5, 0.6])
        append_epochs(writer, "0001", [0.99], last_state="running")
        writer.append(TrialEnded(trial="0001", state=TrialState.DIVERGED))
        append_epochs(writer, "0002", [0.1], last_state="running")
        append_epochs(writer, "0003", [0.9], last_state="pruned")
        append_epochs(writer, "0004", [0.8, 0.7])
    snapshot = ExperimentSnapshot.open(location)
    assert {
        trial: list_stored_epochs(snapshot.storage, trial) for trial in snapshot.storage.list_directory("trials")
    } == {
        "0002": [1],
        "0003": [1],
        "0004": [1, 2],
    }
    assert snapshot.state.get_best_trial().id == "0003"
    assert (snapshot.status, snapshot.state.all_trials["0002"].state) == ("interrupted", "interrupted")


def patch_checksum_to_wait(monkeypatch, allowed):
    """Make each checksum wait for the event `allowed`. After 5 seconds it returns a wrong value."""
    original = checkpoints.compute_checksum
    monkeypatch.setattr(checkpoints, "compute_checksum", lambda content: allowed.wait(5) and original(content))


def test_writer_computes_checksums_in_background(tmp_path, monkeypatch):
    allowed = threading.Event()
    patch_checksum_to_wait(monkeypatch, allowed)
    with open_writer(str(tmp_path)) as writer:
        append_partial_epoch(writer, "0000", {"weights.pt": b"abc"})
        allowed.set()
    assert ExperimentSnapshot.open(tmp_path).events[-1].checkpoint.sha256 == {"weights.pt": sha256(b"abc").hexdigest()}


def test_flush_waits_only_for_given_trial(tmp_path, monkeypatch):
    allowed = threading.Event()
    with open_writer(str(tmp_path)) as writer:
        append_epochs(writer, "0000", [0.5], last_state="pending")
        patch_checksum_to_wait(monkeypatch, allowed)
        append_partial_epoch(writer, "0001", {"weights.pt": b"abc"})
        writer.flush("0000")
        threading.Timer(0.1, allowed.set).start()
        writer.flush("0001")
        assert read_checkpoint(writer.storage, writer.state.all_trials["0001"].latest_checkpoint) == {
            "weights.pt": b"abc"
        }


class SimulatedCrash(BaseException):
    pass


@pytest.mark.slow
def test_writer_crash_at_any_call_leaves_complete_checkpoint(tmp_path, monkeypatch):
    scores = {"0000": [0.1, 0.3, 0.2, 0.25], "0001": [0.4, 0.2]}

    def append_trials(writer):
        for trial in scores:
            append_epochs(writer, trial, scores[trial])

    for crash_at in itertools.count():
        location = str(tmp_path / str(crash_at))
        calls = itertools.count()

        def wrap_with_crash(original, calls=calls, crash_at=crash_at):
            # Nothing reaches the disk after the crash, not even from a `finally`.
            def call(*arguments, **options):
                if next(calls) >= crash_at:
                    raise SimulatedCrash
                return original(*arguments, **options)

            return call

        try:
            with open_writer(location, keep_trials=1) as writer, monkeypatch.context() as patch:
                writer.append(LaunchStarted())
                writer.flush()
                for name in ("fsync", "replace", "unlink", "rmdir", "mkdir"):
                    patch.setattr(os, name, wrap_with_crash(getattr(os, name)))
                append_trials(writer)
        except SimulatedCrash:
            pass
        else:
            break
        snapshot = ExperimentSnapshot.open(location)
        shown = [event.row for event in writer.snapshot.events if isinstance(event, EpochEnded)]
        assert [event.row for event in snapshot.events if isinstance(event, EpochEnded)][: len(shown)] == shown
        for trial in snapshot.state.trials:
            if trial.history and (not trial.ended or trial is snapshot.state.get_best_trial()):
                for epoch in (len(trial.history), trial.best["epoch"]):
                    assert (
                        read_checkpoint(snapshot.storage, trial.get_checkpoint(epoch))["weights.pt"]
                        == f"{trial.id} {epoch}".encode()
                    )
        with open_writer(location, keep_trials=1) as writer:
            append_trials(writer)
        assert writer.storage.list_directory("trials") == ["0001"]
        assert writer.storage.list_directory("trials/0001/checkpoint_000000") == ["state.pt", "weights.pt"]
    assert crash_at > 60


@given(st.integers(0, 200), st.sampled_from([b"", b"\0" * 9, b'{"crc":\n']))
def test_decode_events_returns_complete_lines_of_truncated_journal(length, garbage):
    events = [{"type": "x", "text": "é\n" * number} for number in range(4)]
    content = journal.encode_events(events)[:length]
    assert journal.decode_events(content + garbage, "here") == (
        events[: content.count(b"\n")],
        content.rfind(b"\n") + 1,
    )


def test_recovery_drops_and_logs_partial_record(location, capsys):
    with open_writer(location) as writer:
        append_epochs(writer, "0000", [0.1], last_state="running")
    writer.storage.append_journal(b'{"crc":"0badf00d","type":"epo')
    with open_writer(location) as writer:
        append_epochs(writer, "0000", [0.1, 0.2])
    assert "torn" in capsys.readouterr().err
    assert [row["epoch"] for row in ExperimentSnapshot.open(location).state.trials[0].history] == [1, 2]


def test_snapshot_reports_unrecoverable_corruption(tmp_path):
    with open_writer(str(tmp_path)) as writer:
        append_epochs(writer, "0000", [0.1, 0.2])
    path = tmp_path / "journal.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"val_accuracy":0.1', b'"val_accuracy":0.9'))
    with pytest.raises(HarnessError, match="line 2 of the journal is damaged"):
        ExperimentSnapshot.open(tmp_path)
    path.unlink()
    with pytest.raises(HarnessError, match="journal is missing"):
        ExperimentSnapshot.open(tmp_path)
    (tmp_path / "experiment.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="has format 99"):
        ExperimentSnapshot.open(tmp_path)


@pytest.mark.parametrize(
    ("last_state", "corrupt_epochs", "epochs_left", "kept"),
    [
        ("running", [5], 4, [2, 3, 4]),
        ("running", [4], 5, [2, 3, 5]),
        ("running", [3], 2, [2]),
        ("running", [2, 3], 0, []),
        ("completed", [5], 5, [2, 3, 4]),
        ("completed", [3], 2, [2]),
    ],
)
def test_recovery_rolls_back_minimally_after_corrupt_checkpoint(
    location, capsys, last_state, corrupt_epochs, epochs_left, kept
):
    with open_writer(location, keep_every=2) as writer:
        append_epochs(writer, "0000", [0.1, 0.2, 0.9, 0.4, 0.5], last_state=last_state)
    for epoch in corrupt_epochs:
        writer.storage.write(f"trials/0000/checkpoint_{epoch - 1:06d}/weights.pt", b"corrupt")
    with open_writer(location, keep_every=2):
        assert "is damaged" in capsys.readouterr().err
    trial = ExperimentSnapshot.open(location).state.trials[0]
    assert (len(trial.history), list_stored_epochs(writer.storage, "0000")) == (epochs_left, kept)
    assert trial.ended == (last_state == "completed" and epochs_left == 5)


def test_failed_write_keeps_last_valid_checkpoint(tmp_path):
    class FullDiskStorage(LocalStorage):
        def write(self, path, content, **options):
            if "checkpoint_000002" in path:
                raise OSError(errno.ENOSPC, "No space left on device")
            super().write(path, content, **options)

    with pytest.raises(HarnessError, match="No space left"), open_writer(FullDiskStorage(tmp_path)) as writer:
        append_epochs(writer, "0000", [0.1, 0.2, 0.3])
    assert len(ExperimentSnapshot.open(tmp_path).state.trials[0].history) == 2
    assert list_stored_epochs(writer.storage, "0000") == [2]


def test_lease_rejects_second_driver_until_released(location):
    storage = open_storage(location)
    first = Lease(storage)
    with pytest.raises(InputError, match=f"in use by a running search \\(process {os.getpid()}"):
        Lease(storage)
    first.release()
    assert not lease.is_held(storage)
    Lease(storage).release()


@pytest.mark.slow
def test_remote_lease_expires_after_heartbeat_stops(location, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)
    monkeypatch.setattr(lease, "_is_local", lambda holder: False)
    storage = open_storage(location)
    first = Lease(storage)
    with pytest.raises(InputError, match="in use"):
        Lease(storage)
    first._released.set()  # as if it were suspended
    first._heartbeat_thread.join()
    started = time.monotonic()
    second = Lease(storage)
    assert time.monotonic() - started >= 2
    with pytest.raises(HarnessError, match="taken over"):
        first.check()
    second.check()
    second.release()


@pytest.mark.slow
def test_s3_journal_rejects_replaced_driver_and_survives_compaction(bucket, monkeypatch):
    monkeypatch.setattr(s3, "_SEGMENTS_BETWEEN_COPIES", 3)
    old = open_storage(f"{bucket}/run")
    new = open_storage(f"{bucket}/run")
    lines = [json.dumps(number).encode() + b"\n" for number in range(11)]
    for line in lines[:10]:
        old.append_journal(line)
    new.read_journal()
    new.append_journal(lines[10])
    with pytest.raises(FileExistsError):
        old.append_journal(b"late\n")
    assert old.read_journal() == b"".join(lines)
    with pytest.raises(InputError, match="credentials"):
        open_storage("s3://key:secret@bucket/run")
