"""Time one sweep under the harness and under its baselines, as separate processes, one after another.

A method is `harness` or a baseline of baselines.py. `@` gives its fraction of a GPU: `optimized@0.25`, `harness@auto`.
`+` sets a key of the space: `harness+cuda_graph=false@1`.
The harness starts with an empty cache each time, so it decodes the data like the others.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from baselines import list_learning_rates
from optimized_baseline import read_idx

from tune_harness import Experiment

HERE = Path(__file__).parent
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def run_sweep(
    method: str, args: argparse.Namespace, data: Path, temp_directory: Path, cache: Path
) -> tuple[float, float]:
    """Return the seconds that the sweep took, and the best validation accuracy after a last epoch."""
    name, _, gpus = method.partition("@")
    common_flags = ["--epochs", args.epochs, "--gpus-per-trial", gpus or 0]
    if name.startswith("harness"):
        command = ["-m", "tune_harness", "--space", HERE / "sweep.yaml", "--data", data]
        command += ["--out", temp_directory / "out"]
        command += ["--model", f"{HERE / 'nets.py'}:{args.model}", "--address", "local", "--cache-dir", cache]
        grid = json.dumps({"grid": list_learning_rates(args.trials)})
        for setting in [f"data.limit={args.train}", f"lr={grid}", *name.split("+")[1:]]:
            command += ["--set", setting]
    else:
        command = [HERE / "baselines.py", name, args.model, data, "--trials", args.trials, "--train", args.train]
    started = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, command + common_flags)], capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit(process.stderr)
    if not name.startswith("harness"):
        return seconds, float(process.stdout.split()[-1])
    trials = Experiment.open(temp_directory / "out").trials
    assert [trial.state for trial in trials] == ["completed"] * args.trials
    return seconds, max(trial.history[-1]["val_accuracy"] for trial in trials)


def pad_images(source: Path, target: Path) -> Path:
    images, labels = read_idx(source)
    for name, array in (("images-idx3", np.pad(images, ((0, 0), (2, 2), (2, 2)))), ("labels-idx1", labels)):
        header = np.array([0x800 + array.ndim, *array.shape], ">i4").tobytes()
        (target / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes(), 1))
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["convnet", "mlp", "resnet18"])
    parser.add_argument("methods", nargs="+")
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="Fashion-MNIST's IDX files")
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--train", type=int, default=12800)
    args = parser.parse_args()
    print(f"{args.model}: {args.trials} trials of {args.epochs} epochs on {args.train:,} images")
    with tempfile.TemporaryDirectory() as padded:
        data = pad_images(args.data, Path(padded)) if args.model == "resnet18" else args.data
        first_seconds = None
        for method in args.methods:
            with tempfile.TemporaryDirectory() as temp_directory:
                seconds, accuracy = run_sweep(method, args, data, Path(temp_directory), Path(temp_directory, "cache"))
            first_seconds = first_seconds or seconds
            print(f"{method:30} {seconds:7.1f} s  {seconds / first_seconds:5.2f}x  accuracy {accuracy:.4f}", flush=True)


if __name__ == "__main__":
    main()
