"""Record the learning curves of a workload's configs, for simulate.py to replay.

The configs are a Sobol sequence over the space. Each is trained to the end on a seed of its own, and its first half is
also scored on the averaged weights.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed
from live_training import WORKLOADS, add_data_option, create_factory, load_workload, resolve_data, train_config
from scipy.stats import qmc

from tune_harness.cache import Cache
from tune_harness.space import Params, Space
from tune_harness.trial.components import TrialComponents


def record_curve(space: Space, components: TrialComponents, params: Params, seed: int) -> dict[str, Any]:
    config = space.get_config(params).model_copy(update={"seed": seed})
    epochs = list(train_config(create_factory(components, config.device), config, range(1, config.epochs // 2 + 1)))
    curve = {key: [round(row[key], 4) for row in epochs if key in row] for key in ("raw", "loss", "averaged", "test")}
    return {"params": params, **curve, "test": max(curve["test"], default=None)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=sorted(path.stem for path in WORKLOADS.glob("*.yaml")))
    add_data_option(parser, "--data", required=True)
    parser.add_argument("--configs", type=int, default=128)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--to", type=Path, default=WORKLOADS.with_name("curves"))
    args = parser.parse_args()
    space = resolve_data(load_workload(args.workload), dict(args.data))
    configs = [
        {
            key: float(f"{domain.from_quantile(quantile):.4g}")
            for (key, domain), quantile in zip(space.domains.items(), point, strict=True)
        }
        for point in qmc.Sobol(len(space.domains), rng=0).random(args.configs).tolist()
    ]
    components = TrialComponents.open(space.base, Cache.open())
    curves = Parallel(args.processes)(
        delayed(record_curve)(space, components, params, seed) for seed, params in enumerate(configs)
    )
    args.to.mkdir(exist_ok=True)
    lines = (json.dumps(curve, separators=(",", ":")) + "\n" for curve in curves)
    (args.to / f"{args.workload}.jsonl").write_text("".join(lines))
    print(f"{args.workload}: {len(curves)} curves, the best at {max(max(c['raw'], default=0) for c in curves)}")


if __name__ == "__main__":
    main()
