"""Time short function trials under the harness and under Ray Tune's function API, as separate processes.

Tune has its fastest settings: reused actors, no loggers and no progress output. Both sample at random and prune
nothing; `harness-default` has the default sampler.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

METHODS = ("harness", "harness-default", "ray-tune")
LR_BOUNDS = (1e-3, 1.0)
TRIALS_PER_CORE_FOR_REPORTS = 4


def train(params: dict[str, Any], report: Callable[[dict[str, float]], None]) -> None:
    """Take one step on a quadratic for each report, and log when this process started and ended the trial."""
    import torch

    start_time = time.time()
    weight = torch.ones(())
    for _ in range(params["report_count"]):
        weight -= params["lr"] * weight
        report({"loss": abs(weight.item() - 0.9)})
    with open(params["log_path"], "a") as log:
        log.write(f"{os.getpid()} {start_time} {time.time()}\n")


def train_under_harness(trial: Any) -> None:
    train(trial.params, trial.report)


def run_ray_tune(params: dict[str, Any], trial_count: int, directory: str) -> None:
    from tune_harness import open_cluster

    os.environ.update(TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", RAY_AIR_NEW_OUTPUT="0")
    with open_cluster("local") as cluster:
        from ray import tune

        cluster.started.result()
        tune.Tuner(
            lambda config: train(config, tune.report),
            param_space={**params, "lr": tune.loguniform(*LR_BOUNDS)},
            tune_config=tune.TuneConfig(num_samples=trial_count, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=directory, verbose=0),
        ).fit()


def run_method(method: str, trial_count: int, report_count: int) -> tuple[float, list[tuple[float, float]]]:
    """Return the process's seconds, and for each two consecutive trials of a worker, their period and their gap."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "times.log")
        params = {"report_count": report_count, "log_path": str(log_path)}
        if method == "ray-tune":
            command = [__file__, "--run-ray-tune", json.dumps([params, trial_count, directory])]
        else:
            search = {"metric": "loss", "mode": "min", "trials": trial_count, "stop": "none"}
            if method == "harness":
                search["sampler"] = "random"
            space = {
                "objective": f"{Path(__file__).resolve()}:train_under_harness",
                "params": {**params, "lr": {"loguniform": LR_BOUNDS}},
                "epochs": report_count,
                "search": search,
            }
            Path(directory, "space.yaml").write_text(json.dumps(space))
            command = ["-m", "tune_harness", "--space", f"{directory}/space.yaml", "--out", f"{directory}/out"]
            command += ["--address", "local", "--gpus-per-trial", "0"]
        start_time = time.perf_counter()
        process = subprocess.run([sys.executable, *command], capture_output=True, text=True)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            sys.exit(process.stderr)
        lines = log_path.read_text().splitlines()
    assert len(lines) == trial_count, f"{method} completed {len(lines)} of {trial_count} trials"
    spans_by_process = defaultdict(list)
    for line in lines:
        process_id, start, end = line.split()
        spans_by_process[process_id].append((float(start), float(end)))
    pairs = [pair for spans in spans_by_process.values() for pair in pairwise(spans)]
    return seconds, [(next_start - start, next_start - end) for (start, end), (next_start, _) in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--reports", type=int, default=500, help="in each trial that measures a report; 0 skips those")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--run-ray-tune", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run_ray_tune:
        run_ray_tune(*args.run_ray_tune)
        return
    seconds_by_method = {}
    print(f"{'':16}{args.trials:6} trials {'turnover':>11} {'report':>11}")
    for method in args.methods:
        seconds, intervals = run_method(method, args.trials, 1)
        seconds_by_method[method] = seconds
        line = f"{method:16}{seconds:11.1f} s {1000 * statistics.median(gap for _, gap in intervals):8.1f} ms"
        if args.reports and method != "harness-default":
            _, intervals = run_method(method, TRIALS_PER_CORE_FOR_REPORTS * os.process_cpu_count(), args.reports)
            line += f" {1000 * statistics.median(period for period, _ in intervals) / args.reports:8.2f} ms"
        print(line, flush=True)
    if baseline_seconds := seconds_by_method.pop("ray-tune", None):
        for method, seconds in seconds_by_method.items():
            print(f"ray-tune takes {baseline_seconds / seconds:.2f} times as long as {method}.")
    print("Targets: a ratio of at least 2, a turnover under 50 ms, and a report under 5 ms.")


if __name__ == "__main__":
    main()
