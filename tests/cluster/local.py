"""A Ray cluster of several nodes on loopback, each with a cache directory of its own.

It runs in a process of its own, so that its token and its settings don't reach other tests.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from tests.support import ROOT
from tune_harness.engine.ray_compat import UNUSED_PROCESS_STARTERS
from tune_harness.processes import kill_with_descendants

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    # So that a lost node is noticed in seconds.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "500",
}


@dataclass
class Node:
    raylet: psutil.Process
    cache: Path

    def kill(self):
        assert kill_with_descendants(self.raylet)


class LocalCluster:
    """`env` is what a driver needs to find it, as it would find one from `ray start`."""

    def __init__(self, env=()):
        self._temp_directory = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
        self.directory = Path(self._temp_directory.name)
        self.token = secrets.token_hex(16)
        self.nodes = []
        self.env = _SETTINGS | {
            "RAY_TMPDIR": self._temp_directory.name,
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ADDRESS": "",
        }
        self._host = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=ROOT,
            env=os.environ | dict(env) | self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self._temp_directory.cleanup()

    def add_node(self, cpus, gpus=0, **env):
        """Start a node and return it. The first is the head node."""
        cache = self.directory / f"cache{len(self.nodes)}"
        self.address, pid = self._send_request(
            "add_node", cpus=cpus, gpus=gpus, env=env | {"TUNE_HARNESS_CACHE": str(cache)}
        )
        self.nodes.append(Node(psutil.Process(pid), cache))
        return self.nodes[-1]

    def report_node_type(self, cpus, gpus):
        """Report a node type, as an autoscaler does."""
        self._send_request("report_node_type", cpus=cpus, gpus=gpus)

    def kill(self):
        if self._host.poll() is None:
            assert kill_with_descendants(psutil.Process(self._host.pid))
            self._host.communicate()

    def _send_request(self, request, **arguments):
        print(json.dumps([request, arguments]), file=self._host.stdin, flush=True)
        return json.loads(self._host.stdout.readline())


class _Host:
    def __init__(self):
        from ray.cluster_utils import Cluster

        self.cluster = Cluster()

    def add_node(self, cpus, gpus, env):
        from ray._private.node import Node

        # The API server would query cloud metadata addresses.
        unused = dict.fromkeys(UNUSED_PROCESS_STARTERS, mock.DEFAULT)
        with mock.patch.multiple(Node, **unused), mock.patch.dict(os.environ, env):
            node = self.cluster.add_node(num_cpus=cpus, num_gpus=gpus, include_dashboard=False)
        return self.cluster.address, node.all_processes["raylet"][0].process.pid

    def report_node_type(self, cpus, gpus):
        from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

        group = NodeGroupConfig(name="autoscaled", resources={"CPU": cpus, "GPU": gpus}, max_count=1)
        config = ClusterConfig(node_group_configs=[group])
        self.cluster.head_node.get_gcs_client().report_cluster_config(config.SerializeToString())


if __name__ == "__main__":
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    host = _Host()
    for line in sys.stdin:
        request, arguments = json.loads(line)
        print(json.dumps(getattr(host, request)(**arguments)), file=responses, flush=True)
