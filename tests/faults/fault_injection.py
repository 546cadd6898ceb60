"""A search on `FaultInjectionModel`, and its expected histories."""

import json
import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from tests.forked import ForkedProcess
from tests.support import ONE_WORKER
from tune_harness import HarnessError
from tune_harness.cache import Cache
from tune_harness.engine.ray_compat import parse_flags
from tune_harness.experiment.reader import ExperimentSnapshot
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.trainer_factory import TrainerFactory

MODEL_NAME = "fault_model.py:FaultInjectionModel"


class FaultInjectionFixture:
    """Writes the model, the data and a space with `settings` to `directory`, and starts searches on them."""

    def __init__(self, directory, **settings):
        self.directory = directory
        self.out = directory / "run"
        self.flag_directory = directory / "flags"
        self.flag_directory.mkdir()
        self.model = Path(shutil.copy(Path(__file__).with_name("fault_model.py"), directory))
        self.data = directory / "data.npz"
        self.write_data(seed=0)
        space = {
            "data": "data.npz",
            "model": MODEL_NAME,
            "lr": {"loguniform": [0.01, 0.1]},
            "epochs": 3,
            "batch_size": 16,
            "precision": "fp32",
            "fast_paths": False,
            "search": {"trials": 2, "sampler": "random", "stop": "none"},
        }
        (directory / "space.yaml").write_text(json.dumps(space | settings))
        self.env = {"FAULT_FLAG_DIRECTORY": str(self.flag_directory), **ONE_WORKER}

    @property
    def command(self):
        return ["--space", self.directory / "space.yaml", "--out", self.out]

    def write_data(self, seed):
        images = np.random.default_rng(seed).integers(0, 256, (200, 8, 8), np.uint8)
        np.savez(self.data, images=images, labels=(images[:, 0, 0] > 127).astype(int))

    def start(self, *arguments, process_class=ForkedProcess):
        for path in self.flag_directory.glob("worker-*"):
            path.unlink()
        return process_class(*(arguments or self.command), log=self.directory / "log", env=self.env)

    def set_flag(self, name):
        (self.flag_directory / name).touch()

    def clear_flag(self, name):
        (self.flag_directory / name).unlink(missing_ok=True)

    def read_worker_steps(self):
        """Return the cache directory and the visible GPUs at each step of this launch, by the worker's process id."""
        logs = {
            int(path.name.removeprefix("worker-")): path.read_text() for path in self.flag_directory.glob("worker-*")
        }
        return {pid: [tuple(line.split("|")) for line in text.splitlines()] for pid, text in logs.items() if text}

    def read_events(self, event_class):
        time.sleep(0.3)  # This is polled, and a read from S3 is expensive.
        try:
            return [event for event in ExperimentSnapshot.open(self.out).events if isinstance(event, event_class)]
        except HarnessError:
            return []

    def compute_expected_histories(self):
        """Train each trial's config in this process, without Ray, faults or interruptions."""
        snapshot = ExperimentSnapshot.open(self.out)
        cache = Cache.open()
        components = TrialComponents.open(snapshot.space.base, cache)
        (empty_directory := self.directory / "no-flags").mkdir(exist_ok=True)
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        expected = {}
        with mock.patch.dict(os.environ, FAULT_FLAG_DIRECTORY=str(empty_directory)):
            for trial in snapshot.state.trials:
                factory = TrainerFactory(components, cache, torch.device("cpu"))
                trainer = factory.create_trainer(snapshot.get_config(trial), "fp32")
                expected[trial.id] = [trainer.train_until().row for _ in range(snapshot.space.base.epochs)]
        torch.set_num_threads(thread_count)
        return expected


def get_temp_directory(search):
    """Return the temporary directory of a search's private Ray."""
    (raylet,) = [process for process in search.list_processes() if process.name() == "raylet"]
    return Path(parse_flags(raylet.cmdline())["--temp_dir"])
