"""The sweep without tune_harness. Every learning rate is trained to the end. The last line is the best accuracy.

tutorial   Ray Tune with a function trainable, and a DataLoader with torchvision's transforms
optimized  Ray Tune with reused actors, shared arrays and batched augmentation
optuna     Optuna with a process for each core on a journal file, around the optimized loop
no-tuner   no tuner and no checkpoints: the optimized loop in channels-last and bfloat16
"""

import argparse
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from optimized_baseline import TrainingConfig, load_data, train_model

BASELINES = ("tutorial", "optimized", "optuna", "no-tuner")
CORE_COUNT = len(os.sched_getaffinity(0))


def list_learning_rates(trials: int) -> list[float]:
    return np.geomspace(3e-3, 0.3, trials).tolist()


def start_ray(home: str) -> None:
    """Start Ray on loopback. Without ray_bootstrap_config.yaml in `home`, it queries cloud metadata addresses."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    import ray

    ray.init(address="local", num_cpus=CORE_COUNT, include_dashboard=False)


def train_under_tune(config: dict[str, Any], data: Any) -> None:
    import torch
    from ray import tune

    for accuracy, state in train_model(TrainingConfig(**config), data):
        with tempfile.TemporaryDirectory() as directory:
            torch.save(state, Path(directory, "state.pt"))
            tune.report({"accuracy": accuracy}, checkpoint=tune.Checkpoint.from_directory(directory))


def run_with_tune(
    baseline: str, fixed: dict[str, Any], rates: list[float], data: Any, output_directory: str, gpus: float
) -> float:
    start_ray(output_directory)
    from ray import tune

    results = tune.Tuner(
        tune.with_resources(tune.with_parameters(train_under_tune, data=data), {"cpu": 1, "gpu": gpus}),
        param_space={**fixed, "lr": tune.grid_search(rates)},
        tune_config=tune.TuneConfig(metric="accuracy", mode="max", reuse_actors=baseline == "optimized"),
        run_config=tune.RunConfig(storage_path=output_directory, verbose=0),
    ).fit()
    return results.get_best_result().metrics["accuracy"]


def run_with_optuna(configs: list[TrainingConfig], data: Any, output_directory: str) -> float:
    import optuna
    import torch
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    def run_trial(trial: optuna.Trial) -> float:
        for epoch, (accuracy, state) in enumerate(train_model(configs.pop(0), data)):
            torch.save(state, Path(output_directory, f"{trial.number}.pt"))
            trial.report(accuracy, epoch)
        return accuracy

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = JournalStorage(JournalFileBackend(f"{output_directory}/journal.log"))
    study = optuna.create_study(study_name="sweep", storage=storage, direction="maximize", load_if_exists=True)
    study.optimize(run_trial, n_trials=len(configs))
    return study.best_value


def run_without_tuner(configs: list[TrainingConfig], data: Any, output_directory: str) -> float:
    return max([accuracy for accuracy, _ in train_model(config, data)][-1] for config in configs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("baseline", choices=BASELINES)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    for name in ("trials", "epochs", "train"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--gpus-per-trial", type=float, default=0)
    args = parser.parse_args()
    rates = list_learning_rates(args.trials)
    data = load_data(args.data, args.train)
    fixed = {"model": args.model, "epochs": args.epochs, "device": "cuda" if args.gpus_per_trial else "cpu"}
    fixed |= {"data_loader": args.baseline == "tutorial", "low_precision": args.baseline == "no-tuner"}
    with tempfile.TemporaryDirectory() as output_directory:
        if args.baseline in ("tutorial", "optimized"):
            best = run_with_tune(args.baseline, fixed, rates, data, output_directory, args.gpus_per_trial)
        else:
            shards = [
                ([TrainingConfig(lr=rate, **fixed) for rate in rates[core::CORE_COUNT]], data, output_directory)
                for core in range(CORE_COUNT)
            ]
            with multiprocessing.get_context("fork").Pool(CORE_COUNT) as pool:
                best = max(pool.starmap(run_with_optuna if args.baseline == "optuna" else run_without_tuner, shards))
    print(best)


if __name__ == "__main__":
    main()
