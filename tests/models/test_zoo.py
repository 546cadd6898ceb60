import sys

import pytest
import timm
import torch
from torchvision import models

from tune_harness.errors import InputError
from tune_harness.models import ModelInputSpec, find_head, get_logits, resolve_model
from tune_harness.space.model import ModelSpec


def build(cache, name, channels=3, size=32, weights=None, **args):
    source = resolve_model(ModelSpec(name=name, weights=weights), cache)
    return source, source.build(cache, args, {"num_classes": 5, "in_channels": channels, "image_size": size})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Puts a file where torchvision looks before it downloads."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    return lambda name: tmp_path / "hub/checkpoints" / models.get_model_weights(name).DEFAULT.url.rpartition("/")[2]


@pytest.mark.parametrize(
    ("name", "channels", "size", "head"),
    [
        ("resnet18", 1, 8, "fc"),
        ("shufflenet_v2_x0_5", 4, 9, "fc"),
        ("squeezenet1_1", 1, 32, "classifier.1"),
        ("googlenet", 1, 32, "fc"),
        ("timm:test_vit", 1, 32, "head"),
        ("timm:test_resnet", 2, 17, "fc"),
    ],
)
def test_library_model_fits_data(cache, name, channels, size, head):
    _, model = build(cache, name, channels, size)
    images = torch.randn(2, channels, size, size)
    assert model(images).shape == (2, 5)
    assert find_head(model, lambda: get_logits(model(images))) == {f"{head}.weight", f"{head}.bias"}


@pytest.mark.slow
def test_grayscale_weights_load_into_torchvision(cache):
    _, model = build(cache, "shufflenet_v2_x0_5", channels=1)
    plain = models.shufflenet_v2_x0_5(num_classes=5)
    plain.load_state_dict(model.state_dict())
    images = torch.randn(2, 1, 32, 32)
    torch.testing.assert_close(model(images), plain(images.repeat(1, 3, 1, 1)))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("squeezenet1_1", {"size": 8}, "data.size: images of 8x8 are too small .* at least 17"),
        ("vit_b_16", {"size": 28}, "data.size: .* multiple of 16"),
        ("resnet18", {"widht": 3}, "unexpected keyword argument 'widht'"),
        ("timm:resnet18", {"checkpoint_path": "x"}, "model.args.checkpoint_path"),
        ("timm:resnet18", {"pretrained": True}, "model.args.pretrained"),
        ("timm:resnt18", {}, "Did you mean 'resnet18'"),
        ("timm:resnet18.a1_in1", {}, "Did you mean 'resnet18.a1_in1k'"),
        ("timm:local-dir:.", {}, "timm has no model"),
    ],
)
def test_invalid_library_model_error_gives_cause(cache, name, options, message):
    with pytest.raises(InputError, match=message):
        build(cache, name, **options)


def test_missing_timm_error_names_extra(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"tune-harness\[timm\]"):
        build(cache, "timm:resnet18")


@pytest.mark.slow
def test_pretrained_weights_are_cached_without_head(cache, hub):
    state = models.mnasnet0_5().state_dict()
    torch.save(state, hub("mnasnet0_5"))
    build(cache, "mnasnet0_5", weights="pretrained")
    hub("mnasnet0_5").write_bytes(b"")
    source, _ = build(cache, "mnasnet0_5", weights="pretrained")
    model = source.build(cache, {}, {"num_classes": 1000})
    report = source.load_weights(model, cache)
    assert state.keys() - report.loaded == {"classifier.1.weight", "classifier.1.bias"}
    assert all(torch.equal(model.state_dict()[key], state[key]) for key in report.loaded)
    assert source.needs == ModelInputSpec((224, 224), 3, ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


@pytest.mark.slow
def test_pretrained_googlenet_matches_torchvision(cache, hub):
    torch.save(models.googlenet(init_weights=False).state_dict(), hub("googlenet"))
    reference = models.googlenet(weights="DEFAULT")
    source, model = build(cache, "googlenet", weights="pretrained")
    source.load_weights(model, cache)
    reference.fc = model.fc = reference.dropout = model.dropout = torch.nn.Identity()
    pixels = torch.rand(2, 3, 224, 224)
    mean, std = (torch.tensor(values)[:, None, None] for values in source.needs.normalisation)
    preset = models.GoogLeNet_Weights.DEFAULT.transforms(resize_size=224)
    with torch.no_grad():
        torch.testing.assert_close(
            model.eval()((pixels - mean) / std), reference.eval()(preset(pixels)), atol=1e-8, rtol=1e-4
        )


def test_pretrained_timm_weights_specify_input(cache, tmp_path, monkeypatch):
    state = timm.create_model("test_vit").state_dict()
    torch.save(state, tmp_path / "vit.pt")
    config = timm.get_pretrained_cfg("test_vit")
    config.file = str(tmp_path / "vit.pt")
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, "test_vit", config)
    source, model = build(cache, "timm:test_vit", size=160, weights="pretrained")
    assert state.keys() - source.load_weights(model, cache).loaded == {"head.weight", "head.bias"}
    assert torch.equal(model.pos_embed, state["pos_embed"])
    assert source.needs == ModelInputSpec((160, 160), 3, (config.mean, config.std))
