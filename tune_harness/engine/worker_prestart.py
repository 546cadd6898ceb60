"""Starting a private cluster's workers with it, so that they import PyTorch while the driver opens the data."""

import os
import sys
from dataclasses import dataclass

from tune_harness.engine import ray_compat


@dataclass(frozen=True)
class WorkerPrestartConfig:
    trial_count: int
    cpus_per_trial: int | None
    gpus_per_trial: float | None
    needs_torch: bool = True

    def get_environment(self) -> dict[str, str]:
        """Return the variables for Ray's processes, whose workers inherit them."""
        module = "preload" if self.needs_torch else "trainable"
        return {
            **ray_compat.PRESTART_ENVIRONMENT,
            ray_compat.PRELOAD_VARIABLE: f"tune_harness.engine.{module}",
            # Ray gives a worker the driver's path only with its first task, too late to import the same packages.
            "PYTHONPATH": os.pathsep.join(sys.path),
        }

    def count_workers(self, node: dict[str, float]) -> int:
        """Return how many trials will run at once on a node with these resources."""
        # Imported here: it imports Ray, whose environment must be set first.
        from tune_harness.engine.resources import NodeResources, TrialResources

        node_resources = NodeResources(node.get("CPU", 0), node.get("GPU", 0))
        gpus = min(1, node_resources.gpus) if self.gpus_per_trial is None else self.gpus_per_trial
        trial_resources = TrialResources(self.cpus_per_trial or 1, gpus, threads=1)
        return min(self.trial_count, trial_resources.count_slots(node_resources))
