import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn

from tune_harness.models import BUILT_IN, conv4, convnet
from tune_harness.models.builtin import CLASSIFIERS


@pytest.mark.parametrize("name", CLASSIFIERS)
@settings(max_examples=10)
@given(st.integers(1, 5), st.integers(1, 100), st.integers(1, 100))
@example(3, 224, 224)
@example(1, 1, 1)
@example(2, 1, 223)
def test_classifier_trains_all_parameters_at_any_size(name, channels, height, width):
    model = BUILT_IN[name](7, channels, (height, width), width=16).to(memory_format=torch.channels_last)
    logits = model(torch.randn(2, channels, height, width).contiguous(memory_format=torch.channels_last))
    logits.sum().backward()
    assert logits.shape == (2, 7)
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert model(torch.randn(2, channels, 5, 9)).shape == (2, 7)


@pytest.mark.parametrize("name", ["mlp", "convnet", "resnet"])
def test_classifier_cost_is_bounded_on_large_images(name):
    def count_multiplications(side):
        model, counts = BUILT_IN[name](10, 3, side), []
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.register_forward_hook(lambda layer, _, out: counts.append(out.numel() * layer.weight[0].numel()))
        model(torch.zeros(2, 3, side, side))
        return sum(counts)

    assert count_multiplications(224) < 7 * count_multiplications(32)


@pytest.mark.parametrize(("side", "width", "features"), [(28, 64, 64), (84, 32, 800)])
def test_conv4_feature_counts_match_paper(side, width, features):
    assert conv4(5, 1, side, width).head.in_features == features


@pytest.mark.slow
def test_convnet_learns_digits():
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 6 - 0.8, torch.tensor(digits.target)
    held_out, train = torch.randperm(1797).split([517, 1280])
    model = convnet(10, 1, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for step, batch in enumerate(train.split(64) * 4):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 80)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    assert (model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean() > 0.97
