import os
import shlex
import signal

import pytest

import tune_harness as th
from tests.faults.fault_injection import FaultInjectionFixture, get_temp_directory
from tests.support import count_epochs, get_histories, wait_until
from tune_harness.experiment.events import PartialEpochSaved
from tune_harness.experiment.reader import ExperimentSnapshot

pytestmark = pytest.mark.slow

# Less than the rest of the slow epoch, or the minute for which Ray's agents stay. `benchmarks.chaos` times the exits.
EXIT_TIMEOUT_SECONDS = 30


def count_saved_steps(fixture):
    saved = ExperimentSnapshot.open(fixture.out).state.trials[0].latest_checkpoint
    return saved.step if saved else 0


def test_signals_stop_search_and_resume_continues_inside_epoch(tmp_path):
    fixture = FaultInjectionFixture(tmp_path, batch_size=1, epochs=1)
    fixture.set_flag("slow")
    command = fixture.command
    progress = [0]
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):
        with fixture.start(*command) as search:
            search.wait_until(fixture.read_worker_steps)
            temp_directory = get_temp_directory(search)
            if number == signal.SIGTERM:  # Slurm and systemd send it to Ray's processes too, at worst first
                for process in search.list_processes():
                    if process.pid != search.process.pid:
                        process.terminate()
                search.wait_until(lambda: "its worker process died" in search.output)
            os.killpg(search.process.pid, number)
            assert search.process.wait(EXIT_TIMEOUT_SECONDS) == 128 + number, search.output
            wait_until(lambda: not search.list_processes(), EXIT_TIMEOUT_SECONDS)
        assert "Traceback" not in search.output
        assert not temp_directory.exists()
        stopped = th.Experiment.open(fixture.out)
        assert (stopped.state, [trial.state for trial in stopped.trials]) == ("interrupted", ["interrupted"])
        progress.append(count_saved_steps(fixture))
        command = shlex.split(search.output.splitlines()[-1])[3:]
    assert 0 < progress[1] < progress[2] <= progress[3]

    fixture.clear_flag("slow")
    with fixture.start(*command) as search:
        assert search.process.wait() == 0, search.output
    (steps,) = fixture.read_worker_steps().values()
    assert len(steps) == 2 * stopped.data["train"] - progress[-1]
    assert get_histories(fixture.out) == fixture.compute_expected_histories()


def test_kills_corruption_and_full_disk_leave_histories_unchanged(tmp_path):
    fixture = FaultInjectionFixture(tmp_path, epochs=12, checkpoints={"every": "0.5s", "keep_every": 1})
    fixture.set_flag("slow")
    with fixture.start() as search:
        search.wait_until(lambda: fixture.read_events(PartialEpochSaved))
        os.kill(*fixture.read_worker_steps(), signal.SIGTERM)
        search.wait_until(lambda: len(fixture.read_worker_steps()) == 2 and count_epochs(fixture.out) >= 2)
        with pytest.raises(th.InputError, match=f"in use by a running search .process {search.process.pid}"):
            th.resume(fixture.out)
        temp_directory = get_temp_directory(search)
        search.process.kill()
        wait_until(lambda: not search.list_processes(), EXIT_TIMEOUT_SECONDS)
    assert not temp_directory.exists()
    assert "raylet" not in search.output
    assert "Trial 0000 continues from its last checkpoint, after: its worker process died" in search.output
    (killed,) = th.Experiment.open(fixture.out).trials
    assert killed.state == "interrupted"

    moved = tmp_path / ("très profond " * 15) / "expérience n° 1"
    moved.parent.mkdir()
    fixture.out = fixture.out.rename(moved)
    with (fixture.out / "journal.jsonl").open("ab") as journal:
        journal.write(b'{"crc":"0badf00d","type":"epo')
    for weights in fixture.out.glob("trials/0000/*/weights.pt"):
        if weights.parent.name != "checkpoint_000000":
            weights.write_bytes(weights.read_bytes()[:-1])
    with fixture.start("resume", fixture.out) as search:
        search.wait_until(lambda: "Output:" in search.output)
        # The kernel answers a write to this with ENOSPC.
        (failing_directory := fixture.out / "trials/0000/checkpoint_000007").mkdir()
        (failing_directory / f"weights.pt.{search.process.pid}.tmp").symlink_to("/dev/full")
        fixture.clear_flag("slow")
        assert search.process.wait() == 1, search.output
    for message in ("last record is torn", "checksum is wrong", "Trial 0000 rolls back to epoch 1", "No space left"):
        assert message in search.output
    assert "Traceback" not in search.output
    full = th.Experiment.open(fixture.out)
    assert full.state == "interrupted"
    assert full.trials[0].history[0] == killed.history[0]
    assert len(full.trials[0].history) in (6, 7)
    full.export(tmp_path / "early.pt")

    with fixture.start() as search:
        assert search.process.wait() == 0, search.output
    assert get_histories(fixture.out) == fixture.compute_expected_histories()
    assert not list(fixture.out.rglob("*.tmp")) + list(fixture.out.rglob("partial_*"))

    before = (fixture.out / "journal.jsonl").read_bytes()
    source = fixture.model.read_text()
    fixture.model.write_text(source.replace("0.2", "0.25"))
    with pytest.raises(th.InputError, match=r"the model at .*fault_model\.py:FaultInjectionModel has changed"):
        th.resume(fixture.out, trials=3)
    fixture.model.write_text(source)
    fixture.write_data(seed=1)
    with pytest.raises(th.InputError, match=r"the data at .*data\.npz has changed"):
        th.resume(fixture.out, trials=3)
    assert (fixture.out / "journal.jsonl").read_bytes() == before
