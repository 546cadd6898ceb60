import os
import subprocess
import sys

import pytest

from tune_harness.engine import resources
from tune_harness.engine.cluster import count_usable_cores
from tune_harness.engine.resources import NodeResources, choose_trial_resources, count_slots
from tune_harness.errors import InputError


@pytest.fixture
def nodes(monkeypatch):
    node_resources = {}
    monkeypatch.setattr(resources, "get_live_nodes", lambda: node_resources)
    monkeypatch.setattr(resources, "get_autoscaler_node_types", list)
    return node_resources


@pytest.mark.parametrize(
    ("node_resources", "cpus", "gpus", "slots"),
    [
        ([(8, 0)], None, None, 8),
        ([(8, 0), (3, 0)], 2, None, 5),
        ([(4, 0), (32, 4), (2, 8)], None, None, 12),
        ([(2, 2)], None, 0.25, 8),
        ([(16, 2)], None, 0.4, 4),
        ([(16, 2)], None, 0, 16),
    ],
)
def test_choose_trial_resources_uses_every_gpu_without_spanning_two(nodes, node_resources, cpus, gpus, slots):
    nodes.update(enumerate(map(NodeResources._make, node_resources)))
    assert count_slots(choose_trial_resources(cpus, gpus, None)) == slots


def test_choose_trial_resources_rejects_request_that_fits_no_node(nodes):
    nodes.update(enumerate([NodeResources(8, 0), NodeResources(2, 1)]))
    with pytest.raises(InputError, match="needs 4 CPU and 1 GPU, and no node has that: there is 2 nodes with 10 CPUs"):
        choose_trial_resources(4, None, None)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has CPU affinity")
@pytest.mark.slow
def test_count_usable_cores_respects_affinity_and_slurm(monkeypatch):
    pinned = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
    program = f"{pinned}; from tune_harness.engine.cluster import count_usable_cores; print(count_usable_cores())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert count_usable_cores() == 1
