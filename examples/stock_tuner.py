"""`th.Trainable` under Ray Tune's own `Tuner` and schedulers.

    python examples/stock_tuner.py asha|pbt|pbt-sync [DIRECTORY]

Run it again after an interruption, and it continues.
"""

import argparse
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining, TrialScheduler

import tune_harness as th
from tune_harness.engine.cluster import open_cluster

# The keys of a space file, with Tune's own domains.
SPACE = {
    "data": "digits",
    "model": "mlp",
    "epochs": 8,
    "batch_size": 64,
    "lr": tune.loguniform(1e-4, 0.1),
    "schedule": "constant",
    "checkpoints": {"keep_every": 4},
}


class PatchedPopulationBasedTraining(PopulationBasedTraining):
    """Discards the stale stop decision that Tune keeps for a trial that a clone replaced while it was saving."""

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        tune_controller._tune_controller._cached_trial_decisions.pop(trial.trial_id, None)
        return super().on_trial_result(tune_controller, trial, result)


def make_scheduler(name: str) -> TrialScheduler:
    if name == "asha":
        return ASHAScheduler(time_attr="epoch", max_t=SPACE["epochs"], reduction_factor=2)
    return PatchedPopulationBasedTraining(
        time_attr="epoch", perturbation_interval=2, hyperparam_mutations={"lr": SPACE["lr"]}, synch=name == "pbt-sync"
    )


def search(scheduler: str, directory: Path) -> tune.ResultGrid:
    experiment = str(directory.absolute() / scheduler)
    if tune.Tuner.can_restore(experiment):
        return tune.Tuner.restore(experiment, th.Trainable, resume_errored=True).fit()
    return tune.Tuner(
        th.Trainable,
        param_space=SPACE,
        tune_config=tune.TuneConfig(
            metric="val_accuracy", mode="max", num_samples=4, scheduler=make_scheduler(scheduler), reuse_actors=True
        ),
        run_config=tune.RunConfig(name=scheduler, storage_path=str(directory.absolute()), verbose=0),
    ).fit()


def describe_best_result(results: tune.ResultGrid) -> str:
    best = results.get_best_result(scope="all")
    checkpoint, metrics = max(
        (pair for pair in best.best_checkpoints if Path(pair[0].path).exists()),  # Tune also lists the rotated ones
        key=lambda pair: pair[1]["val_accuracy"],
    )
    return f"Accuracy {metrics['val_accuracy']:.4f} in epoch {metrics['epoch']}: {checkpoint.path}/weights.pt"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("scheduler", choices=["asha", "pbt", "pbt-sync"])
    parser.add_argument("directory", nargs="?", type=Path, default="runs/stock_tuner")
    arguments = parser.parse_args()
    # A private Ray that stays on this machine. On a cluster, call ray.init() instead.
    with open_cluster("local") as cluster:
        cluster.started.result()
        summary = describe_best_result(search(arguments.scheduler, arguments.directory))
    print(summary)
