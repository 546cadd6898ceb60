"""Measure the utilization of many logical GPUs on several local nodes. Run it with -m from the repository's root.

A slot counts as busy only while its trial sleeps. The window opens when the last worker has finished an epoch, since
their imports share this machine's few cores, and closes when the last trial starts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cluster.local import LocalCluster
from tune_harness.experiment.events import TrialCreated
from tune_harness.experiment.reader import ExperimentSnapshot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--gpus", type=int, default=8, help="on each node; a worker takes about 0.4 GB")
    parser.add_argument("--trials", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--sleep", type=float, default=1, help="seconds for each epoch")
    args = parser.parse_args()
    slots = args.nodes * args.gpus
    model = {"name": f"{Path(__file__).with_name('sleeper.py')}:Sleeper", "args": {"seconds": args.sleep}}
    space = {"data": {"source": "digits", "limit": 64}, "model": model}
    space |= {"device": "cpu", "epochs": args.epochs, "lr": {"loguniform": [1e-3, 0.1]}, "search": {"stop": "none"}}
    ray_settings = {"RAY_health_check_period_ms": "10000", "RAY_memory_monitor_refresh_ms": "0"}
    with tempfile.TemporaryDirectory() as temp_directory, LocalCluster(ray_settings) as cluster:
        for _ in range(args.nodes):
            cluster.add_node(args.gpus, args.gpus)
        Path(temp_directory, "space.yaml").write_text(json.dumps(space))
        command = ["--space", "space.yaml", "--out", "out", "--trials", args.trials, "--address", cluster.address]
        environment = [f"{name}={value}" for name, value in cluster.env.items()]
        subprocess.run(
            ["env", *environment, sys.executable, "-m", "tune_harness", *map(str, command)],
            cwd=temp_directory,
            check=True,
        )
        snapshot = ExperimentSnapshot.open(Path(temp_directory, "out"))
    start = max(trial.history[0]["elapsed"] for trial in snapshot.state.trials[:slots])
    end = max(event.elapsed for event in snapshot.events if isinstance(event, TrialCreated))
    epochs = sum(start < row["elapsed"] <= end for trial in snapshot.state.trials for row in trial.history)
    utilization = epochs * args.sleep / slots / (end - start)
    print(f"{slots} slots, from {start:.0f} s to {end:.0f} s: {utilization:.1%} busy")


if __name__ == "__main__":
    main()
