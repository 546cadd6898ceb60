import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tune_harness.training.pooling import pool_before_relu, unpool_gradients

SIDES = st.integers(3, 9)


@given(
    shape=st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 40]), SIDES, SIDES),
    window=st.sampled_from([2, 3, (1, 2)]),
    options=st.sampled_from([{}, {}, {"stride": 1}, {"ceil_mode": True}]),
    layouts=st.tuples(*[st.sampled_from([torch.contiguous_format, torch.channels_last])] * 2),
)
def test_unpool_gradients_equals_pytorch_with_ties(shape, window, options, layouts):
    reference = nn.MaxPool2d(window, **options)
    optimized = copy.deepcopy(reference)
    unpool_gradients(optimized)
    images = torch.randint(3, shape).to(torch.bfloat16, memory_format=layouts[0]).requires_grad_()
    expected, actual = reference(images), optimized(images)
    assert (type(actual.grad_fn) is type(expected.grad_fn)) == bool(options)
    upstream = torch.randn_like(expected).contiguous(memory_format=layouts[1])
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(pooled, images, upstream)[0] for pooled in (actual, expected)))


def run_layers_with_dropout(block, images):
    for layer in block:
        images = layer(images)
        if isinstance(layer, nn.ReLU):
            images = nn.functional.dropout(images, 0.5)
    return images


def run_with_hook(block, images):
    activations = []
    block[1].register_forward_hook(lambda layer, inputs, output: activations.append(output))
    return block(images).sum() + activations[0].sum()


def run_with_shortcut(block, images):
    features = block[0](images)
    tail = block[1:]
    if "forward" in vars(block):
        pool_before_relu(tail)
    return tail(features).sum() + features.sum()


@pytest.mark.parametrize("is_inplace", [False, True])
@pytest.mark.parametrize(
    "run",
    [
        lambda block, images: block(images),
        lambda block, images: block[:2](images),
        lambda block, images: copy.deepcopy(block).double()(images.double()),
        run_layers_with_dropout,
        run_with_hook,
        run_with_shortcut,
    ],
)
def test_pool_before_relu_is_exact_for_any_use_of_block(run, is_inplace):
    reference = nn.Sequential(nn.Conv2d(1, 3, 1), nn.ReLU(is_inplace), nn.MaxPool2d(3, 2, 1))
    optimized = copy.deepcopy(reference)
    pool_before_relu(optimized)
    results = []
    for block in (reference, optimized):
        torch.manual_seed(0)
        images = torch.randint(-2, 3, (2, 1, 7, 7)).float().requires_grad_()
        output = run(block, images)
        results.append((output, torch.autograd.grad(output.sum(), images)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_pool_before_relu_applies_relu_last():
    block = nn.Sequential(nn.Conv2d(1, 3, 1), nn.ReLU(), nn.MaxPool2d(2))
    pool_before_relu(block)
    assert block(torch.ones(1, 1, 4, 4)).grad_fn.name().startswith("Relu")
