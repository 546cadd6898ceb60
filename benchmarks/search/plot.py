"""Plot the mean best score against time from the traces of wall_clock.py. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib import pyplot
from traces import compute_running_best, get_totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--to", type=Path, required=True)
    args = parser.parse_args()
    workloads = {
        name: traces_by_method
        for path in args.traces
        for name, traces_by_method in json.loads(path.read_text()).items()
    }
    figure, panels = pyplot.subplots(
        1, len(workloads), figsize=(5 * len(workloads), 3.6), squeeze=False, layout="constrained"
    )
    for panel, (name, traces_by_method) in zip(panels[0], workloads.items(), strict=True):
        for method, traces in traces_by_method.items():
            grid = np.linspace(0, get_totals(traces)[0].max(), 300)
            curves = compute_running_best(traces, grid)
            mean = curves.mean(axis=0)
            error = curves.std(axis=0, ddof=1) / len(curves) ** 0.5
            panel.plot(grid, mean, label=method)
            panel.fill_between(grid, mean - error, mean + error, alpha=0.15)
        top = max(get_totals(traces)[1].mean() for traces in traces_by_method.values())
        panel.set(title=name, xlabel="seconds", ylabel="best validation accuracy", ylim=(top - 0.05, top + 0.008))
        panel.legend(loc="lower right", frameon=False)
    figure.savefig(args.to, dpi=100)


if __name__ == "__main__":
    main()
