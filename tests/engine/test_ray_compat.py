"""Contract tests: each assumption of `ray_compat` holds for the installed Ray, and no other module makes one."""

import ast
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
from ray import tune
from ray.tune.experiment import Trial

from tests.support import ROOT, wait_until
from tune_harness.engine import ray_compat
from tune_harness.engine.cluster import count_usable_cores, open_cluster
from tune_harness.engine.worker_prestart import WorkerPrestartConfig

RAY_DIRECTORY = Path(ray.__file__).parent
UNDOCUMENTED_NAMES = {
    "cloudpickle",
    "execution",
    "local_experiment_path",
    "pickled_error_file",
    "run_metadata",
    "temporary_state",
    "trial_fs_path",
}


def list_private_uses(source):
    """Return the uses of `unittest.mock`, and in a module that imports Ray, of names that are not Ray's public API."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = []
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [[*node.module.split("."), alias.name] for alias in node.names]
    uses = ["mock" for parts in imports if parts[0] == "unittest"]
    uses += [node.value for node in nodes if isinstance(node, ast.Constant) and str(node.value).startswith("ray._")]
    names = [part for parts in imports if parts[0] == "ray" for part in parts]
    if not names:
        return uses
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own_names = {
        node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    own_names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    names += [node.attr for node in attributes if node.attr not in own_names]
    names += [node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg]
    return uses + [name for name in names if name in UNDOCUMENTED_NAMES or (name[0] == "_" and name[-1] != "_")]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from unittest import mock", "mock"),
        ("from ray._private import state", "_private"),
        ("import ray.tune.execution.class_cache", "execution"),
        ("import_module('ray._raylet')", "ray._raylet"),
        ("import ray; ray.init(_temp_dir=path)", "_temp_dir"),
        ("from ray import tune; self._storage.path", "_storage"),
        ("from ray import tune; trial.temporary_state", "temporary_state"),
    ],
)
def test_list_private_uses_finds_each_kind(source, expected):
    assert list_private_uses(source) == [expected]


@pytest.mark.slow
def test_only_ray_compat_uses_private_ray_names_or_mock():
    uses = {path: list_private_uses(path.read_text()) for path in (ROOT / "tune_harness").rglob("*.py")}
    assert uses.pop(ROOT / "tune_harness/engine/ray_compat.py")
    assert {path: names for path, names in uses.items() if names} == {}


@pytest.mark.slow
def test_environment_variables_are_known_to_ray():
    raylet = (RAY_DIRECTORY / "core/src/ray/raylet/raylet").read_bytes()
    packages = ("_private", "_common", "air", "train", "tune")
    source = "".join(path.read_text() for name in packages for path in (RAY_DIRECTORY / name).rglob("*.py"))
    for name in (
        *ray_compat.PRIVATE_CLUSTER_ENVIRONMENT,
        *ray_compat.PRESTART_ENVIRONMENT,
        ray_compat.PRELOAD_VARIABLE,
    ):
        if name.isupper():
            assert name in source, name
        else:
            assert name.encode() + b"\0" in raylet, name


def test_parse_flags_splits_at_first_equals_sign():
    assert ray_compat.parse_flags(["raylet", "--a=b=c", "--flag", "d=e"]) == {"--a": "b=c"}


def test_set_last_result_sets_last_result_of_stub_trial():
    trial = Trial("Trainable", stub=True)
    ray_compat.set_last_result(trial, {"loss": 0.5})
    assert trial.last_result["loss"] == 0.5


@pytest.mark.slow
def test_get_trial_storage_returns_none_outside_tuner(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))
    assert ray_compat.get_trial_storage(tune.Trainable()) is None
    assert ray_compat.get_restore_path(str(tmp_path)) == ""


@pytest.fixture(scope="module")
def cluster():
    with open_cluster("local", WorkerPrestartConfig(1, None, 0)) as cluster:
        cluster.started.result()
        yield cluster


@pytest.fixture(scope="module")
def processes(cluster):
    """The processes that Ray started for this cluster."""
    children = psutil.Process().children()
    return [child for child in children if f"{cluster.temp_directory}/" in " ".join(child.cmdline())]


@pytest.fixture(scope="module")
def raylet(processes):
    return next(process for process in processes if process.name() == "raylet")


@pytest.fixture(scope="module")
def tuned(cluster, tmp_path_factory):
    """A Tune trial that saves a checkpoint, fails and is restored, and what its callback saw."""
    observed = SimpleNamespace()

    class FailingTrainable(tune.Trainable):
        restore_path = None

        def get_pid(self):
            return os.getpid()

        def step(self):
            if self.restore_path:
                file_system, directory = ray_compat.get_trial_storage(self)
                environment = ray.get_runtime_context().runtime_env.get("env_vars", {})
                return {
                    "done": True,
                    "restore_path": self.restore_path,
                    "storage": (file_system.type_name, directory),
                    "variables": list(environment),
                }
            if self.iteration:
                raise ValueError("injected error")
            ray_compat.skip_checkpoint_indices(self, 6)
            return {"should_checkpoint": True}

        def save_checkpoint(self, directory):
            Path(directory, "value").write_text("saved")

        def load_checkpoint(self, directory):
            assert Path(directory, "value").read_text() == "replaced"

        def restore(self, restore_point):
            self.restore_path = ray_compat.get_restore_path(restore_point)
            super().restore(ray_compat.replace_restore_point(restore_point, tune.Checkpoint(replacement), 40))

    class RecordingCallback(tune.Callback):
        def on_trial_start(self, iteration, trials, trial, **info):
            if not vars(observed):
                observed.actor_pid = ray.get(ray_compat.get_actor(trial).get_pid.remote())
                observed.initial_error = ray_compat.get_trial_error(trial)
                observed.staging_directory = ray_compat.get_staging_directory(trial)

        def on_trial_result(self, iteration, trials, trial, result, **info):
            vars(observed).setdefault("result_pid", result["pid"])

        def on_trial_recover(self, iteration, trials, trial, **info):
            observed.error = ray_compat.get_trial_error(trial)

    replacement = str(tmp_path_factory.mktemp("replacement"))
    Path(replacement, "value").write_text("replaced")
    run_config = tune.RunConfig(
        name="contract",
        storage_path=str(tmp_path_factory.mktemp("tune")),
        failure_config=tune.FailureConfig(max_failures=1),
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        callbacks=[RecordingCallback()],
        verbose=0,
    )
    with ray_compat.restrict_actor_environment(is_private_cluster=True):
        (observed.result,) = tune.Tuner(FailingTrainable, run_config=run_config).fit()
    return observed


@pytest.mark.slow
class TestPrivateCluster:
    def test_init_private_cluster_sets_cpu_count_and_temp_directory(self, cluster):
        assert ray.cluster_resources()["CPU"] == count_usable_cores()
        assert (cluster.temp_directory / "session_latest/logs").is_dir()

    def test_patch_cluster_start_starts_only_required_processes_through_hook(self, processes):
        assert sorted(process.name() for process in processes) == ["gcs_server", "raylet"]
        (group,) = {os.getpgid(process.pid) for process in processes}
        assert group != os.getpgrp()

    def test_private_cluster_listens_only_on_loopback(self, processes):
        addresses = {connection.laddr.ip for process in processes for connection in process.net_connections("inet")}
        assert addresses
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    def test_set_prestart_count_rewrites_raylet_command(self, raylet):
        command = raylet.cmdline()
        assert ray_compat.parse_flags(command)[ray_compat.PRESTART_FLAG] == "1"
        changed = ray_compat.set_prestart_count(command, lambda resources: int(resources["CPU"]) + 5)
        assert set(changed) - set(command) == {f"{ray_compat.PRESTART_FLAG}={count_usable_cores() + 5}"}
        assert ray_compat.set_prestart_count(["gcs_server", "--port=1"], len) == ["gcs_server", "--port=1"]

    def test_parse_flags_finds_what_discovery_reads(self, cluster, raylet):
        flags = ray_compat.parse_flags(raylet.cmdline())
        assert flags["--temp_dir"] == str(cluster.temp_directory)
        assert flags["--gcs-address"] == ray.get_runtime_context().gcs_address

    def test_worker_preloads_modules_and_keeps_driver_niceness(self, cluster):
        inspect = ray.remote(lambda: ("tune_harness.engine.preload" in sys.modules, os.nice(0)))
        assert ray.get(inspect.remote()) == (True, os.nice(0))

    def test_get_actor_returns_actor_of_trial(self, tuned):
        assert tuned.actor_pid == tuned.result_pid

    def test_get_trial_error_returns_exception_of_failed_trial(self, tuned):
        assert tuned.initial_error is None
        assert isinstance(tuned.error, ray.exceptions.RayTaskError)
        assert repr(tuned.error.cause) == "ValueError('injected error')"

    def test_get_staging_directory_contains_only_this_experiment(self, cluster, tuned):
        assert tuned.staging_directory.is_relative_to(cluster.temp_directory)
        assert tuned.staging_directory.name == "contract"
        assert tuned.staging_directory.is_dir()

    def test_get_trial_storage_returns_checkpoint_directory(self, tuned):
        assert tuple(tuned.result.metrics["storage"]) == ("local", tuned.result.path)

    def test_skip_checkpoint_indices_sets_path_that_get_restore_path_returns(self, tuned):
        assert tuned.result.metrics["restore_path"] == f"{tuned.result.path}/checkpoint_000007"

    def test_replace_restore_point_sets_checkpoint_and_iteration(self, tuned):
        assert tuned.result.error is None
        assert tuned.result.metrics["training_iteration"] == 41

    def test_restrict_actor_environment_passes_no_variable_on_private_cluster(self, tuned):
        assert tuned.result.metrics["variables"] == []

    def test_restrict_actor_environment_omits_aws_credentials(self, cluster, monkeypatch):
        from ray.tune.execution.class_cache import _ActorClassCache

        def list_actor_variables():
            return set(_ActorClassCache().get(tune.Trainable)._default_options["runtime_env"]["env_vars"])

        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret-key")
        unrestricted = list_actor_variables()
        assert "AWS_SECRET_ACCESS_KEY" in unrestricted
        with ray_compat.restrict_actor_environment(is_private_cluster=False):
            assert list_actor_variables() == {name for name in unrestricted if not name.startswith("AWS_")}

    def test_redirect_driver_notices_captures_worker_death(self, cluster):
        lines = []
        with ray_compat.redirect_driver_notices(lines.extend):
            with pytest.raises(ray.exceptions.WorkerCrashedError):
                ray.get(ray.remote(max_retries=0)(lambda: os._exit(1)).remote())
            wait_until(lambda: any("A worker died" in line for line in lines), seconds=30)

    def test_get_autoscaler_node_resources_returns_types_that_may_start(self, cluster):
        from ray._private.worker import global_worker
        from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

        assert ray_compat.get_autoscaler_node_resources() == []
        groups = [NodeGroupConfig(name=str(count), resources={"CPU": 4 + count}, max_count=count) for count in (0, 1)]
        global_worker.gcs_client.report_cluster_config(ClusterConfig(node_group_configs=groups).SerializeToString())
        assert ray_compat.get_autoscaler_node_resources() == [{"CPU": 5}]
