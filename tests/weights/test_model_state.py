"""Saving, restoring and verifying the state of a model."""

import io
import json
import random

import numpy as np
import pytest
import torch
from torch import nn

from tune_harness import seeds
from tune_harness.errors import InputError
from tune_harness.training.checkpoint import check_serializable
from tune_harness.weights import ModelStateCollector, restore_attributes, restore_model, trace_calls
from tune_harness.weights.model_state import get_extras

CPU = torch.device("cpu")
INPUTS = torch.linspace(-1, 1, 20).view(5, 4)


def draw_unseeded(*shape):
    return torch.from_numpy(np.random.default_rng().standard_normal(shape, dtype=np.float32))


class Stateful(nn.Module):
    """Has each kind of value that a state_dict omits. No seed reproduces them."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("buffer", draw_unseeded(4), persistent=False)
        self.register_buffer("expanded", draw_unseeded(1).expand(4), persistent=False)
        self.tensor = draw_unseeded(4)
        self.array = draw_unseeded(4).numpy()
        self.pair = (draw_unseeded(4), draw_unseeded(4))
        self.table = {"shift": draw_unseeded(4)}
        self.temperature = 1.0
        self.history = []

    def forward(self, inputs):
        if not hasattr(self, "lazy"):
            self.lazy = draw_unseeded(4)
        self.last_inputs = inputs
        if self.training:
            self.temperature *= 2
            self.training_inputs = inputs
            self.history.append(inputs)
        shift = self.buffer + self.expanded + self.tensor + torch.from_numpy(self.array) + self.lazy
        return (self.linear(inputs) + shift + self.pair[1] + self.table["shift"]) / self.temperature


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.function = function

    def forward(self, inputs):
        return self.function(self.linear(inputs))


def train_and_save(build, run=lambda model: model(INPUTS), device=CPU, step_count=1):
    """Return a model after some forward passes in training mode, and its weights as a checkpoint holds them."""
    probe = build().to(device)
    calls = trace_calls(probe, lambda: run(probe))
    seeds.seed_globals(seeds.derive_seed(7, "init"), device)
    model = build().to(device)
    collector = ModelStateCollector(model, calls)
    for _ in range(step_count):
        run(model.train())
    model.eval()
    torch.save(collector.collect_with_reference(), buffer := io.BytesIO())
    return model, torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)


def test_restore_model_restores_values_outside_state_dict():
    model, weights = train_and_save(Stateful)
    assert torch.equal(restore_model(Stateful, weights, 7, CPU)(INPUTS), model(INPUTS))


def test_restore_attributes_keeps_tensor_addresses():
    model, weights = train_and_save(Stateful)
    resumed = Stateful()
    address = resumed.buffer.data_ptr()
    resumed.load_state_dict(weights, strict=True)
    restore_attributes(resumed, weights)
    assert resumed.buffer.data_ptr() == address
    assert torch.equal(resumed.train()(INPUTS), model.train()(INPUTS))


def test_collector_exports_no_samples():
    extras = get_extras(train_and_save(Stateful)[1])
    expected = {"buffer", "expanded", "tensor", "array", "pair.1", "table.shift", "temperature", "lazy"}
    assert set(extras.exported_names) == expected
    other_probe = Stateful()
    (call,) = trace_calls(other_probe, lambda: other_probe(INPUTS * 3 + 1))
    assert {key: extras.reference[0][key] for key in call} == call
    assert len(json.dumps(extras.reference)) < 500


def test_collector_does_not_grow_with_training():
    short, long = (get_extras(train_and_save(Stateful, step_count=count)[1]).attributes for count in (1, 9))
    assert short.keys() == long.keys()


def test_restore_model_rebuilds_from_trial_seed_and_keeps_random_state():
    def build():
        shift = torch.randn(4) + random.random() + np.random.rand()
        return Apply(lambda outputs: outputs + shift)

    model, weights = train_and_save(build)
    state = seeds.get_random_state(CPU)
    without_extras = dict(weights)
    for saved in (weights, without_extras):
        assert torch.equal(restore_model(build, saved, 7, CPU)(INPUTS), model(INPUTS))
    assert seeds.get_random_state(CPU) == state


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.sigmoid, "returns .* where .* was recorded"),
        (lambda outputs: outputs.relu() * 1.05, "was recorded"),
        (lambda outputs: outputs * float("nan"), "returns nan"),
        (lambda outputs: outputs[:, :2], "other shapes"),
        (lambda outputs: outputs.view(3), "raises RuntimeError"),
    ],
)
def test_restore_model_refuses_other_outputs(function, message):
    _, weights = train_and_save(lambda: Apply(torch.relu))
    with pytest.raises(InputError, match=f"not the model that was scored.*{message}"):
        restore_model(lambda: Apply(function), weights, 7, CPU)


def test_trace_calls_keeps_seeded_noise_and_drops_unseeded_noise():
    seeded = Apply(lambda outputs: outputs + torch.randn_like(outputs))
    unseeded = Apply(lambda outputs: outputs + draw_unseeded(4))
    assert [call["is_random"] for call in trace_calls(seeded, lambda: seeded(INPUTS))] == [True]
    assert trace_calls(unseeded, lambda: unseeded(INPUTS)) == []


class TextModel(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.embedding = nn.Embedding(9, 3)
        self.scale = scale

    def score(self, batch, temperature):
        return {"scores": self.embedding(batch["tokens"]).mean(1) * batch["weights"] * self.scale / temperature}

    def forward(self, text):
        return self.embedding(torch.tensor([[len(word) for word in text.split()]]))


def test_restore_model_checks_methods_with_nested_arguments():
    batch = {"tokens": torch.tensor([[3, 8], [1, 5], [0, 2]]), "weights": torch.ones(3, 1)}
    _, weights = train_and_save(TextModel, lambda model: model.score(batch, temperature=2.0))
    restore_model(TextModel, weights, 7, CPU)
    with pytest.raises(InputError, match=r"model\.score\(\) returns"):
        restore_model(lambda: TextModel(scale=2), weights, 7, CPU)


def test_trace_calls_records_inner_call_instead_of_text():
    model = TextModel()
    calls = trace_calls(model, lambda: model("private words"))
    assert [call["module"] for call in calls] == ["embedding"]
    assert "private" not in json.dumps(calls)
    assert not {"_call_impl", "score", "forward"} & vars(model).keys()


def test_check_serializable_refuses_arbitrary_extra_state():
    class Model(nn.Module):
        def __init__(self, extra_state):
            super().__init__()
            self.extra_state = extra_state

        def get_extra_state(self):
            return self.extra_state

    check_serializable(Model({"version": 2, "means": np.ones(2)}))
    with pytest.raises(InputError, match=r"Random at '_extra_state'.*get_extra_state"):
        check_serializable(Model(random.Random(0)))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [torch.tanh, lambda outputs: outputs + torch.randn_like(outputs)])
def test_restore_model_accepts_reference_from_gpu(function):
    def build():
        model = Apply(function)
        model.register_buffer("unused", draw_unseeded(4), persistent=False)
        return model

    cuda = torch.device("cuda")
    model, weights = train_and_save(build, lambda model: model(INPUTS.cuda()), cuda)
    assert [call["device"] for call in get_extras(weights).reference] == ["cuda"]
    for device in (CPU, cuda):
        assert torch.equal(restore_model(build, weights, 7, device).unused, model.unused.to(device))
