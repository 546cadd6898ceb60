import functools
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

from tune_harness.cache import Cache
from tune_harness.errors import InputError
from tune_harness.models import convnet, is_library_model, resolve_model
from tune_harness.space.model import ModelSpec
from tune_harness.weights import write_weights

HINTS = {"num_classes": 3, "in_channels": 1, "image_size": 8}


def build_model(cache, name, **args):
    return resolve_model(ModelSpec(name=name), cache).build(cache, args, HINTS)


def make_linear(num_classes, features=2, **rest):
    return nn.Linear(features, num_classes, **rest)


def test_build_passes_only_named_unbound_hints(cache):
    assert build_model(cache, make_linear, features=5).weight.shape == (3, 5)
    assert build_model(cache, make_linear, bias=False).bias is None
    assert build_model(cache, functools.partial(make_linear, num_classes=9)).out_features == 9


def test_build_materializes_lazy_layers(cache):
    assert build_model(cache, lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(3)))[1].weight.shape == (3, 64)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("convnte", {}, "model.name: .* Did you mean 'convnet'"),
        ("resnet19", {}, "Did you mean 'resnet1"),
        ("model.py", {}, "file.py:callable"),
        (18, {}, "model.name: 18 must be"),
        ("convnet", {"widht": 3}, "model.args.widht: .* Did you mean 'width'"),
        ("convnet", {"width": 0}, "model.args.width: 0 should be greater than or equal to 1"),
        ("mlp", {"depth": 1.5}, "model.args.depth: 1.5 should be a valid integer"),
        ("resnet", {"dropout": 1}, "model.args.dropout: 1 should be less than 1"),
        (lambda classes: None, {}, "model.args.classes: .* needs this argument.*num_classes"),
        (lambda: None, {}, "must return a torch.nn.Module, not NoneType"),
        (lambda n: 1 / n, {"n": 0}, r"ZeroDivisionError.*test_source.py, line \d+"),
        (nn.Linear(1, 1), {}, "makes a new model"),
    ],
)
def test_build_reports_invalid_input(cache, name, args, message):
    with pytest.raises(InputError, match=message):
        build_model(cache, name, **args)


def test_is_library_model_rejects_code_and_downloads():
    safe = ["convnet", "resnet18", "timm:resnet18.a1_in1k"]
    unsafe = ["os:system", "m.py:f", "timm:hf_hub:a/b", "timm:hf-hub:a", "timm:local-dir:x", "timm:", "fcn_resnet50"]
    assert [name for name in safe + unsafe if is_library_model(name)] == safe


def build_with_weights(cache, path, state, name="convnet", hints=HINTS, **spec):
    write_weights(state, path)
    source = resolve_model(ModelSpec(name=name, weights=str(path), **spec), cache)
    model = source.build(cache, {}, hints)
    return source, model, source.load_weights(model, cache)


@pytest.mark.slow
def test_build_in_worker_needs_only_entries(cache, tmp_path):
    (tmp_path / "m.py").write_text("from torch import nn\ndef make(num_classes): return nn.Linear(1, num_classes)")
    state = {"weight": torch.full((3, 1), 2.0), "bias": torch.ones(3)}
    source, _, _ = build_with_weights(cache, tmp_path / "w.pt", state, f"{tmp_path}/m.py:make")
    node = Cache(tmp_path / "node")
    for key in source.entries:
        shutil.copytree(cache.get_path(key), node.get_path(key))
    shutil.rmtree(cache.root)
    for name in ("m.py", "w.pt"):
        (tmp_path / name).unlink()
    script = """
import pickle, sys, torch
from tune_harness.models import find_head, resolve_model
from tune_harness.space.model import ModelSpec
source, cache, hints = pickle.load(sys.stdin.buffer)
resolve_model(ModelSpec(), cache).build(cache, {}, hints)
model = source.build(cache, {}, hints)
source.load_weights(model, cache)
find_head(model, lambda: model(torch.ones(1, 1)))
print(model(torch.ones(1)).sum().item(), {"torchvision", "torch._dynamo", "h5py"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((source, node, HINTS)))
    assert output.strip() == b"9.0 set()"


def test_fingerprint_depends_on_weight_values(cache, tmp_path):
    state = convnet(**HINTS).state_dict()
    first, _, report = build_with_weights(cache, tmp_path / "a.pt", state)
    assert (report.loaded, report.message) == (set(state), None)
    assert build_with_weights(cache, tmp_path / "b.h5", state)[0].fingerprint == first.fingerprint
    state["head.bias"][0] += 1
    assert build_with_weights(cache, tmp_path / "a.pt", state)[0].fingerprint != first.fingerprint


def test_load_weights_reports_mismatched_head(cache, tmp_path):
    state = convnet(**HINTS).state_dict() | {"unused": torch.ones(1)}
    prefixed_state = {f"module.net.{key}": value for key, value in state.items()}
    _, model, report = build_with_weights(
        cache, tmp_path / "a.pt", prefixed_state, hints=HINTS | {"image_size": 3}, rename={"net": ""}
    )
    assert report.loaded == state.keys() - {"head.weight", "head.bias", "unused"}
    assert all(torch.equal(model.state_dict()[key], state[key]) for key in report.loaded)
    assert not torch.equal(model.head.bias, state["head.bias"])
    assert "head.weight" in report.message
    assert "Not in the model: unused" in report.message


def test_load_weights_rejects_other_architecture(cache, tmp_path):
    with pytest.raises(InputError, match=r"only 0 of .*other model\.args"):
        build_with_weights(cache, tmp_path / "a.pt", convnet(**HINTS, width=5).state_dict())
    with pytest.raises(InputError, match=r"only 0 of .*have net\.blocks.*model\.rename"):
        build_with_weights(cache, tmp_path / "a.pt", convnet(**HINTS).state_dict(prefix="net."))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"weights": "pretrained"}, "model.weights: 'pretrained' is for"),
        ({"weights": "absent.pt"}, "model.weights: There is no file"),
        ({"rename": {"a": "b"}}, "model.rename has no effect"),
        ({"weights_key": "ema"}, "model.weights_key has no effect"),
    ],
)
def test_resolve_model_rejects_invalid_weight_settings(cache, spec, message):
    with pytest.raises(InputError, match=message):
        resolve_model(ModelSpec(**spec), cache)
