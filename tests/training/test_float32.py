import json
import subprocess
import sys

import pytest
import torch

from tune_harness.training.float32 import force_float32

# The flags are process-wide, and PyTorch cannot reset all of them, so each case runs in a forked process.
SCRIPT = """
import json, os, sys
from operator import attrgetter
import torch
from tune_harness.training.float32 import force_float32

SETTINGS = [f"{name}.fp32_precision" for name in "cudnn.conv cudnn.rnn cuda.matmul mkldnn.conv mkldnn.matmul".split()]

def read_flags():
    flags = {}
    for name in [*SETTINGS, "fp32_precision", "cudnn.allow_tf32", "cuda.matmul.allow_tf32", "cudnn.benchmark"]:
        try:
            flags[name] = attrgetter(name)(torch.backends)
        except RuntimeError:
            flags[name] = "unreadable"
    return flags

for statement in json.loads(sys.argv[1]):
    for is_used in (False, True):
        if os.fork():
            os.wait()
            continue
        exec(statement)
        inside = None
        if is_used:
            with force_float32(torch.device("cpu")):
                inside = [read_flags()[name] for name in SETTINGS]
        after = read_flags()
        torch.backends.fp32_precision = "ieee"
        print(json.dumps({"inside": inside, "after": after, "inherited": read_flags()}), flush=True)
        os._exit(0)
"""
STATEMENTS = [
    "pass",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'bf16'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.mkldnn.conv.fp32_precision = 'bf16'",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True",
    "torch.backends.cudnn.allow_tf32 = False",
]


@pytest.mark.slow
def test_force_float32_overrides_and_restores_flags():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, json.dumps(STATEMENTS)], text=True)
    results = [json.loads(line) for line in output.splitlines()]
    for statement, expected, actual in zip(STATEMENTS, results[::2], results[1::2], strict=True):
        assert actual == expected | {"inside": ["ieee"] * 5}, statement


def test_force_float32_disables_autocast():
    with torch.autocast("cpu"), force_float32(torch.device("cpu")):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["allow_tf32", "fp32_precision"])
def test_force_float32_computes_without_tf32(monkeypatch, flag):
    if flag == "allow_tf32":
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    else:
        monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    images = torch.randn(32, 64, 16, 16, device="cuda")
    matrix = images.view(512, -1)
    with force_float32(images.device):
        for function, operand in ((torch.conv2d, images), (torch.nn.functional.linear, matrix)):
            weight = operand[..., :3, :3] if operand.ndim == 4 else operand.flip(1)
            expected = function(operand.double(), weight.double())
            assert (function(operand, weight) - expected).norm() < 2e-5 * expected.norm()
