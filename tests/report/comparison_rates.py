"""The rate of "exceeds the noise" on simulated searches: `python -m tests.report.comparison_rates SEARCHES`."""

import sys
import tempfile
from itertools import combinations
from pathlib import Path

from tests.report.searches import compute_accuracy, compute_converging_curve, run_simulated_search, write_search
from tune_harness.report.comparison import compare_searches
from tune_harness.report.search_analysis import SearchAnalysis


def write_random_search(path, seed, gap):
    return write_search(path, lambda config: compute_accuracy(config) - gap, seed=seed)


def write_flat_search(path, seed, gap):
    return write_search(path, lambda config: 0.9 - gap, seed=seed)


def write_default_search(path, seed, gap):
    def compute_score(config, epoch):
        return compute_accuracy(config) * compute_converging_curve(epoch) - gap

    return run_simulated_search(path, compute_score, seed=seed)


def measure_rate(directory, write, search_count, gap=0.0):
    """Return the fraction of pairs that exceed the noise. Every second search is worse by `gap`."""
    analyses = [SearchAnalysis(write(directory / str(seed), seed, gap * (seed % 2))) for seed in range(search_count)]
    pairs = [pair for pair in combinations(range(search_count), 2) if sum(pair) % 2]
    exceeding_count = 0
    for pair in pairs:
        experiments = compare_searches([analyses[index] for index in pair])["experiments"]
        exceeding_count += any(one["result"]["kind"] == "exceeds_noise" for one in experiments)
    return exceeding_count / len(pairs)


if __name__ == "__main__":
    for write in (write_flat_search, write_random_search, write_default_search):
        for gap in (0.0, 0.02, 0.05):
            with tempfile.TemporaryDirectory() as directory:
                rate = measure_rate(Path(directory), write, int(sys.argv[1]), gap)
            print(f"{write.__name__}, gap {gap}: {rate:.1%}", flush=True)
