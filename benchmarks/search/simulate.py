"""Run search policies on a clock of epochs, and print how many each needs for the best baseline's score.

They replay recorded curves, or with --live train their configs, on the search's seed as real searches do. The score is
the best validation accuracy of any epoch so far. Scoring averaged weights is charged by its forward passes.
The maximum of many validation scores is biased upward, so the best trial's final test accuracy is printed too.
"""

import argparse
import heapq
import json
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path

import numpy as np
import optuna
from joblib import Parallel, delayed
from live_training import Curve, add_data_option, create_factory, load_workload, resolve_data, train_config
from policies import Assignment, Harness, OptunaHyperband, Policy, RayAsha, TopThree
from torch import nn
from traces import Trace, find_best_baseline, format_comparison, format_cost_ratio, format_mean, get_totals

from tune_harness.cache import Cache
from tune_harness.models import resolve_model
from tune_harness.space import Params, Space
from tune_harness.training.averaging import REFRESH_BATCH_COUNT
from tune_harness.trial.components import TrialComponents

CURVES = Path(__file__).with_name("curves")

CurveSource = Callable[[Params, Collection[int]], Curve]
"""Takes a trial's params, and the epochs in which it scores its averaged weights."""


def configure_harness(key: str, value: str) -> Callable[[Space], Policy]:
    return lambda space: Harness(space.apply_overrides([(f"search.{key}", value)]))


BASELINES = {"ray-asha": RayAsha, "optuna-hyperband": OptunaHyperband, "top-three": TopThree}
POLICIES = {
    "harness": Harness,
    **BASELINES,
    "optuna-gp": partial(OptunaHyperband, sampler_class=optuna.samplers.GPSampler),
    "sampler=tpe": configure_harness("sampler", "tpe"),
    "sampler=random": configure_harness("sampler", "random"),
    "stop=asha": configure_harness("stop", "asha"),
    "stop=none": configure_harness("stop", "none"),
    "no-averaging": partial(Harness, uses_averaging=False),
    "no-checkpoints": partial(Harness, uses_averaging=False, can_pause=False),
}


@cache
def compute_averaging_cost(workload: str) -> float:
    """Return the cost of scoring averaged weights, in epochs. A forward pass counts as a third of a training step."""
    config = load_workload(workload).base
    source = resolve_model(config.model.model_copy(update={"weights": None}), Cache.open())
    model = source.build(Cache.open(), config.model.args, {"num_classes": 10, "in_channels": 1, "image_size": 28})
    forward_count = config.data.val
    if any(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in model.modules()):
        forward_count += REFRESH_BATCH_COUNT * config.batch_size
    return forward_count / (3 * config.data.limit + config.data.val)


@cache
def load_curves(workload: str) -> tuple[list[dict], np.ndarray]:
    """Return the recorded curves, and their configs as points in the unit cube."""
    domains = load_workload(workload).domains
    curves = [json.loads(line) for line in (CURVES / f"{workload}.jsonl").read_text().splitlines()]
    points = [[domain.to_quantile(curve["params"][key]) for key, domain in domains.items()] for curve in curves]
    return curves, np.array(points)


class ReplaySource:
    """Gives a config the curve of the nearest recorded config that this search has not used yet."""

    def __init__(self, workload: str, space: Space) -> None:
        self._domains = space.domains
        self._curves, self._points = load_curves(workload)
        self._is_used = np.zeros(len(self._curves), bool)

    def __call__(self, params: Params, averaged_epochs: Collection[int]) -> Curve:
        point = [domain.to_quantile(params[key]) for key, domain in self._domains.items()]
        nearest = np.where(self._is_used, np.inf, ((self._points - point) ** 2).sum(axis=1)).argmin()
        self._is_used[nearest] = True
        recorded = self._curves[nearest]
        rows = [{"raw": raw, "loss": loss} for raw, loss in zip(recorded["raw"], recorded["loss"], strict=True)]
        for epoch in averaged_epochs:
            if epoch <= len(rows):
                rows[epoch - 1]["averaged"] = recorded["averaged"][epoch - 1]
        if recorded["test"] is not None:
            rows[-1]["test"] = recorded["test"]
        return iter(rows)


def create_live_source(space: Space) -> CurveSource:
    factory = create_factory(TrialComponents.open(space.base, Cache.open()), space.base.device)
    return lambda params, averaged_epochs: train_config(factory, space.get_config(params), averaged_epochs)


def run_search(
    space: Space, policy_name: str, create_source: Callable[[Space], CurveSource], averaging_cost: float, slots: int
) -> tuple[Trace, float]:
    """Return the search's trace, and its best trial's test accuracy."""
    policy: Policy = POLICIES[policy_name](space)
    get_curve = create_source(space)
    assignments: dict[str, Assignment] = {}
    curves: dict[str, Curve] = {}
    histories: dict[str, list[dict[str, float]]] = defaultdict(list)
    running: list[tuple[float, str, float]] = []
    trace = []
    now = 0.0
    total_cost = 0.0

    def start_epoch(trial_id: str) -> None:
        cost = 1.0
        if len(histories[trial_id]) + 1 in assignments[trial_id].averaged_epochs:
            cost += averaging_cost
        heapq.heappush(running, (now + cost, trial_id, cost))

    while True:
        while len(running) < slots and (assignment := policy.start_trial()):
            if assignment.trial_id not in curves:
                assignments[assignment.trial_id] = assignment
                curves[assignment.trial_id] = get_curve(assignment.params, assignment.averaged_epochs)
            start_epoch(assignment.trial_id)
        if not running:
            best_id = max(curves, key=lambda trial_id: max((row["raw"] for row in histories[trial_id]), default=0))
            return trace, [*histories[best_id], *curves[best_id]][-1].get("test", 0.0)
        now, trial_id, cost = heapq.heappop(running)
        total_cost += cost
        epoch = len(histories[trial_id]) + 1
        scores = next(curves[trial_id], None)
        if scores:
            histories[trial_id].append(scores)
        trace.append((total_cost, scores["raw"] if scores else 0.0))
        if policy.report_epoch(trial_id, epoch, scores):
            start_epoch(trial_id)


def run_workload(workload: str, args: argparse.Namespace, parallel: Parallel) -> tuple[dict, dict]:
    """Return the traces and the test accuracies of all seeds, each by policy."""
    space = load_workload(workload)
    create_source = partial(ReplaySource, workload)
    if args.live:
        space = resolve_data(space, dict(args.live))
        create_source = create_live_source
    spaces = [space.apply_overrides([("seed", seed), ("search.trials", args.trials)]) for seed in range(args.seeds)]
    traces = {}
    test_scores = {}
    for policy in ["harness", *args.baselines, *args.also]:
        settings = policy, create_source, compute_averaging_cost(workload), args.slots
        results = parallel(delayed(run_search)(seeded, *settings) for seeded in spaces)
        traces[policy], test_scores[policy] = zip(*results, strict=True)
    return traces, test_scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=sorted(path.stem for path in CURVES.glob("*.jsonl")))
    add_data_option(parser, "--live")
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--also", nargs="+", choices=POLICIES, default=[], help="further policies to run")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--slots", type=int, default=2)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--traces", type=Path, help="write them here, for plot.py")
    args = parser.parse_args()
    all_traces = {}
    comparisons = []
    test_differences = []
    with Parallel(args.processes, backend="multiprocessing") as parallel:
        for workload in args.workloads:
            traces, test_scores = run_workload(workload, args, parallel)
            all_traces[workload] = traces
            baseline = find_best_baseline(traces, args.baselines)
            comparisons.append((traces["harness"], traces[baseline]))
            test_differences.append(np.subtract(test_scores["harness"], test_scores[baseline]))
            print(f"\n{workload}: {args.seeds} seeds of {args.trials} trials")
            print(format_comparison(traces, args.baselines, "epochs"))
            print(f"difference from {baseline} on the test split: {format_mean(test_differences[-1])}", flush=True)
            if args.traces:
                args.traces.write_text(json.dumps(all_traces))
    differences = [get_totals(own)[1] - get_totals(baseline)[1] for own, baseline in comparisons]
    print("\nOn average, against each workload's best baseline")
    print(f"  fraction of its epochs needed: {format_cost_ratio(comparisons)}")
    print(f"  difference in validation: {format_mean(np.mean(differences, axis=0))}")
    print(f"  difference on the test split: {format_mean(np.mean(test_differences, axis=0))}")


if __name__ == "__main__":
    main()
