"""Runs searches over a training function in this process: the product's runner and controller, without Ray."""

import multiprocessing
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent
from unittest import mock

from tune_harness.cache import Cache
from tune_harness.experiment.ranking import Objective
from tune_harness.experiment.state import ExperimentState
from tune_harness.search.controller import SearchController
from tune_harness.search.jobs import EpochResult, WorkerInfo
from tune_harness.search.plan import LaunchPlan
from tune_harness.search.simulation import MemoryJournal
from tune_harness.space import Space
from tune_harness.trial.workloads import open_workload


@contextmanager
def preserve_worker_settings(directory):
    """Work in `directory`, and restore the process-wide settings that a worker changes."""
    import torch

    start_method = multiprocessing.get_start_method(allow_none=True)
    thread_count = torch.get_num_threads()
    previous_directory = os.getcwd()
    os.chdir(directory)
    try:
        with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
            yield
    finally:
        os.chdir(previous_directory)
        torch.set_num_threads(thread_count)
        multiprocessing.set_start_method(start_method, force=True)


def write_objective(source):
    Path("train.py").write_text(dedent(source))
    return "train.py:train"


class FunctionSearch:
    """A search on one worker that minimizes `loss`. By default it has one trial, and neither prunes nor pauses."""

    def __init__(self, objective, epochs=1, trials=1, seed=0, **search):
        search = {"metric": "loss", "mode": "min", "trials": trials, "sampler": "random", "stop": "none", **search}
        values = {"params": {"lr": {"loguniform": [0.01, 0.3]}}, "epochs": epochs, "seed": seed, "search": search}
        self.space = Space.load(values, [("objective", objective)])
        self.cache = Cache.open()
        self.workload = open_workload(self.space, self.cache)
        self.journal = MemoryJournal(ExperimentState(Objective("loss", "min"), self.space.base.search.confirm))
        self.controller = SearchController(LaunchPlan(self.space), self.journal)
        self.trials = self.journal.state.trials

    def run(self, fault_epochs=()):
        """Run to the end. The worker is lost once just after each of `fault_epochs` is recorded."""
        controller = self.controller
        remaining_faults = set(fault_epochs)
        factory = self.workload.create_runner_factory(self.space, self.cache, WorkerInfo())
        while job := controller.start_job(WorkerInfo()):
            runner = factory.create_runner(job)
            if job.files:
                runner.load_checkpoint(job.files)
            try:
                for result in _iter_results(runner):
                    controller.record_result(job.trial_id, result)
                    if controller.is_job_over(job.trial_id):
                        controller.finish_job(job.trial_id)
                        break
                    if isinstance(result, EpochResult) and result.row["epoch"] in remaining_faults:
                        remaining_faults.remove(result.row["epoch"])
                        controller.record_worker_loss(job.trial_id, "test", counts_toward_retry_limit=False)
                        break
            finally:
                runner.close()
        return self

    def list_states(self):
        return [trial.state for trial in self.trials]

    def list_values(self, name="loss", index=0):
        """Return one metric of one trial, for each epoch."""
        trial = self.trials[index]
        assert trial.state != "failed", trial.traceback
        return [row.get(name) for row in trial.history]

    def list_events(self, event_class):
        return [event for event in self.journal.events if isinstance(event, event_class)]


def _iter_results(runner):
    while True:
        yield from runner.train_until(time.monotonic() + 2)
