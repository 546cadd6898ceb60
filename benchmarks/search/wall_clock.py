"""Time real searches with pruning: the harness, and other tuners around the baselines' optimized loop.

All get the same space, training images, validation images and cores, as separate processes, one after another.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "baselines"))
from baselines import CORE_COUNT, start_ray
from optimized_baseline import TrainingConfig, load_data, train_model

TRIAL_COUNT = 24
RANGES = {"lr": (2e-3, 2), "weight_decay": (1e-5, 1e-2), "smoothing": (0, 0.3), "init_std": (3e-3, 0.3)}
LINEAR_KEYS = ("smoothing",)


@dataclass(frozen=True)
class BenchmarkRun:
    model: str
    epochs: int
    seed: int
    data: Any
    directory: Path

    def train(self, params: dict[str, float]) -> Iterator[tuple[float, dict[str, Any]]]:
        for accuracy, state in train_model(
            TrainingConfig(self.model, self.epochs, seed=self.seed, **params), self.data
        ):
            with (self.directory / "scores").open("a") as scores:
                print(time.time(), accuracy, file=scores)
            yield accuracy, state


def run_ray_asha(run: BenchmarkRun) -> None:
    start_ray(str(run.directory))
    from ray import tune

    def train(config: dict[str, float], run: BenchmarkRun) -> None:
        import torch

        for accuracy, state in run.train(config):
            with tempfile.TemporaryDirectory() as directory:
                torch.save(state, Path(directory, "state.pt"))
                tune.report({"accuracy": accuracy}, checkpoint=tune.Checkpoint.from_directory(directory))

    np.random.seed(run.seed)
    scheduler = tune.schedulers.ASHAScheduler(metric="accuracy", mode="max", max_t=run.epochs)
    tune.Tuner(
        tune.with_parameters(train, run=run),
        param_space={
            key: (tune.uniform if key in LINEAR_KEYS else tune.loguniform)(*bounds) for key, bounds in RANGES.items()
        },
        tune_config=tune.TuneConfig(scheduler=scheduler, num_samples=TRIAL_COUNT, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(run.directory), verbose=0),
    ).fit()


def run_optuna_worker(run: BenchmarkRun, worker: int) -> None:
    import optuna
    import torch
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    def run_trial(trial: optuna.Trial) -> float:
        params = {key: trial.suggest_float(key, *bounds, log=key not in LINEAR_KEYS) for key, bounds in RANGES.items()}
        for epoch, (accuracy, state) in enumerate(run.train(params), 1):
            torch.save(state, run.directory / f"{trial.number}.pt")
            trial.report(accuracy, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        return accuracy

    study = optuna.create_study(
        study_name=str(run.seed),
        storage=JournalStorage(JournalFileBackend(str(run.directory / "journal.log"))),
        sampler=optuna.samplers.TPESampler(seed=run.seed * CORE_COUNT + worker),
        pruner=optuna.pruners.HyperbandPruner(min_resource=1, max_resource=run.epochs, reduction_factor=3),
        direction="maximize",
        load_if_exists=True,
    )
    while len(study.trials) < TRIAL_COUNT:
        study.optimize(run_trial, n_trials=1)


def run_optuna_hyperband(run: BenchmarkRun) -> None:
    with multiprocessing.get_context("fork").Pool(CORE_COUNT) as pool:
        pool.starmap(run_optuna_worker, [(run, worker) for worker in range(CORE_COUNT)])


def train_for_epochs(run: BenchmarkRun, params: dict[str, float], epochs: int) -> float:
    return [accuracy for accuracy, _ in islice(run.train(params), epochs)][-1]


def run_top_three(run: BenchmarkRun) -> None:
    def sample_value(key: str) -> float:
        return (
            generator.uniform(*RANGES[key])
            if key in LINEAR_KEYS
            else float(np.exp(generator.uniform(*np.log(RANGES[key]))))
        )

    generator = np.random.default_rng(run.seed)
    configs = [{key: sample_value(key) for key in RANGES} for _ in range(TRIAL_COUNT)]
    with multiprocessing.get_context("fork").Pool(CORE_COUNT) as pool:
        first_scores = pool.starmap(train_for_epochs, [(run, params, 1) for params in configs], 1)
        pool.starmap(train_for_epochs, [(run, configs[best], run.epochs) for best in np.argsort(first_scores)[-3:]], 1)


BASELINES = {"ray-asha": run_ray_asha, "optuna-hyperband": run_optuna_hyperband, "top-three": run_top_three}


def prepare_harness_command(args: argparse.Namespace, seed: int, directory: Path) -> list[Any]:
    (x_train, y_train), (x_val, y_val) = load_data(args.data, args.train)
    np.savez(directory / "data.npz", x_train=x_train, y_train=y_train, x_val=x_val, y_val=y_val)
    domains = {key: {"uniform" if key in LINEAR_KEYS else "loguniform": bounds} for key, bounds in RANGES.items()}
    space = {
        "data": {"source": "data.npz", "test": 0, "augment": {"crop": 2, "flip": True}},
        "model": f"{sys.path[-1]}/nets.py:{args.model}",
        "lr": domains["lr"],
        "optimizer": {"weight_decay": domains["weight_decay"]},
        "label_smoothing": domains["smoothing"],
        "init": {"name": "normal", "std": domains["init_std"]},
        "clip_norm": 5,
    }
    (directory / "space.yaml").write_text(json.dumps(space))
    command = [
        "-m",
        "tune_harness",
        "--space",
        directory / "space.yaml",
        "--out",
        directory / "out",
        "--address",
        "local",
    ]
    return [
        *command,
        "--seed",
        seed,
        "--epochs",
        args.epochs,
        "--trials",
        TRIAL_COUNT,
        "--cache-dir",
        directory / "cache",
    ]


def run_method(method: str, seed: int, args: argparse.Namespace, directory: Path) -> list[tuple[float, float]]:
    from tune_harness import Experiment

    if method == "harness":
        command = prepare_harness_command(args, seed, directory)
    else:
        workload = [args.model, "--data", args.data, "--train", args.train, "--epochs", args.epochs]
        command = [__file__, *workload, "--run-baseline", method, seed, directory]
    started = time.time()
    process = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    if method != "harness":
        return [(timestamp - started, score) for timestamp, score in np.loadtxt(directory / "scores").tolist()]
    rows = [row for trial in Experiment.open(directory / "out").trials for row in trial.history]
    # The experiment's clock starts a little after the process. The journal's last line gives the two together.
    journal = directory / "out" / "journal.jsonl"
    lag = journal.stat().st_mtime - started - json.loads(journal.read_text().splitlines()[-1])["elapsed"]
    return [(row["elapsed"] + lag, row["val_accuracy"]) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["convnet", "mlp"])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--train", type=int, default=10240)
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--traces", type=Path, help="write them here, for plot.py")
    parser.add_argument("--run-baseline", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run_baseline:
        baseline, seed, directory = args.run_baseline
        BASELINES[baseline](
            BenchmarkRun(args.model, args.epochs, int(seed), load_data(args.data, args.train), Path(directory))
        )
        return
    from traces import format_comparison

    traces_by_method: dict[str, list[Any]] = {method: [] for method in ["harness", *args.baselines]}
    for seed in range(args.seeds):
        for method, traces in traces_by_method.items():
            with tempfile.TemporaryDirectory() as directory:
                traces.append(run_method(method, seed, args, Path(directory)))
        if args.traces:
            args.traces.write_text(json.dumps({f"{args.model}, {args.epochs} epochs": traces_by_method}))
    print(format_comparison(traces_by_method, args.baselines, "seconds"))


if __name__ == "__main__":
    main()
