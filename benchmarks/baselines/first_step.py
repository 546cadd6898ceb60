"""Seconds from the launch to the first training step, with the harness's data cached. Medians of alternating runs."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from compare import FASHION_MNIST, run_sweep

RUN_COUNT = 5


def main() -> None:
    args = argparse.Namespace(model="timed_mlp", trials=2, epochs=1, train=12800)
    durations: dict[str, list[float]] = {"harness": [], "optimized": []}
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(RUN_COUNT + 1):
            for method, seconds in durations.items():
                with tempfile.TemporaryDirectory() as temp_directory:
                    os.environ["STEP_TIMES"] = str(steps := Path(temp_directory, "steps"))
                    started = time.time()
                    run_sweep(method, args, FASHION_MNIST, Path(temp_directory), Path(cache))
                    seconds.append(min(map(float, steps.read_text().split())) - started)
    for method, seconds in durations.items():
        print(f"{method:10} {statistics.median(seconds[1:]):.2f} s")


if __name__ == "__main__":
    main()
