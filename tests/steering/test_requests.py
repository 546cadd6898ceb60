"""`Experiment.enqueue` and `Experiment.stop` against the real storage, lease, journal and controller, without Ray."""

import time
from contextlib import closing, contextmanager
from unittest import mock

import pytest

from tune_harness import Experiment, InputError
from tune_harness.api.request_processor import RequestProcessor
from tune_harness.experiment import requests
from tune_harness.experiment.events import LaunchStarted
from tune_harness.experiment.lease import Lease
from tune_harness.experiment.location import open_storage
from tune_harness.experiment.reader import ExperimentSnapshot, write_manifest
from tune_harness.experiment.writer import JournalWriter
from tune_harness.search.controller import SearchController
from tune_harness.search.jobs import EpochResult, WorkerInfo
from tune_harness.search.plan import LaunchPlan
from tune_harness.space import Space


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    location = f"{request.getfixturevalue('bucket')}/run" if request.param == "s3" else tmp_path / "run"
    space = Space.load(
        {
            "command": ["true", "{x}", "{y}"],
            "params": {"x": {"uniform": [0, 1]}, "y": {"choice": ["a", "b"]}},
            "search": {"metric": "score", "mode": "max", "trials": 2},
        }
    )
    fields = {"name": "test", "metric": "score", "mode": "max", "fingerprints": {}, "data": {}}
    storage = open_storage(location)
    write_manifest(storage, {"space": space.to_json_dict(), **fields})
    return storage


class Driver:
    def __init__(self, writer):
        self.writer = writer
        self.controller = SearchController(LaunchPlan(writer.snapshot.space), writer)

    def poll(self):
        RequestProcessor(self.writer, self.controller).poll()

    def start_trial(self):
        job = self.controller.start_job(WorkerInfo())
        self.writer.flush()
        return job

    def run_trial(self, score):
        job = self.start_trial()
        self.controller.record_result(job.trial_id, EpochResult({"epoch": 1, "score": score}))
        self.controller.finish_job(job.trial_id)
        self.writer.flush()
        return job.config.params


@contextmanager
def open_driver(storage):
    """Yield a driver that ends as a killed one does, without the launch's last event."""
    lease = Lease(storage)
    try:
        snapshot = ExperimentSnapshot(storage)
        with closing(JournalWriter(snapshot, lease, snapshot.space.base.checkpoints, time.monotonic())) as writer:
            writer.append(LaunchStarted())
            yield Driver(writer)
    finally:
        lease.release()


def list_states(storage):
    return [trial.state for trial in Experiment.open(storage.location).trials]


def test_enqueue_runs_next_and_adds_to_trial_count(storage):
    with open_driver(storage) as driver:
        best_params = driver.run_trial(1)
        Experiment.open(storage.location).enqueue({"x": 0.125})
        driver.poll()
        assert driver.run_trial(0) == best_params | {"x": 0.125}
        driver.run_trial(0)
        assert driver.controller.is_finished()
    assert list_states(storage) == ["completed"] * 3


def test_enqueue_is_applied_once_across_kills(storage):
    with open_driver(storage):
        Experiment.open(storage.location).enqueue({"x": 0.125, "y": "b"})
    with open_driver(storage) as driver, mock.patch.object(requests, "delete_request", side_effect=SystemExit):
        with pytest.raises(SystemExit):
            driver.poll()
        assert list_states(storage) == ["pending"]
    with open_driver(storage) as driver:
        driver.poll()
    assert [trial.config["params"] for trial in Experiment.open(storage.location).trials] == [{"x": 0.125, "y": "b"}]
    assert not requests.read_requests(storage)


def test_enqueue_rejects_invalid_and_duplicate_values(storage):
    experiment = Experiment.open(storage.location)
    experiment.enqueue({"x": 0.125})
    for values, message in [({"z": 1}, "not a searched key"), ({"y": "c"}, "'c'"), ({"x": 0.125}, "enqueued already")]:
        with pytest.raises(InputError, match=message):
            experiment.enqueue(values)
    with open_driver(storage) as driver:
        driver.poll()
    with pytest.raises(InputError, match="Trial 0000 has these values"):
        experiment.enqueue({"x": 0.125})


def test_stop_trial_ends_only_that_trial(storage):
    experiment = Experiment.open(storage.location)
    with open_driver(storage) as driver:
        driver.start_trial()
        driver.start_trial()
        experiment.stop(trial=1)
        driver.poll()
        assert list_states(storage) == ["running", "stopped"]
        assert driver.controller.is_job_over("0001")
        assert not driver.controller.is_stopping
    for trial, message in [(1, "has ended already, as stopped"), (7, "no such trial"), (None, "is not running")]:
        with pytest.raises(InputError, match=message):
            experiment.stop(trial)
    experiment.stop(trial=0)
    with open_driver(storage) as driver:
        driver.poll()
    assert list_states(storage) == ["stopped", "stopped"]


def test_stop_affects_only_launch_that_was_running(storage):
    experiment = Experiment.open(storage.location)
    with open_driver(storage):
        experiment.stop()
    with open_driver(storage) as driver:
        driver.poll()
        assert not driver.controller.is_stopping
        assert not requests.read_requests(storage)
        experiment.stop()
        driver.poll()
        assert driver.controller.is_stopping


def test_processor_ignores_malformed_requests(storage):
    storage.write("requests/0.json", b"{")
    requests.write_request(storage, requests.EnqueueRequest({"unknown": 1}))
    with open_driver(storage) as driver:
        driver.poll()
    assert not list_states(storage)
