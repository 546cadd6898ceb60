import json

import pytest
import torch

from tests.kills import assert_resumes_after_kills
from tests.support import get_status, run_cli

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MODEL_SOURCE = """
import torch
from torch import nn

class Net(nn.Linear):
    def __init__(self, num_classes, fault_type=None):
        super().__init__(64, num_classes)
        self.fault_type = fault_type

    def forward(self, images):
        if self.training and len(images) > 8:  # The probes use at most 8 samples.
            assert images.is_cuda
            if self.fault_type == "memory":
                torch.empty(2**42, device="cuda")
            if self.fault_type == "assert":
                images.flatten()[torch.tensor([2**30], device="cuda")].item()
        return super().forward(images.flatten(1))
"""


def test_gpu_search_exports_weights_for_cpu(tmp_path):
    run_cli("--space", "lr_sweep", "--trials", 8, "--out", tmp_path / "out")
    status = get_status(tmp_path / "out")
    assert all(len(trial["gpus"]) == 1 for trial in status["trials"])
    assert status["best"]["test"]["accuracy"] >= 0.97
    run_cli("export", tmp_path / "out", "--to", tmp_path / "best.pt")
    assert all(tensor.is_cpu for tensor in torch.load(tmp_path / "best.pt", weights_only=True).values())
    scored = run_cli("evaluate", tmp_path / "best.pt", "--split", "val", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(scored.stdout)["accuracy"] == status["best"]["score"]


def test_gpu_out_of_memory_and_device_assert_affect_no_other_trial(tmp_path):
    (tmp_path / "net.py").write_text(MODEL_SOURCE)
    assignment = "model.args.fault_type={grid: [none, memory, assert, neither]}"
    arguments = [
        "--space",
        "label_smoothing",
        "--model",
        "net.py:Net",
        "--set",
        assignment,
        "--trials",
        4,
        "--epochs",
        2,
    ]
    process = run_cli(*arguments, "--gpus-per-trial", 0.5, "--out", "out", cwd=tmp_path)
    trials = get_status(tmp_path / "out")["trials"]
    assert [trial["state"] for trial in trials] == ["completed", "failed", "failed", "completed"]
    assert "OutOfMemoryError" in trials[1]["error"]
    assert "gets a larger fraction" in process.stderr


def test_gpu_search_resumes_exactly_after_kill(tmp_path):
    # The MLP's kernels are deterministic, which cuDNN's convolutions are not.
    assert_resumes_after_kills(
        ["--space", "lr_sweep", "--model", "mlp", "--trials", 6, "--epochs", 40], tmp_path, kills=1
    )
