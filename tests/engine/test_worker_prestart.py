import subprocess
import sys

import psutil
import pytest

from tests.faults.fault_injection import FaultInjectionFixture
from tests.support import BackgroundProcess
from tune_harness.engine.worker_prestart import WorkerPrestartConfig
from tune_harness.experiment.events import EpochEnded


@pytest.mark.parametrize(
    ("trials", "cpus", "gpus", "node", "workers"),
    [
        (24, None, None, {"CPU": 64}, 24),
        (24, 4, None, {"CPU": 18}, 4),
        (24, None, None, {"CPU": 64, "GPU": 2}, 2),
        (24, None, 0.25, {"CPU": 64, "GPU": 2}, 8),
        (24, None, 0.4, {"CPU": 64, "GPU": 2}, 4),
        (24, None, 0, {"CPU": 16, "GPU": 2}, 16),
    ],
)
def test_count_workers_equals_concurrent_trial_count(trials, cpus, gpus, node, workers):
    assert WorkerPrestartConfig(trials, cpus, gpus).count_workers(node) == workers


@pytest.mark.slow
def test_prestarted_workers_get_one_gpu_each_and_are_replaced_after_kill(tmp_path):
    fixture = FaultInjectionFixture(
        tmp_path, device="cpu", epochs=1, search={"trials": 9999, "sampler": "random", "stop": "none"}
    )
    fixture.env["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 4, "GPU": 2}'
    # The driver waits here, before it has an experiment.
    wait = f"if not Path({str(fixture.out)!r}).exists():\n    while not Path({str(tmp_path / 'go')!r}).exists():\n"
    fixture.model.write_text(f"{fixture.model.read_text()}\n{wait}        time.sleep(0.1)\n")
    fixture.set_flag("slow")

    def find_idle_workers():
        names = {process.pid: process.info["name"] for process in psutil.process_iter(["name"])}
        idle = {process.pid for process in search.list_processes() if names.get(process.pid) == "ray::IDLE"}
        return idle if len(idle) >= 2 else None

    with fixture.start(process_class=BackgroundProcess) as search:
        prestarted = search.wait_until(find_idle_workers)
        (tmp_path / "go").touch()
        search.wait_until(lambda: len(fixture.read_worker_steps()) == 2)
        assert set(fixture.read_worker_steps()) == prestarted
        assert sorted(gpu for steps in fixture.read_worker_steps().values() for _, gpu in set(steps)) == ["0", "1"]

        fixture.clear_flag("slow")
        search.wait_until(lambda: len(fixture.read_events(EpochEnded)) > 4)
        psutil.Process(min(prestarted)).kill()
        search.wait_until(lambda: len(fixture.read_worker_steps()) == 3)


@pytest.mark.gpu
@pytest.mark.slow
def test_preload_does_not_initialize_cuda():
    program = [
        "import os, torch, tune_harness.engine.preload",
        "os.environ['CUDA_VISIBLE_DEVICES'] = ''",
        "assert torch._C._cuda_getDeviceCount() == 0",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(program)], check=True)
