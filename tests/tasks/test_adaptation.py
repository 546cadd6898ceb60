"""MAML's inner loop against finite differences and against PyTorch's own SGD, in float64."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tune_harness.models import conv4
from tune_harness.tasks.adaptation import InnerLoop, can_vectorize, enable_batch_statistics, get_inner_learning_rates

LABELS = torch.arange(3).expand(2, 3)
NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "batch without weights": lambda: nn.BatchNorm2d(4, affine=False),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "layer": lambda: nn.LayerNorm([4, 4, 4]),
    "group": lambda: nn.GroupNorm(2, 4),
}


class Branching(nn.Module):
    def forward(self, features):
        return features * 2 if features.mean() > 0 else features


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, features):
        self.largest.copy_(features.detach().max())
        return features


def create_model(layer):
    return nn.Sequential(nn.Conv2d(1, 4, 3), layer, nn.Tanh(), nn.Flatten(), nn.Linear(64, 3)).double()


def create_loop(model, **settings):
    return InnerLoop(model, {name: 0.3 for name, _ in model.named_parameters()}, steps=2, ways=3, **settings)


def compute_query_loss(loop, support, queries):
    return cross_entropy(loop(support, LABELS, queries).flatten(0, 1), LABELS.flatten())


def assert_agrees_with_finite_differences(loop, support, queries):
    parameters = list(loop.model.parameters())
    step = 1e-6
    gradients = torch.autograd.grad(compute_query_loss(loop, support, queries), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        start = parameter.data
        direction = torch.randn_like(parameter)
        losses = []
        for distance in (step, -step):
            parameter.data = start + distance * direction
            losses.append(compute_query_loss(loop, support, queries).item())
        parameter.data = start
        slope = (losses[0] - losses[1]) / (2 * step)
        assert (gradient * direction).sum().item() == pytest.approx(slope, rel=1e-5, abs=1e-8)


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(2, 2, 3, 1, 6, 6, dtype=torch.float64)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_meta_gradient_matches_finite_differences(images, norm, vectorized):
    assert_agrees_with_finite_differences(
        create_loop(create_model(NORMS[norm]()), second_order=True, vectorized=vectorized), *images
    )


@pytest.mark.slow
def test_conv4_meta_gradient_matches_finite_differences(images):
    loop = create_loop(conv4(3, 1, 6, width=4).double(), second_order=True, vectorized=True)
    assert can_vectorize(loop, images[0, 0])
    assert_agrees_with_finite_differences(loop, *images)


@pytest.mark.parametrize("layer", [Branching, Counting])
def test_inner_loop_runs_unvectorizable_model_sequentially(images, layer):
    loop = create_loop(create_model(layer()), second_order=True)
    assert not can_vectorize(loop, images[0, 0])
    assert_agrees_with_finite_differences(loop, *images)


def test_can_vectorize_detects_wrong_gradient(images, monkeypatch):
    """If this fails after an upgrade, PyTorch has fixed its norms and `_SeparateAffine` can be removed."""
    monkeypatch.setattr("tune_harness.tasks.adaptation._SeparateAffine", nullcontext)
    assert not can_vectorize(create_loop(create_model(nn.BatchNorm2d(4)), second_order=True), images[0, 0])


@pytest.mark.parametrize("vectorized", [False, True])
def test_first_order_gradient_matches_sgd(images, vectorized):
    model = create_model(nn.BatchNorm2d(4))
    before = deepcopy(model.state_dict())
    expected = []
    for support, queries in zip(*images, strict=True):
        learner = deepcopy(model)
        optimizer = torch.optim.SGD(learner.parameters(), 0.3)
        for _ in range(2):
            cross_entropy(learner(support), LABELS[0]).backward()
            optimizer.step()
            optimizer.zero_grad()
        expected.append(torch.autograd.grad(cross_entropy(learner(queries), LABELS[0]), list(learner.parameters())))
    actual = torch.autograd.grad(
        compute_query_loss(create_loop(model, vectorized=vectorized), *images), list(model.parameters())
    )
    torch.testing.assert_close(actual, [(first + second) / 2 for first, second in zip(*expected, strict=True)])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_inner_learning_rates_apply_by_group(images):
    model = create_model(nn.BatchNorm2d(4))
    support = images[0, 0]
    assert get_inner_learning_rates(model, [0, 0.5], ["body", "head"], support) == {"4.weight": 0.5, "4.bias": 0.5}
    rates = get_inner_learning_rates(model, [0.1, 0.5], ["body", "head"], support)
    with enable_batch_statistics(model):
        adapted = InnerLoop(model, rates, steps=1, ways=3).adapt_weights(support, LABELS[0])
    cross_entropy(model(support), LABELS[0]).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(adapted[name], parameter - (0.5 if name[0] == "4" else 0.1) * parameter.grad)
