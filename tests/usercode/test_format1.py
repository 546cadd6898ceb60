"""Fingerprints that format 1 experiments have stored. The expected values come from the release that wrote them."""

import sys

import pytest

from tune_harness.models import resolve_model
from tune_harness.space.model import ModelSpec
from tune_harness.usercode import Code

MODEL = """import h
from torch import nn
class Net(nn.Sequential):
    def __init__(self, num_classes): super().__init__(nn.Flatten(), nn.Linear(64, num_classes))
"""


def test_file_fingerprints_match_format1(cache, write_project):
    write_project({"p/m.py": MODEL, "p/h.py": "A=1\n"})
    source = resolve_model(ModelSpec(name="p/m.py:Net"), cache, format_version=1)
    assert source.fingerprint == "157ab57ec2b0c0b6a6ae6fe3dcece807"
    assert source.code_fingerprint == "7e89a257fc6001469e4edab720159228"


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="the fingerprint of an object holds its bytecode")
def test_object_fingerprint_matches_format1_after_module_moves(cache):
    scope = {"__name__": "__main__"}
    exec("from tune_harness.tasks import ArrayData, EpochSeeds\ndef make(): return ArrayData, EpochSeeds", scope)
    assert Code.locate(scope["make"], cache).fingerprint == "fb99b46d2d81d0cd73cf22bf9ea700cc"
