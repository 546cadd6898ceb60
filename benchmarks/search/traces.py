"""Comparing searches by their best score so far, as means over seeds with 95% intervals."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from scipy import stats

Trace = list[tuple[float, float]]
"""After each epoch of any trial: the cost of the search so far, in epochs or seconds, and that epoch's score."""
Comparison = tuple[Sequence[Trace], Sequence[Trace]]
"""The traces of a method on one workload, and those of its best baseline."""

_RESAMPLE_COUNT = 500
_GRID_SIZE = 2000


def compute_running_best(traces: Sequence[Trace], grid: np.ndarray) -> np.ndarray:
    """Return the best score so far, with a row for each seed and a column for each cost in `grid`."""
    rows = []
    for trace in traces:
        costs, scores = np.array(sorted(trace)).T
        rows.append(np.concatenate([[0], np.maximum.accumulate(scores)])[np.searchsorted(costs, grid, side="right")])
    return np.array(rows)


def get_totals(traces: Sequence[Trace]) -> tuple[np.ndarray, np.ndarray]:
    """Return each seed's total cost, and its final score."""
    costs, scores = np.array([np.max(trace, axis=0) for trace in traces]).T
    return costs, scores


def format_cost_ratio(comparisons: Sequence[Comparison]) -> str:
    """Format the cost at which the mean best score reaches the baseline's final one, over the baseline's total cost.

    Several comparisons are averaged at equal fractions of their baselines' costs. The interval is a bootstrap's.
    """
    baselines = [np.transpose(get_totals(baseline)) for _, baseline in comparisons]
    grids = [np.linspace(0, get_totals(own)[0].max(), _GRID_SIZE) for own, _ in comparisons]
    curves = [compute_running_best(own, grid) for (own, _), grid in zip(comparisons, grids, strict=True)]
    max_ratio = max(grid[-1] / baseline[:, 0].min() for grid, baseline in zip(grids, baselines, strict=True))
    ratios = np.linspace(0, max_ratio, _GRID_SIZE)
    generator = np.random.default_rng(0)

    def compute_ratio(resample: Callable[[np.ndarray], np.ndarray]) -> float:
        difference = np.zeros_like(ratios)
        for grid, curve, baseline in zip(grids, curves, baselines, strict=True):
            cost, score = resample(baseline).mean(axis=0)
            difference += np.interp(ratios * cost, grid, resample(curve).mean(axis=0)) - score
        return ratios[difference >= 0].min(initial=np.inf)

    samples = [compute_ratio(lambda seeds: generator.choice(seeds, len(seeds))) for _ in range(_RESAMPLE_COUNT)]
    low, high = np.quantile(samples, [0.025, 0.975], method="nearest")
    return f"{compute_ratio(lambda seeds: seeds):.2f} ({low:.2f} to {high:.2f})".replace("inf", "never")


def format_mean(values: Sequence[float] | np.ndarray) -> str:
    """Format the mean with the half width of its 95% interval."""
    return f"{np.mean(values):.4f} ± {stats.sem(values) * stats.t.ppf(0.975, len(values) - 1):.4f}"


def find_best_baseline(traces_by_method: Mapping[str, Sequence[Trace]], baselines: Collection[str]) -> str:
    return max(baselines, key=lambda name: get_totals(traces_by_method[name])[1].mean())


def format_comparison(traces_by_method: Mapping[str, Sequence[Trace]], baselines: Collection[str], unit: str) -> str:
    best = find_best_baseline(traces_by_method, baselines)
    lines = [f"{'':18}{unit:>8}  {'final score':17} fraction of {best}'s {unit} needed for its score"]
    for name, traces in traces_by_method.items():
        costs, scores = get_totals(traces)
        ratio = "" if name in baselines else format_cost_ratio([(traces, traces_by_method[best])])
        lines.append(f"{name:18}{costs.mean():8.1f}  {format_mean(scores)}   {ratio}")
    return "\n".join(lines)
