"""Time and memory of searches with many one-epoch trials, and the latency of the commands on the largest."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "tune_harness"]
SEARCH = ["--space", "lr_sweep", "--model", "mlp", "--epochs", "1", "--address", "local"]


def measure_search(trials: int, output_directory: Path) -> None:
    started = time.perf_counter()
    driver_peak = 0
    total_peak = 0
    arguments = [*COMMAND, *SEARCH, "--trials", str(trials), "--out", str(output_directory)]
    process = psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            sizes = [member.memory_info().rss for member in [process, *process.children(recursive=True)]]
            driver_peak = max(driver_peak, sizes[0])
            total_peak = max(total_peak, sum(sizes))
        with suppress(psutil.TimeoutExpired):
            process.wait(0.5)
    seconds = time.perf_counter() - started
    memory = f"peak RSS: driver {driver_peak / 1e6:.0f} MB, all {total_peak / 1e6:.0f} MB"
    print(f"{trials:5} trials {seconds:6.1f} s  {memory}")


def measure_resume(trials: int, output_directory: Path) -> None:
    started = time.perf_counter()
    arguments = [*COMMAND, "resume", str(output_directory), "--trials", str(trials + 1), "--address", "local"]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        ended = [time.perf_counter() - started for line in process.stderr or () if line.startswith("Trial")]
    print(f"resume: its first new trial ends after {ended[0]:.1f} s")


def measure_command(*arguments: str) -> None:
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
    print(f"{' '.join(Path(word).name for word in arguments):24} {statistics.median(seconds):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=int, nargs="*", default=[200, 2000])
    counts = parser.parse_args().trials
    with tempfile.TemporaryDirectory() as temp_directory:
        measure_command("--help")
        measure_command("spaces")
        for trials in counts:
            measure_search(trials, output_directory := Path(temp_directory, str(trials)))
            measure_command("status", str(output_directory))
            measure_command("status", str(output_directory), "--json")
        measure_command("report", str(output_directory), "--force")
        measure_resume(counts[-1], output_directory)


if __name__ == "__main__":
    main()
