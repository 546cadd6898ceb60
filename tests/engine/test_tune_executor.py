from unittest import mock

import ray
from ray.tune.experiment import Trial

from tune_harness.engine import resources
from tune_harness.engine.gpu_allocator import GpuAllocator
from tune_harness.engine.resources import NodeResources, TrialResources
from tune_harness.engine.trainable import SLOT_KEY
from tune_harness.engine.tune_executor import TuneExecutor
from tune_harness.engine.worker import StartupReply
from tune_harness.search.jobs import WorkerInfo


def test_on_slot_error_handles_second_notice_of_one_failure(tmp_path, monkeypatch):
    """Tune may report a worker's death twice, and writes to the failed trial's directory each time."""
    monkeypatch.setattr(ray, "put", lambda value: value)
    monkeypatch.setattr(resources, "get_live_nodes", lambda: {"node": NodeResources(1, 0)})
    monkeypatch.setattr(resources, "get_autoscaler_node_types", list)
    controller = mock.Mock(is_halted=False, reserved_ids=set())
    executor = TuneExecutor(controller, None, GpuAllocator(TrialResources(1, 0, 1), is_automatic=False), print)
    config = executor.suggest_slot()
    trial = mock.Mock(status=Trial.ERROR, config=config, pickled_error_file=None)
    trial.local_path = trial.local_experiment_path = str(tmp_path)
    executor.on_slot_start(trial)
    assert not executor.on_slot_result({"config": config, SLOT_KEY: StartupReply(WorkerInfo(), "node")})

    executor.on_slot_error(trial)
    executor.on_slot_error(trial)
    assert tmp_path.exists()
    assert controller.record_worker_loss.call_count == 1
