"""`th.Trainable` under Tune's own Tuner, as `examples/stock_tuner.py` runs it."""

import json
import runpy
import shutil
import subprocess
import sys
from collections import defaultdict
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from pyarrow.fs import LocalFileSystem
from ray import tune

import tune_harness as th
from tests.support import ROOT, wait_until
from tune_harness.engine.cluster import open_cluster
from tune_harness.engine.tuner_adapter import TunerAdapter
from tune_harness.processes import kill_with_descendants

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/stock_tuner.py"
SPACE = {"data": "digits", "model": {"name": "mlp", "args": {"width": 16}}, "schedule": "constant", "lr": 0.05}


def read_saved_rows(trial_directory):
    return {path: json.loads((path / "result.json").read_text()) for path in Path(trial_directory).glob("checkpoint_*")}


def read_reported_rows(trial_directory):
    return [json.loads(line) for line in Path(trial_directory, "result.json").read_text().splitlines()]


def compute_expected_epochs(rows, keep_every):
    best = min(rows, key=lambda row: (-row["val_accuracy"], row["val_loss"]))
    return sorted({best["epoch"], rows[-1]["epoch"], *range(keep_every, rows[-1]["epoch"] + 1, keep_every)})


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture(autouse=True)
def _logs_outside_home(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path / "logs"))


@pytest.fixture
def trainable_stub(tmp_path):
    """What an adapter uses of a trainable that runs under a Tuner."""
    storage = SimpleNamespace(
        storage_filesystem=LocalFileSystem(), trial_fs_path=str(tmp_path), current_checkpoint_index=-1
    )
    return SimpleNamespace(_storage=storage, trial_id="0000", trial_resources=None)


class TestTuner:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _cluster(cls):
        with open_cluster("local") as cluster:
            cluster.started.result()
            yield

    def test_asha_prunes_trials_and_keeps_latest_best_and_periodic_checkpoints(self, example, tmp_path, monkeypatch):
        # Good rates first, so that the poor ones meet a rung that they fall below.
        monkeypatch.setitem(example["SPACE"], "lr", tune.grid_search([0.1, 1e-5]))
        results = example["search"]("asha", tmp_path)
        assert not results.errors
        assert {8} < {result.metrics["epoch"] for result in results}
        for result in results:
            kept = sorted(row["epoch"] for row in read_saved_rows(result.path).values())
            assert kept == compute_expected_epochs(read_reported_rows(result.path), keep_every=4)
        weights = example["describe_best_result"](results).split(": ")[1]
        assert "head.weight" in torch.load(weights, weights_only=True)

    @pytest.mark.parametrize("scheduler", ["pbt", "pbt-sync"])
    def test_pbt_clones_existing_checkpoints_and_rotates_the_rest(self, example, tmp_path, scheduler):
        results = example["search"](scheduler, tmp_path)
        assert not results.errors
        rates = defaultdict(set)
        for result in results:
            assert result.metrics["epoch"] == 8
            epochs = {path: row["epoch"] for path, row in read_saved_rows(result.path).items()}
            pinned = {path for path in epochs if (path / "pinned").exists()}
            # Other trials clone only at the perturbation interval. The rest are epoch 4, the best and the latest.
            assert {epochs[path] for path in pinned} <= {2, 4, 6, 8}
            assert len(epochs.keys() - pinned) <= 3
            assert len(set(epochs.values())) <= 5
            for row in read_reported_rows(result.path):
                assert row["lr"] == [row["config"]["lr"]] * 2
                rates[result.path].add(row["config"]["lr"])
        assert max(map(len, rates.values())) > 1

    def test_pbt_trial_replaced_during_save_completes(self, example, tmp_path):
        replaced = tmp_path / "replaced"

        class SlowSavingTrainable(th.Trainable):
            def step(self):
                result = super().step()
                if result["epoch"] == 2 and self.config["lr"] == 0.1:
                    wait_until((tmp_path / "saving").exists)
                return result

            def save_checkpoint(self, directory):
                if self.iteration == 2 and self.config["lr"] == 1e-4:
                    (tmp_path / "saving").touch()
                    wait_until(replaced.exists)
                super().save_checkpoint(directory)

        def record_exploration(config):
            replaced.touch()
            return config

        scheduler = example["PatchedPopulationBasedTraining"](
            "epoch", perturbation_interval=2, custom_explore_fn=record_exploration, synch=True
        )
        results = tune.Tuner(
            SlowSavingTrainable,
            param_space=SPACE | {"epochs": 4, "lr": tune.grid_search([0.1, 1e-4])},
            tune_config=tune.TuneConfig(metric="val_accuracy", mode="max", scheduler=scheduler, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
        ).fit()
        assert [result.metrics["epoch"] for result in results] == [4, 4]


def test_trainable_applies_mutated_learning_rate_after_restore(tmp_path):
    # One step in an epoch, so the distance is proportional to the rate, whatever the momentum.
    space = SPACE | {"batch_size": 2000, "precision": "fp32"}

    def save_head_weights(trainable, name):
        trainable.save(str(tmp_path / name))
        return torch.load(tmp_path / name / "weights.pt", weights_only=True)["head.weight"]

    trainable = th.Trainable(space)
    trainable.train()
    start = save_head_weights(trainable, "source")
    updates = []
    for rate in (0.1, 0.3):
        trainable.reset(space | {"lr": rate})
        trainable.restore(str(tmp_path / "source"))
        assert trainable.train()["epoch"] == 2
        updates.append(save_head_weights(trainable, str(rate)) - start)
    assert updates[0].abs().max() > 1e-3
    torch.testing.assert_close(updates[1], 3 * updates[0])


def test_trainable_reports_nan_after_divergence():
    result = th.Trainable(SPACE | {"lr": 1e30}).train()
    assert result["done"] and result["diverged"] and result["val_accuracy"] != result["val_accuracy"]


def test_trainable_with_train_on_val_reports_no_validation_metric():
    joined = {"data": {"source": "digits", "train_on_val": True}, "search": {"metric": "train_loss"}}
    result = th.Trainable(SPACE | joined).train()
    assert [key for key in result if key.startswith(("val_", "train_"))] == ["train_loss"]


def test_adapter_deletes_incomplete_checkpoint_only_at_first_step(tmp_path, trainable_stub):
    (unfinished := tmp_path / "checkpoint_000000").mkdir()
    trial = TunerAdapter(trainable_stub, SPACE, None)
    assert unfinished.exists()
    trial.step()
    assert not unfinished.exists()


@pytest.mark.parametrize("saves", [1, 2])
def test_rotation_keeps_every_checkpoint_of_paused_epoch(tmp_path, trainable_stub, saves):
    """A synchronous scheduler asks for a second save while the pause's is under way, and has others clone that one."""
    directories = (tmp_path / f"checkpoint_{index:06d}" for index in count())

    def save(trial):
        (directory := next(directories)).mkdir()
        trial.save_checkpoint(str(directory))
        trial.rotate_checkpoints(str(directory))
        return tune.Checkpoint(str(directory))

    paused, resumed = (TunerAdapter(trainable_stub, SPACE | {"epochs": 4}, None) for _ in range(2))
    paused.step()
    at_pause = [save(paused) for _ in range(saves)]
    resumed.load_checkpoint(resumed.resolve_restore_point(SimpleNamespace(checkpoint=at_pause[0])).checkpoint.path)
    for _ in range(3):
        resumed.step()
        save(resumed)
    assert sorted(row["epoch"] for row in read_saved_rows(tmp_path).values()) == [1] * saves + [4]


RESTORE_PROGRAM = f"""
import runpy, sys
from pathlib import Path
from ray.tune.execution.tune_controller import TuneController
from tune_harness.engine.cluster import open_cluster

def save_early_snapshot(controller, snapshot=TuneController.checkpoint, **_):
    if all(trial.run_metadata.last_result.get("epoch", 0) < 5 for trial in controller.get_trials()):
        snapshot(controller, force=True, wait=True)

# Tune's snapshot lags by seconds. Here it is frozen, so the kill cannot corrupt it: Tune would then start again.
if "freeze-snapshot" in sys.argv:
    TuneController.checkpoint = save_early_snapshot
example = runpy.run_path({str(EXAMPLE)!r})
example["SPACE"].update({SPACE!r}, epochs=24, checkpoints={{"keep_every": 10}})
example["search"].__globals__["make_scheduler"] = lambda name: None
with open_cluster("local") as cluster:
    cluster.started.result()
    assert not example["search"]("plain", Path(sys.argv[1])).errors
"""


def test_tuner_restores_from_snapshot_that_names_rotated_checkpoint(example, tmp_path):
    command = [sys.executable, "-c", RESTORE_PROGRAM, str(tmp_path)]
    experiment = tmp_path / "plain"
    driver = subprocess.Popen([*command, "freeze-snapshot"])
    try:
        wait_until(lambda: list(experiment.glob("*/checkpoint_00001[2-9]/complete")))
    finally:
        assert kill_with_descendants(psutil.Process(driver.pid))
        driver.wait()
    newest = max(experiment.glob("*/checkpoint_*/complete"), key=lambda marker: marker.parent.name).parent
    assert not list(newest.parent.glob("checkpoint_00000[0-3]"))
    # Tune copies a checkpoint file by file.
    incomplete = shutil.copytree(
        newest, newest.with_name("checkpoint_000090"), ignore=shutil.ignore_patterns("complete")
    )
    (incomplete / "weights.pt").write_bytes(b"")

    subprocess.run(command, check=True)
    # All four trials have this config.
    baseline = th.Trainable(example["SPACE"] | SPACE | {"epochs": 24})
    expected_rows = [baseline.train() for _ in range(24)]
    trials = [directory for directory in experiment.iterdir() if (directory / "params.json").exists()]
    assert len(trials) == 4 and not incomplete.exists()
    for directory in trials:
        saved = read_saved_rows(directory)
        for row in saved.values():
            assert row["val_loss"] == expected_rows[row["epoch"] - 1]["val_loss"]
        assert set(compute_expected_epochs(expected_rows, keep_every=10)) <= {row["epoch"] for row in saved.values()}
        assert len([path for path in saved if not (path / "pinned").exists()]) <= 4
