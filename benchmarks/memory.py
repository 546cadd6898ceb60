"""Measure how many copies of the data a search holds in memory while its trials train at once. Linux only.

python benchmarks/memory.py [--trials 8] [--images 40000] [--side 64]

PSS splits each shared page among the processes that map it, so its sum over processes counts the page once.
"""

import argparse
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import tune_harness as th

MB = 1e6


@dataclass(frozen=True)
class MemoryUsage:
    """The memory of one process, in bytes."""

    data_rss: int
    data_pss: int
    private: int


def measure_worker_memory() -> list[MemoryUsage]:
    usages = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            maps = process.memory_maps()
            if data := [mapping for mapping in maps if mapping.path.endswith("pixels.npy")]:
                usages.append(MemoryUsage(data[0].rss, data[0].pss, sum(mapping.anonymous for mapping in maps)))
    return usages


def measure_search(directory: Path, trials: int, images: int, side: int) -> list[MemoryUsage]:
    """Return the workers' memory as soon as each trial has completed an epoch."""
    rng = np.random.default_rng(0)
    np.savez(
        directory / "set.npz",
        x=rng.integers(256, size=(images, side, side, 3), dtype=np.uint8),
        y=np.arange(images) % 10,
    )
    space = {
        "data": {"source": directory / "set.npz", "test": 0},
        "model": {"name": "mlp", "args": {"depth": 0}},
        "epochs": 100_000,
        "lr": {"loguniform": [1e-4, 1e-3]},
        "search": {"trials": trials, "stop": "none"},
    }
    usages: list[MemoryUsage] = []

    def watch_trials() -> None:
        while True:
            time.sleep(1)
            with suppress(th.HarnessError):
                if sum(bool(trial.history) for trial in th.Experiment.open(directory / "run").trials) == trials:
                    usages.extend(measure_worker_memory())
                    return psutil.Process().terminate()

    threading.Thread(target=watch_trials, daemon=True).start()
    # Memory needs no core for each trial, so Ray is told that there are enough.
    with mock.patch("tune_harness.engine.cluster.count_usable_cores", return_value=trials), suppress(KeyboardInterrupt):
        th.run(space, out=directory / "run", cache_dir=directory / "cache", address="local", gpus_per_trial=0)
    if len(usages) != trials:
        raise SystemExit(f"{len(usages)} of {trials} workers had the data open")
    return usages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--images", type=int, default=40_000)
    parser.add_argument("--side", type=int, default=64)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temp_directory:
        usages = measure_search(Path(temp_directory), options.trials, options.images, options.side)
    size = options.images * options.side**2 * 3
    rss, pss = sum(usage.data_rss for usage in usages), sum(usage.data_pss for usage in usages)
    print(f"{options.trials} trials at once on {size / MB:,.0f} MB of pixels")
    print(f"pixels that the workers have mapped (RSS) {rss / MB:8,.0f} MB  {rss / size:.2f} copies")
    print(f"memory that those take (PSS)              {pss / MB:8,.0f} MB  {pss / size:.2f} copies")
    print(f"all private memory of the largest worker  {max(usage.private for usage in usages) / MB:8,.0f} MB")


if __name__ == "__main__":
    main()
