import random
import time

import pytest
import torch
from torch import nn

from tune_harness.trial.measurement import measure_model
from tune_harness.weights import trace_calls


class SleepingModel(nn.Module):
    def __init__(self, min_batch_size=1):
        super().__init__()
        self.linear = nn.Linear(3, 4)
        self.min_batch_size = min_batch_size
        self.call_count = 0
        self.calls = []

    def forward(self, inputs):
        assert len(inputs) >= self.min_batch_size
        self.call_count += 1
        self.calls.append((len(inputs), self.training, torch.is_grad_enabled()))
        time.sleep(0.002)
        return self.linear(inputs) + torch.rand(1, device=inputs.device) * random.random()


@pytest.mark.parametrize("min_batch_size", [1, 2])
def test_measure_model_times_inference_without_side_effects(device, min_batch_size):
    model = SleepingModel(min_batch_size).to(device)
    calls = trace_calls(model, lambda: model(torch.zeros(8, 3, device=device)))
    model.train().calls.clear()
    expected_state = model.call_count, True, random.getstate(), torch.get_rng_state().tolist()
    measurements = measure_model(model, calls, device)
    assert measurements["parameter_count"] == 3 * 4 + 4
    assert 2 <= measurements["latency_ms"] < 500
    assert set(model.calls) == {(min_batch_size, False, False)}
    assert (model.call_count, model.training, random.getstate(), torch.get_rng_state().tolist()) == expected_state


def test_measure_model_omits_latency_without_traced_calls(device):
    assert measure_model(nn.Linear(3, 4), [], device) == {"parameter_count": 16}
