import pytest
import timm
import torch
from torch import nn
from torchvision.models import DenseNet, VisionTransformer
from torchvision.models.vision_transformer import interpolate_embeddings

from tune_harness.errors import InputError
from tune_harness.models import resolve_model
from tune_harness.models.initial_weights import InitialWeights
from tune_harness.space import Space
from tune_harness.space.model import ModelSpec


@pytest.fixture
def load_file(cache, tmp_path):
    def load(content, model, **options):
        torch.save(content, tmp_path / "w.pt")
        return InitialWeights.from_file(str(tmp_path / "w.pt"), {}, cache, **options).load_into(model, cache)

    return load


def create_stack(layer_count):
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(layer_count)))


def create_vit(image_size):
    return VisionTransformer(image_size, patch_size=4, num_layers=1, num_heads=1, hidden_dim=8, mlp_dim=8)


def assert_equal_states(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def test_load_into_matches_wrapped_keys_in_both_directions(load_file):
    plain = create_stack(2)
    wrapped = nn.ModuleDict({"model": nn.Sequential(*(nn.ModuleDict({"module": layer}) for layer in create_stack(2)))})
    for source, target in ((wrapped, plain), (create_stack(2), wrapped)):
        assert load_file(source.state_dict(), target).message is None
        torch.testing.assert_close(list(target.parameters()), list(source.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("create", "spellings"),
    [
        (lambda: DenseNet(2, (1, 1), 4), {"norm1": "norm.1", "conv1": "conv.1", "norm2": "norm.2", "conv2": "conv.2"}),
        (lambda: create_vit(8), {"mlp.0": "mlp.linear_1", "mlp.3": "mlp.linear_2"}),
    ],
)
def test_load_into_matches_torchvision_legacy_spellings(load_file, create, spellings):
    expected = create().state_dict()
    state = expected
    for new, old in spellings.items():
        state = {key.replace(new, old): value for key, value in state.items()}
    assert state.keys() != expected.keys()
    load_file(state, model := create())
    assert_equal_states(model.state_dict(), expected)


def test_load_into_refuses_poor_match_and_accepts_backbone(load_file):
    backbone = create_stack(3).state_dict()
    assert load_file(backbone, create_stack(10)).loaded == backbone.keys()
    with pytest.raises(InputError, match="only 6 of the model's 40 parameters"):
        load_file(backbone, create_stack(20))
    other_model = backbone | create_stack(7).state_dict(prefix="other.")
    with pytest.raises(InputError, match=r"only 6 of the model's 20 parameters.*other\.0\.weight.*model has 3\.weight"):
        load_file(other_model, create_stack(10))
    assert load_file(other_model, create_stack(10), format_version=1).loaded == backbone.keys()


def test_weights_key_selects_state_dict(cache, tmp_path):
    states = {"model": create_stack(1).state_dict(), "state_dict": create_stack(1).state_dict()}
    torch.save(states, path := tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"'model' .*'state_dict' .*model\.weights_key"):
        resolve_model(ModelSpec(weights=str(path)), cache)
    resolve_model(ModelSpec(weights=str(path), weights_key="model"), cache).load_weights(
        model := create_stack(1), cache
    )
    assert_equal_states(model.state_dict(), states["model"])
    resolve_model(ModelSpec(weights=str(path)), cache, format_version=1).load_weights(model, cache)
    assert_equal_states(model.state_dict(), states["state_dict"])


def test_weights_key_is_recorded_only_if_set():
    assert "weights_key" not in Space.load({"data": "digits"}).to_json_dict()["model"]
    space = Space.load({"data": "digits", "model": {"weights": "w.pt", "weights_key": "ema"}})
    assert space.to_json_dict()["model"]["weights_key"] == "ema"


def test_load_into_resamples_torchvision_position_embedding(load_file):
    state = create_vit(16).state_dict()
    model = nn.ModuleDict({"model": create_vit(24)})
    assert "Resampled to the image size: model.encoder.pos_embedding" in load_file(state, model).message
    assert_equal_states(model["model"].state_dict(), interpolate_embeddings(24, 4, dict(state)))


@pytest.mark.parametrize(
    ("name", "arguments", "size"),
    [
        ("test_vit", {}, (64, 96)),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 4, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)}, 64),
    ],
)
def test_load_into_resamples_as_timm_does(load_file, tmp_path, name, arguments, size):
    state = timm.create_model(name, **arguments).state_dict()
    report = load_file(state, model := timm.create_model(name, img_size=size, **arguments))
    overlay = {"file": str(tmp_path / "w.pt")}
    expected = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, img_size=size, **arguments)
    assert "Resampled" in report.message
    assert_equal_states(model.state_dict(), expected.state_dict())


def test_load_into_refuses_position_embedding_of_unknown_grid(load_file):
    state = timm.create_model("test_vit", img_size=(32, 48)).state_dict()
    with pytest.raises(InputError, match=r"'pos_embed' .* can't be resampled.*data\.size"):
        load_file(state, timm.create_model("test_vit", img_size=64))
