import shutil
from collections import Counter

import boto3
import pytest
import torch

import tune_harness as th
from tests.cluster.local import LocalCluster
from tests.faults.fault_injection import MODEL_NAME, FaultInjectionFixture
from tests.support import get_histories, get_status, run_cli
from tune_harness.engine.discovery import LOCAL_CLUSTER, choose_address
from tune_harness.experiment.events import EpochEnded, PartialEpochSaved, WorkerLost

pytestmark = pytest.mark.slow


def test_cluster_search_on_s3_survives_node_loss_and_driver_kill(tmp_path, bucket):
    search_keys = {"trials": 7, "sampler": "random", "stop": "none"}
    settings = {"model": {"name": MODEL_NAME, "args": {"delay_seconds": 1}}, "checkpoints": {"every": "3s"}}
    fixture = FaultInjectionFixture(tmp_path, device="cpu", batch_size=1, epochs=2, search=search_keys, **settings)
    fixture.out = f"{bucket}/équipe a/run"
    fixture.set_flag("slow")
    with LocalCluster(fixture.env) as cluster:
        cluster.add_node(2, 2)
        cluster.add_node(2, 2)
        fixture.env |= cluster.env
        with fixture.start() as search:
            search.wait_until(lambda: "Output:" in search.output)
            assert f"the Ray cluster at {cluster.address}, 2 nodes with 4 CPUs and 4 GPUs" in search.output
            # From here on no node can read the originals.
            hidden = [path.rename(path.with_suffix(".hidden")) for path in (fixture.model, fixture.data)]
            late_node = cluster.add_node(2, 2)
            search.wait_until(lambda: len(fixture.read_worker_steps()) == 6)
            placements = Counter(
                placement for steps in fixture.read_worker_steps().values() for placement in set(steps)
            )
            assert placements == {(str(node.cache), gpu): 1 for node in cluster.nodes for gpu in "01"}
            search.wait_until(lambda: len({event.trial for event in fixture.read_events(PartialEpochSaved)}) >= 6)
            running = [trial for trial in get_status(fixture.out)["trials"] if trial["state"] == "running"]
            assert all(trial["node"] for trial in running)
            assert {gpu for trial in running for gpu in trial["gpus"]} == {"0", "1"}
            fetched = {path: path.stat().st_mtime_ns for node in cluster.nodes for path in node.cache.glob("*/*")}
            assert {path.parent.parent for path in fetched} == {node.cache for node in cluster.nodes}

            late_node.kill()
            search.wait_until(lambda: len(fixture.read_events(WorkerLost)) >= 2)
            assert [fault.counts_toward_retry_limit for fault in fixture.read_events(WorkerLost)] == [False, False]
            # One worker runs at full speed and takes the lost trials, while the others keep the search from ending.
            fast_pid = next(
                pid for pid, steps in fixture.read_worker_steps().items() if steps[0][0] != str(late_node.cache)
            )
            fixture.set_flag(f"fast-{fast_pid}")
            lost = {fault.trial for fault in fixture.read_events(WorkerLost)}
            search.wait_until(lambda: lost <= {event.trial for event in fixture.read_events(EpochEnded)})
        ray_logs = [path.read_bytes() for path in cluster.directory.glob("ray/session_latest/logs/*.*")]
        assert ray_logs
        assert not any(b"test-secret-key" in log for log in ray_logs)
        assert fetched == {path: path.stat().st_mtime_ns for path in fetched}
        shown = th.Experiment.open(fixture.out)
        assert shown.state == "interrupted"

    for path, original in zip(hidden, (fixture.model, fixture.data), strict=True):
        path.rename(original)
    fixture.clear_flag("slow")
    with fixture.start("resume", fixture.out, "--address", "local") as search:
        assert search.process.wait() == 0, search.output
    assert get_histories(fixture.out) == fixture.compute_expected_histories()
    finished = th.Experiment.open(fixture.out)
    for previous, trial in zip(shown.trials, finished.trials, strict=False):
        assert trial.history[: len(previous.history)] == previous.history
    export = finished.export(tmp_path / "best.pt")
    assert (
        th.evaluate(export, split="val", model=f"{fixture.model}:FaultInjectionModel")["accuracy"]
        == finished.best.score
    )

    stored = [item.get()["Body"].read() for item in boto3.resource("s3").Bucket(bucket[5:]).objects.all()]
    written = b"".join([*stored, export.read_bytes(), (tmp_path / "best.pt.json").read_bytes()])
    assert b"trials" in written
    for secret in (cluster.token, "test-key-id", "test-secret-key"):
        assert secret.encode() not in written


@pytest.mark.skipif(torch.cuda.is_available(), reason="the logical GPU must be one that can't be used")
def test_cluster_search_loses_no_trial_to_missing_or_unusable_nodes(tmp_path):
    fixture = FaultInjectionFixture(tmp_path)
    with LocalCluster(fixture.env) as cluster:
        cluster.add_node(1)
        fixture.env |= cluster.env
        error_output = run_cli(
            *fixture.command, "--gpus-per-trial", 0.5, "--address", cluster.address, env=fixture.env, code=2
        ).stderr
        assert "0.5 GPU, and no node has that: there is 1 node with 1 CPU and 0 GPUs" in error_output
        assert not fixture.out.exists()

        cluster.report_node_type(1, 1)
        with fixture.start() as search:
            search.wait_until(lambda: "Waiting for a node with room for 1 GPU" in search.output)
            (site := tmp_path / "site").mkdir()
            (site / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
            torchless_node = cluster.add_node(1, 1, PYTHONPATH=str(site))
            assert search.process.wait() == 2, search.output
        assert "lacks torch" in search.output
        assert "failed" not in {trial.state for trial in th.Experiment.open(fixture.out).trials}

        torchless_node.kill()
        broken_node = cluster.add_node(1, 1)
        with fixture.start() as search:
            assert search.process.wait() == 1, search.output
        assert search.output.count("was given GPU 0, but PyTorch") == 1
        assert not fixture.read_worker_steps()
        stopped = th.Experiment.open(fixture.out)
        assert stopped.best is None
        assert {trial.state for trial in stopped.trials} <= {"interrupted", "pending"}

        # A node that fails at once would otherwise take every trial from the slower one that works.
        shutil.rmtree(broken_node.cache)
        broken_node.cache.write_text("not a directory")
        fixture.set_flag("slow")
        with fixture.start(*fixture.command, "--gpus-per-trial", 0, "--trials", 5) as search:
            search.wait_until(lambda: "the search goes on without it: FileExistsError" in search.output)
            fixture.clear_flag("slow")
            assert search.process.wait() == 0, search.output
    assert search.output.count("FileExistsError") == 1
    finished = th.Experiment.open(fixture.out)
    assert [trial.state for trial in finished.trials] == ["completed"] * 5
    assert finished.best.test
    assert get_histories(fixture.out) == fixture.compute_expected_histories()


def test_choose_address_joins_only_own_live_cluster(monkeypatch):
    with LocalCluster() as cluster:
        cluster.add_node(0)
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        assert choose_address(None) == choose_address("auto") == cluster.address
        assert choose_address("local") == LOCAL_CLUSTER
        with monkeypatch.context() as other_user:
            other_user.setattr("os.getuid", lambda: 54321)
            assert choose_address(None) == LOCAL_CLUSTER
        cluster.kill()
        assert choose_address(None) == LOCAL_CLUSTER
        with pytest.raises(th.InputError, match="no cluster that you started"):
            choose_address("auto")
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        with pytest.raises(th.InputError, match=f"No Ray cluster answers at {cluster.address}"):
            th.run("lr_sweep", out=cluster.directory / "run")
