"""The baselines' optimized loop as an `objective` with checkpoints. Environment variables select its data."""

import os
import time
from pathlib import Path
from typing import Any

from optimized_baseline import TrainingConfig, load_data, train_model

import tune_harness as th

DATA = load_data(Path(os.environ["BENCHMARK_DATA"]), int(os.environ["BENCHMARK_TRAIN_COUNT"]))


def train(trial: th.Trial) -> None:
    components = {}

    def restore(model: Any, optimizer: Any, schedule: Any) -> int:
        components.update(model=model, optimizer=optimizer, schedule=schedule)
        for name, state in (trial.load_checkpoint() or {}).items():
            components[name].load_state_dict(state)
        return trial.start_epoch

    for accuracy, state in train_model(
        TrainingConfig(epochs=trial.epochs, seed=trial.seed, **trial.params), DATA, restore
    ):
        with open(os.environ["BENCHMARK_SCORES"], "a") as scores:
            print(time.time(), accuracy, file=scores)
        trial.report({"accuracy": accuracy}, {**state, "schedule": components["schedule"].state_dict()})
