import re

import pytest
import torch

from tune_harness.api.dry_run import run_dry_run
from tune_harness.api.options import Options
from tune_harness.errors import InputError
from tune_harness.space import Space

pytestmark = pytest.mark.slow

MLP = {"data": "digits", "model": {"name": "mlp", "args": {"depth": 1, "width": 512}}, "epochs": 6}


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # It would change this process's threads and allocator for all later tests.
    monkeypatch.setattr("tune_harness.api.cost_estimate.set_thread_count", lambda threads: None)
    yield lambda space: "\n".join(run_dry_run(Space.load(space), Options(gpus_per_trial=0)))
    assert not list(tmp_path.iterdir())


def test_dry_run_shows_data_groups_configs_and_disk_usage(dry_run):
    output = dry_run(MLP | {"lr": {"grid": [0.01, 0.02]}, "checkpoints": {"keep_trials": "all"}})
    body, head = 65 * 512, 513 * 10
    assert "1,257 to train, 270 to validate, 270 to test, 10 classes, shape 1x8x8" in output
    assert "Classes: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9" in output
    assert f"body {body:,}, head {head:,}" in output
    assert sorted(re.findall(r"lr=(\S+)", output)) == ["0.01", "0.02"]
    assert float(re.search(r"about (\S+)s an epoch", output)[1]) > 0
    # The weights and their momentum, in the latest and the best checkpoint of two trials.
    megabytes = 2 * 4 * (body + head) / 1e6
    sizes = [float(size) for size in re.findall(r"(\S+) MB", output)]
    assert sizes == pytest.approx([megabytes, 4 * megabytes], abs=0.1)


def test_dry_run_handles_single_step_epoch_and_divergence(dry_run):
    assert "Time:" in dry_run(MLP | {"batch_size": 5000, "epochs": 1})
    assert "diverges" in dry_run(MLP | {"lr": 1e20})


def test_dry_run_reports_failure_on_full_batch(dry_run):
    class SmallBatchModel(torch.nn.Linear):
        def forward(self, images):
            assert len(images) < 100, "too many images"
            return super().forward(images.flatten(1))

    with pytest.raises(InputError, match="failed to train: AssertionError: too many images"):
        dry_run({"data": "digits", "model": lambda: SmallBatchModel(64, 10), "groups": {"all": "*"}})
