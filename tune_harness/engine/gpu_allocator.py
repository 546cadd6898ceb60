"""Which fraction of a GPU each trial gets."""

import math
import statistics
import time
from dataclasses import replace

from tune_harness.engine import resources
from tune_harness.engine.gpu_usage import GpuUtilization
from tune_harness.engine.resources import TrialResources
from tune_harness.messages import get_logger

logger = get_logger(__name__)

_MEASUREMENT_SECONDS = 1.5
_USABLE_MEMORY_FRACTION = 0.8
_MAX_TRIALS_PER_GPU = 6
_RESTART_SECONDS = 6.0
"""The time that replacing the workers takes."""


def compute_trials_per_gpu(utilization: GpuUtilization, cores: float, trial_count: float, work_seconds: float) -> int:
    """Return how many trials should share a GPU.

    Processes take turns on a GPU, so more of them help only by filling the time in which it is idle. `cores`,
    `trial_count` and `work_seconds` are what remains for each GPU.
    """
    if work_seconds * (1 - utilization.busy) < _RESTART_SECONDS:
        return 1
    limits = _USABLE_MEMORY_FRACTION / utilization.memory, cores, math.ceil(trial_count), _MAX_TRIALS_PER_GPU
    return max(1, int(min(math.ceil(0.9 / max(utilization.busy, 0.01)), *limits)))


class GpuAllocator:
    """Holds the resources of each trial.

    Args:
        default: The resources that trials start with.
        is_automatic: Whether to measure the first trials, and then put several on each GPU.
    """

    def __init__(self, default: TrialResources, is_automatic: bool) -> None:
        self.default = default
        self.is_measuring = is_automatic and default.gpus == 1
        self._overrides: dict[str, TrialResources] = {}
        self._samples: list[GpuUtilization] = []
        self._first_sample_time: float | None = None

    def get_resources(self, trial_id: str) -> TrialResources:
        return self._overrides.get(trial_id, self.default)

    def increase_gpu_fraction(self, trial_id: str) -> bool:
        """Double the fraction of a trial that ran out of memory. Return False if it does not share a GPU."""
        current = self.get_resources(trial_id)
        if not 0 < current.gpus < 1:
            return False
        self._overrides[trial_id] = replace(current, gpus=1 if current.gpus > 0.25 else current.gpus * 2)
        return True

    def record_utilization(self, utilization: GpuUtilization, trial_count: int, work_seconds: float) -> None:
        """Add a sample, and set `default` once there are enough.

        Args:
            utilization: That of a trial that has a GPU to itself.
            trial_count: The trials that have not ended.
            work_seconds: The time that they would take on one worker.
        """
        self._first_sample_time = self._first_sample_time or time.monotonic()
        measured_seconds = time.monotonic() - self._first_sample_time
        # NVIDIA's counter covers up to the last second, which at first includes the worker's start.
        if measured_seconds > _MEASUREMENT_SECONDS / 2:
            self._samples.append(utilization)
        if measured_seconds < _MEASUREMENT_SECONDS:
            return
        self.is_measuring = False
        nodes = [node for node in resources.get_live_nodes().values() if node.gpus]
        cores_per_gpu = min(node.cpus / node.gpus for node in nodes) / self.default.cpus
        gpu_count = sum(node.gpus for node in nodes)
        memory = max(sample.memory for sample in self._samples)
        busy = statistics.fmean(sample.busy for sample in self._samples)
        count = compute_trials_per_gpu(
            GpuUtilization(memory, busy), cores_per_gpu, trial_count / gpu_count, work_seconds / gpu_count
        )
        logger.info(f"A trial uses {memory:.0%} of a GPU's memory and {busy:.0%} of its time: {count} on each GPU.")
        self.default = replace(self.default, gpus=math.floor(1000 / count) / 1000)
