"""Checking that a cluster's nodes can run trials at all."""

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tune_harness.engine.resources import TrialResources, get_live_nodes
from tune_harness.errors import InputError

_TIMEOUT_SECONDS = 10


def check_nodes(resources: TrialResources) -> None:
    """Raise `InputError` if a node that could run a trial with `resources` lacks tune_harness or torch."""

    # Nested, so that it is pickled by value: the node may lack this very module.
    def find_missing_packages() -> tuple[str, list[str]]:
        import socket
        from importlib.util import find_spec

        return socket.gethostname(), [name for name in ("tune_harness", "torch") if find_spec(name) is None]

    check = ray.remote(find_missing_packages)
    references = [
        check.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True)).remote()
        for node, node_resources in get_live_nodes().items()
        if resources.count_slots(node_resources)
    ]
    if not references:
        return
    ready, _ = ray.wait(references, num_returns=len(references), timeout=_TIMEOUT_SECONDS)
    for reference in ready:
        try:
            host, missing = ray.get(reference)
        except ray.exceptions.RayError:
            continue  # A node that dies now is like one that dies later.
        if missing:
            raise InputError(f"The node {host} lacks {' and '.join(missing)}. Install the same versions on every node.")
