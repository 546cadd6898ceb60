import json
from itertools import pairwise

import pytest
import torch
from torch import nn

from tune_harness.training import checkpoint
from tune_harness.training.norm_history import MAX_EPOCH_COUNT, EpochNorms, NormHistory, read_norm_history


def create_files(norms):
    return checkpoint.serialize_checkpoint({}, {"norms": norms})


@pytest.mark.parametrize("epoch_count", [0, 1, 62, 63, 64, 127, 500])
def test_norm_history_is_bounded_and_evenly_spaced(epoch_count):
    model = nn.Linear(1, 1)
    model.weight.grad = torch.tensor([[-2.0]])
    history = NormHistory()
    for epoch in range(1, epoch_count + 1):
        nn.init.constant_(model.bias, epoch)
        history.record(epoch, model)
    entries = read_norm_history(create_files(history.state_dict()))
    epochs = [entry.epoch for entry in entries]
    assert min(epoch_count, MAX_EPOCH_COUNT // 2) <= len(epochs) <= MAX_EPOCH_COUNT
    assert epochs == [] or (epochs[0], epochs[-1]) == (1, epoch_count)
    assert len({second - first for first, second in pairwise(epochs[1:-1])}) <= 1
    assert [entry.weights["bias"] for entry in entries] == epochs
    assert all(entry.gradients == {"weight": 2} for entry in entries)


def test_read_norm_history_reads_format_1():
    norms = json.dumps(
        [{"weights": {"bias": 1.0}, "gradients": {}}, {"weights": {"bias": 2.0}, "gradients": {"bias": 3}}]
    )
    expected = [EpochNorms(1, {"bias": 1}, {}), EpochNorms(2, {"bias": 2}, {"bias": 3})]
    assert read_norm_history(create_files(norms)) == expected
