"""The CPUs and GPUs of each trial, and how many trials the cluster runs at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ray

from tune_harness.engine import ray_compat
from tune_harness.errors import InputError, format_option

_MAX_DEFAULT_THREADS = 8
_MAX_SLOTS_AWAITING_NODES = 8


class NodeResources(NamedTuple):
    cpus: float
    gpus: float


@dataclass(frozen=True)
class TrialResources:
    cpus: float
    """What the trial reserves in Ray."""
    gpus: float
    threads: int
    """What it uses. On a GPU node that can be more than it reserves."""

    def count_slots(self, node: NodeResources) -> int:
        """Return how many trials fit on `node`. Ray counts in steps of 0.0001, and a fraction is of one GPU."""
        count = node.cpus / self.cpus + 1e-6
        if self.gpus:
            count = min(count, int(node.gpus) * int(1.00001 / self.gpus))
        return int(count)

    def to_bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus}

    def __str__(self) -> str:
        threads = format_count(self.threads, "CPU thread")
        return f"{self.gpus:g} GPU and {threads}" if self.gpus else threads


def get_live_nodes() -> dict[str, NodeResources]:
    """Return the resources of each live node, by its id."""
    return {node["NodeID"]: _parse_resources(node["Resources"]) for node in ray.nodes() if node["Alive"]}


def get_autoscaler_node_types() -> list[NodeResources]:
    """Return the resources of each type of worker node that an autoscaler reports."""
    return [node for node in map(_parse_resources, ray_compat.get_autoscaler_node_resources()) if node.cpus]


def choose_trial_resources(cpus: int | None, gpus: float | None, recorded_threads: int | None) -> TrialResources:
    """Complete the user's request from what the cluster has.

    Args:
        cpus: The requested CPUs of each trial, or None for the default.
        gpus: The requested GPUs, or None for one if the cluster has any.
        recorded_threads: The thread count of the experiment's first trial, which is kept if possible.

    Raises:
        InputError: No node can run such a trial.
    """
    nodes = [*get_live_nodes().values(), *get_autoscaler_node_types()]
    if gpus is None:
        gpus = int(any(node.gpus for node in nodes))
    if cpus:
        chosen = TrialResources(cpus, gpus, cpus)
    elif gpus:
        # A trial reserves no more than it must, so that no GPU stays idle for lack of a core.
        cores = min((node.cpus * gpus / node.gpus for node in nodes if node.cpus and node.gpus), default=1)
        threads = recorded_threads or min(max(1, int(cores)), _MAX_DEFAULT_THREADS)
        chosen = TrialResources(min(1, math.floor(cores * 1000) / 1000), gpus, threads)
    else:
        chosen = TrialResources(recorded_threads or 1, 0, recorded_threads or 1)
        if not _can_run(chosen, nodes):
            chosen = TrialResources(1, 0, 1)
    if not _can_run(chosen, nodes):
        raise InputError(
            f"A trial needs {chosen.cpus:g} CPU and {chosen.gpus:g} GPU, and no node has that: there is "
            f"{describe_nodes()}. Change {format_option('cpus_per_trial')} or {format_option('gpus_per_trial')}."
        )
    return chosen


def count_slots(resources: TrialResources) -> int:
    """Return how many trials the live nodes run at once."""
    return sum(map(resources.count_slots, get_live_nodes().values()))


def count_extra_slots(resources: TrialResources, slot_count: int) -> int:
    """Return how many workers to request beyond `slot_count`. An autoscaler adds nodes only for pending requests."""
    if not _can_run(resources, get_autoscaler_node_types()):
        return 0
    return min(max(1, slot_count), _MAX_SLOTS_AWAITING_NODES)


def describe_nodes() -> str:
    nodes = get_live_nodes().values()
    cpus = format_count(sum(node.cpus for node in nodes), "CPU")
    gpus = format_count(sum(node.gpus for node in nodes), "GPU")
    return f"{format_count(len(nodes), 'node')} with {cpus} and {gpus}"


def format_count(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 's'}"


def _can_run(resources: TrialResources, nodes: Sequence[NodeResources]) -> bool:
    return any(map(resources.count_slots, nodes))


def _parse_resources(amounts: dict[str, float]) -> NodeResources:
    return NodeResources(amounts.get("CPU", 0), amounts.get("GPU", 0))
