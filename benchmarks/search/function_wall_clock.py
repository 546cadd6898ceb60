"""Time the default search around the baselines' optimized loop as an `objective`, against Optuna with Hyperband.

Both run the same loop, space, images and cores, and save a checkpoint after each epoch.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from traces import Trace, format_comparison
from wall_clock import LINEAR_KEYS, RANGES, TRIAL_COUNT, run_method

OBJECTIVE_PATH = Path(__file__).resolve().parents[1] / "baselines" / "optimized_objective.py"
BASELINE = "optuna-hyperband"


def run_objective(seed: int, args: argparse.Namespace, directory: Path) -> Trace:
    domains = {key: {"uniform" if key in LINEAR_KEYS else "loguniform": bounds} for key, bounds in RANGES.items()}
    space = {
        "objective": f"{OBJECTIVE_PATH}:train",
        "params": {"model": args.model, **domains},
        "epochs": args.epochs,
        "seed": seed,
        "search": {"metric": "accuracy", "mode": "max", "trials": TRIAL_COUNT},
    }
    (directory / "space.yaml").write_text(json.dumps(space))
    command = [sys.executable, "-m", "tune_harness", "--space", "space.yaml", "--out", "out", "--cache-dir", "cache"]
    environment = os.environ | {
        "BENCHMARK_DATA": str(args.data.resolve()),
        "BENCHMARK_TRAIN_COUNT": str(args.train),
        "BENCHMARK_SCORES": str(directory / "scores"),
    }
    start_time = time.time()
    process = subprocess.run(
        [*command, "--address", "local", "--gpus-per-trial", "0"],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(process.stderr)
    return [(timestamp - start_time, score) for timestamp, score in np.loadtxt(directory / "scores").tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", choices=["convnet", "mlp"], default="mlp")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--train", type=int, default=10240)
    parser.add_argument("--epochs", type=int, default=27)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    traces_by_method: dict[str, list[Trace]] = {"objective": [], BASELINE: []}
    for seed in range(args.seeds):
        for method, traces in traces_by_method.items():
            with tempfile.TemporaryDirectory() as directory:
                if method == BASELINE:
                    traces.append(run_method(method, seed, args, Path(directory)))
                else:
                    traces.append(run_objective(seed, args, Path(directory)))
            seconds, score = np.max(traces[-1], axis=0)
            print(f"seed {seed}, {method}: {score:.4f} in {seconds:.1f} s, {len(traces[-1])} epochs", flush=True)
    print(format_comparison(traces_by_method, [BASELINE], "seconds"))


if __name__ == "__main__":
    main()
