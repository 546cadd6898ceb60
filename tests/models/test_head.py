import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from tune_harness.errors import InputError
from tune_harness.models import assign_parameter_groups, find_head, get_logits

FEATURES = torch.linspace(-1, 1, 12).reshape(3, 4)


class Net(nn.Module):
    """Defines its head first, and an auxiliary one last."""

    def __init__(self, forward):
        super().__init__()
        self.out, self.body, self.more, self.aux = nn.Linear(4, 2), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.norm, self.last_norm = nn.BatchNorm1d(4), nn.LayerNorm(2)
        self.temperature, self.position = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(1, 4))
        self.prototypes, self.offset = nn.Parameter(torch.ones(2, 4)), nn.Parameter(torch.ones(2))
        self.run = forward

    def forward(self, x):
        return self.run(self, self.norm(self.body(x)))


OUT = {"out.weight", "out.bias"}


@pytest.mark.parametrize(
    ("forward", "head"),
    [
        (lambda m, h: m.out(h), OUT),
        (lambda m, h: m.last_norm(m.out(h)) / m.temperature, OUT),
        (lambda m, h: m.out(h + m.position), OUT),
        (lambda m, h: (m.out(h), m.aux(m.more(h)))[0], OUT),
        (lambda m, h: m.out(m.more(h)).logsumexp(1).mean() + m.aux(h).mean(), OUT),
        (lambda m, h: m.out(h).mean() + sum(p.square().sum() for p in m.parameters()), OUT),
        (lambda m, h: m.out(h.detach()), OUT),
        (lambda m, h: m.out(h) + m.aux(h), OUT | {"aux.weight", "aux.bias"}),
        (lambda m, h: h @ nn.functional.normalize(m.prototypes).T + m.offset, {"prototypes", "offset"}),
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_find_head_returns_last_layer_of_result(forward, head, autocast):
    model = Net(forward)
    with torch.autocast("cpu", enabled=autocast):
        assert find_head(model, lambda: model(FEATURES)) == head


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_find_head_includes_parametrizations(wrap):
    model = nn.Sequential(nn.Linear(4, 4), wrap(nn.Linear(4, 2)))
    assert find_head(model, lambda: model(FEATURES)) == {f"1.{name}" for name, _ in model[1].named_parameters()}


def test_find_head_supports_compiled_model():
    model = torch.compile(Net(lambda m, h: m.out(h)), backend="aot_eager")
    assert find_head(model, lambda: model(FEATURES)) == {"_orig_mod.out.weight", "_orig_mod.out.bias"}


def test_find_head_uses_listed_name_of_tied_weight():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    assert find_head(model, lambda: model(torch.tensor([[0, 1]]))) == {"0.weight", "2.bias"}


def test_find_head_preserves_frozen_model():
    model = Net(lambda m, h: m.out(nn.functional.dropout(h))).requires_grad_(False)
    model.more.eval()
    before, rng = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad():
        assert find_head(model, lambda: model.train()(FEATURES)) == OUT
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [layer.training for layer in model.modules()] == [layer.training for layer in before.modules()]
    assert not any(parameter.requires_grad or parameter.grad is not None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), rng)


@pytest.mark.parametrize(
    "output",
    [
        FEATURES,
        (FEATURES, None),
        [(FEATURES, 1)],
        {"loss": -FEATURES, "logits": FEATURES},
        {"scores": FEATURES},
        SimpleNamespace(logits=FEATURES),
    ],
)
def test_get_logits_unwraps_output(output):
    assert get_logits(output) is FEATURES


@pytest.mark.parametrize("output", [None, (), {"a": FEATURES, "b": FEATURES}])
def test_get_logits_refuses_ambiguous_output(output):
    with pytest.raises(InputError, match="output must be"):
        get_logits(output)


LAYERS = nn.ModuleDict({"conv1": nn.Linear(1, 1), "fc": nn.Linear(1, 1)})
FC = frozenset({"fc.weight", "fc.bias"})


def test_groups_keep_order_and_use_first_matching_pattern():
    by_role = assign_parameter_groups(LAYERS, ["head", "body"], FC)
    assert list(by_role.items()) == [("head", ["fc.weight", "fc.bias"]), ("body", ["conv1.weight", "conv1.bias"])]
    by_pattern = assign_parameter_groups(LAYERS, {"b": "*.bias", "a": "*"}, FC)
    assert list(by_pattern.items()) == [("b", ["conv1.bias", "fc.bias"]), ("a", ["conv1.weight", "fc.weight"])]


def test_groups_of_single_layer_have_empty_body():
    model = nn.Linear(4, 2)
    head = find_head(model, lambda: model(FEATURES))
    assert assign_parameter_groups(model, ["body", "head"], head) == {"body": [], "head": ["weight", "bias"]}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (["body", "haed"], "Did you mean 'head'"),
        (["head"], "'conv1.weight' and 1 more are in no group"),
        (["body", "head", "head"], "twice"),
        ({"stem": "conv.*", "rest": "*"}, r"groups.stem: .* Did you mean 'conv1\.\*'"),
        ({"rest": "*", "stem": "conv1.*"}, "groups.stem: .*earlier groups"),
        ({"stem": "conv1.*"}, "'fc.weight' and 1 more are in no group"),
    ],
)
def test_groups_error_names_invalid_group(groups, message):
    with pytest.raises(InputError, match=message):
        assign_parameter_groups(LAYERS, groups, FC)
