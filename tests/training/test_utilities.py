import math

import h5py
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tune_harness import training
from tune_harness.space import Space
from tune_harness.training.schedules import schedule_by_step


def create_config(**values):
    return Space.load({"data": "digits", "lr": [0.1, 0.4], **values}).base


@given(st.integers(1, 20), st.integers(1, 9), st.sampled_from(["step", "epoch"]), st.data())
def test_schedules_match_formula(epochs, steps, per, data):
    warmup = data.draw(st.integers(0, epochs))
    milestones = data.draw(st.lists(st.integers(0, epochs - 1), min_size=1, max_size=3))
    gammas = [0.1, 0.5, 0.3][: len(milestones)]
    scale = steps if per == "step" else 1
    decays = {
        "constant": lambda t: 1,
        "cosine": lambda t: 0.5 * (1 + math.cos(math.pi * t / (epochs * scale))),
        "multistep": lambda t: math.prod(g for m, g in zip(milestones, gammas, strict=True) if m * scale <= t),
    }
    for name, decay in decays.items():
        drops = {"milestones": milestones, "gammas": gammas} if name == "multistep" else {}
        spec = {"name": name, "warmup_epochs": warmup, "per": per, **drops}
        schedule = schedule_by_step(create_config(epochs=epochs, schedule=spec), steps)
        for step in range(epochs * steps):
            t = step if per == "step" else step // steps
            multiplier = (t + 1) / (warmup * scale) if t < warmup * scale else decay(t)
            assert schedule(step) == pytest.approx([0.1 * multiplier, 0.4 * multiplier])


def test_schedule_handles_percentages_and_fractional_warmup():
    spec = {"name": "multistep", "milestones": ["70%"], "gammas": 0.5, "warmup_epochs": "15%", "per": "epoch"}
    schedule = schedule_by_step(create_config(epochs=10, lr=1, schedule=spec), 1)
    assert [schedule(epoch)[0] for epoch in range(10)] == pytest.approx([1 / 1.5, *[1] * 6, *[0.5] * 3])


def test_multistep_schedule_equals_pytorch():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 0.2)
    reference = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.3)
    schedule = training.multistep_schedule([0.2], [2, 5], 0.3)
    for epoch in range(8):
        assert schedule(epoch) == pytest.approx(reference.get_last_lr())
        optimizer.step()
        reference.step()


@given(st.floats(0, 0.99), st.integers(2, 12))
def test_smoothed_cross_entropy_matches_formula(eps, classes):
    generator = torch.Generator().manual_seed(classes)
    logits, labels = torch.randn(7, classes, generator=generator), torch.randint(classes, (7,), generator=generator)
    target = (1 - eps) * nn.functional.one_hot(labels, classes) + eps / classes
    expected = -(target * logits.log_softmax(1)).sum(1).mean()
    assert training.smoothed_cross_entropy(logits, labels, eps).item() == pytest.approx(expected.item(), rel=1e-5)


@given(st.floats(1e-7, 100), st.floats(1e-7, 100))
def test_clip_global_norm_matches_formula(limit, size):
    parameters = [nn.Parameter(torch.zeros(shape, dtype=torch.float64)) for shape in (1, 1, 3)]
    parameters[0].grad, parameters[1].grad = torch.tensor([[0.6], [-0.8]], dtype=torch.float64) * size
    assert training.clip_global_norm(parameters, limit).item() == pytest.approx(size)
    factor = limit / max(size, limit)
    actual = [parameter.grad.item() for parameter in parameters[:2]]
    assert actual == pytest.approx([0.6 * size * factor, -0.8 * size * factor], rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("init", "std"),
    [
        (lambda modules: training.init_normal(modules, 0.07), lambda fan_in, fan_out: 0.07),
        (training.init_xavier, lambda fan_in, fan_out: (2 / (fan_in + fan_out)) ** 0.5),
        (training.init_kaiming, lambda fan_in, fan_out: (2 / fan_in) ** 0.5),
    ],
)
def test_init_selects_layers_by_type(init, std):
    torch.manual_seed(0)
    conv, linear, norm = (
        nn.Conv2d(40, 60, 3),
        nn.utils.parametrizations.weight_norm(nn.Linear(300, 100)),
        nn.BatchNorm2d(4),
    )
    nn.init.constant_(norm.bias, 0.5)
    init([nn.ModuleDict({"norm": conv, "conv": norm}), linear])
    assert conv.weight.std().item() == pytest.approx(std(360, 540), rel=0.03)
    assert linear.weight.std().item() == pytest.approx(std(300, 100), rel=0.03)
    assert not conv.bias.any()
    assert (norm.weight.tolist(), norm.bias.tolist()) == ([1] * 4, [0.5] * 4)


def test_topk_accuracy_counts_labels_in_top_k():
    logits, labels = torch.tensor([[3.0, 2, 1], [1, 3, 2], [1, 2, 3], [3, 2, 1]]), torch.tensor([0, 2, 0, 1])
    assert [training.topk_accuracy(logits, labels, k).item() for k in (1, 2, 3, 5)] == [0.25, 0.75, 1, 1]


def test_average_meter_accepts_means_and_sums():
    meter = training.AverageMeter()
    meter.update(torch.tensor(2.0, requires_grad=True), 3)
    meter.update_sum(10, 2)
    assert (meter.value, meter.sum, meter.count, meter.average) == (5, 16, 5, pytest.approx(3.2))
    assert not meter.sum.requires_grad
    meter.reset()
    assert (meter.sum, meter.count, meter.average) == (0, 0, 0)


def test_norms_and_parameter_counts_match_formula():
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[3.0, 4]]), "bias": torch.tensor([12.0])})
    model.bias.requires_grad_(False)
    model(torch.tensor([6.0, 8])).backward()
    weights = training.weight_norms(model)
    assert (weights.layers, weights.sum, weights.total) == ({"weight": 5, "bias": 12}, 17, 13)
    assert training.gradient_norms(model).layers == {"weight": 10}
    assert (training.count_parameters(model), training.count_parameters(model, trainable_only=True)) == (3, 2)


def test_checkpoint_functions_save_rotate_and_load(tmp_path):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(1, 9):
        model(torch.ones(2)).backward()
        optimizer.step()
        path = training.save_checkpoint(tmp_path, epoch, model, optimizer, note="mine")
        kept = training.rotate_checkpoints(tmp_path, best_epoch=min(epoch, 2), keep_every=3)
    assert kept == [2, 3, 6, 8]
    assert sorted(directory.name for directory in tmp_path.iterdir()) == [f"checkpoint_00000{n}" for n in (1, 2, 5, 7)]
    other = nn.Linear(2, 1)
    other_optimizer = torch.optim.Adam(other.parameters())
    assert training.load_checkpoint(path, other, other_optimizer) == {"epoch": 8, "note": "mine"}
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])

    training.save_hdf5(model, tmp_path / "weights.h5")
    with h5py.File(tmp_path / "weights.h5") as file:
        assert file["weight"][()].tolist() == model.weight.tolist()
