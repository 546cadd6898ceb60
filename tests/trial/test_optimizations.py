import numpy as np
import pytest
import torch

from tests.trial.edge_case_models import SpatialDropoutLayer
from tune_harness.training.optimizations import Optimizations, has_bfloat16
from tune_harness.training.python_state import get_python_state

REPLAYABLE = ["Plain", "Dropout", "View", "ViewOnlyInTraining", "Slicing", "LargeOffset", "Recurrent"]
COUNTING = ["Counting", "CountingInGlobal", "CountingInClass"]
NOT_REPLAYABLE = ["Branching", "HostRandom", "HostTensor", "Synchronizing", *COUNTING]


def get_losses(trainer):
    return [(row["train_loss"], row["val_loss"]) for row in (trainer.train_until().row for _ in range(2))]


@pytest.mark.slow
@pytest.mark.parametrize("model_name", [*NOT_REPLAYABLE, "Recomputing", *REPLAYABLE])
def test_optimizations_change_nothing_beyond_rounding(create_trainer, device, model_name):
    settings = {"lr": 0.02, "clip_norm": 2, "data": {"source": "digits", "augment": {"crop": 1}}}
    expected = get_losses(create_trainer(model_name, fast_paths=False, **settings))
    exact = create_trainer(model_name, precision="fp32", **settings)
    torch.testing.assert_close(get_losses(exact), expected, rtol=0.01, atol=0)
    for graphed in {False, device.type == "cuda"}:
        torch.testing.assert_close(
            get_losses(create_trainer(model_name, cuda_graph=graphed, **settings)), expected, rtol=0.05, atol=0
        )
    assert expected[1][0] < expected[0][0]
    if device.type == "cuda" and model_name != "Recomputing":  # which depends on PyTorch's version
        assert exact.graph.captured == (model_name in REPLAYABLE)


@pytest.mark.parametrize("model_name", REPLAYABLE + COUNTING)
def test_python_state_detects_changed_variable(create_trainer, model_name):
    trainer = create_trainer(model_name, cuda_graph=False)
    for layer in trainer.model.modules():
        layer.track_running_stats = False  # on a CPU, batch norm's counter is such a variable
    trainer.train_until(0)
    before = get_python_state(trainer.model)
    trainer.train_until(0)
    assert (get_python_state(trainer.model) != before) == (model_name in COUNTING)


@pytest.mark.parametrize(
    ("model_name", "refused"),
    [
        ("Plain", None),
        ("View", "channels_last"),
        ("ViewOnlyInTraining", "channels_last"),
        ("AliasingInTraining", "channels_last"),
        ("Recurrent", "pool_first"),
        ("LargeOffset", "bfloat16"),
    ],
)
def test_probe_accepts_each_valid_optimization(create_trainer, device, model_name, refused):
    expected = {"channels_last": True, "pool_first": True, "bfloat16": has_bfloat16(device)}
    assert vars(create_trainer(model_name).step.optimizations) == {
        name: on and name != refused for name, on in expected.items()
    }


@pytest.mark.parametrize("device", [torch.device("cpu")])
def test_channels_last_skips_convolution_that_onednn_corrupts(create_trainer):
    trainer = create_trainer("NarrowShortcut", precision="fp32")
    assert not trainer.step.optimizations.channels_last
    assert get_losses(trainer) == get_losses(create_trainer("NarrowShortcut", fast_paths=False))


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
@pytest.mark.parametrize("graphed", [False, True])
def test_epoch_never_synchronizes_with_gpu(create_trainer, monkeypatch, graphed):
    trainer = create_trainer(cuda_graph=graphed, clip_norm=1, optimizer="adamw", lr=1e-3)
    trainer.train_until()
    trainer.train_until(0)
    monkeypatch.setattr(trainer, "_end_epoch", lambda: "ended")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert trainer.train_until() == "ended"
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
def test_trials_release_gpu_memory(create_trainer):
    reserved_bytes = []
    for count in range(12):
        create_trainer("Synchronizing" if count == 1 else "Dropout").train_until()
        if count == 2:
            torch.cuda.empty_cache()
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[-1] <= reserved_bytes[3] + 2**24


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
def test_compiled_model_equals_eager_model(create_trainer):
    compiled = create_trainer(compile=True, lr=0.02)
    torch.testing.assert_close(
        get_losses(compiled), get_losses(create_trainer(lr=0.02, cuda_graph=False)), rtol=0.05, atol=0
    )
    assert compiled.graph.captured


@pytest.mark.parametrize("model_name", ["LargeOffset", "LargeOffsetInTraining", "FaintFeatures"])
def test_auto_precision_rejects_model_that_amplifies_rounding(create_trainer, model_name):
    assert create_trainer(model_name, has_bfloat16=True).precision == "fp32"
    assert create_trainer(model_name, has_bfloat16=True, precision="bf16").precision == "bf16"


@pytest.mark.parametrize(("noise_amplitude", "expected"), [(5, "fp32"), (2000, "bf16")])
def test_auto_precision_rejects_detail_below_bfloat16(create_trainer, tmp_path, noise_amplitude, expected):
    generator = np.random.default_rng(0)
    images = generator.uniform(15000, 50000, (60, 1, 1)) + 300 * np.arange(8)
    images = images + generator.normal(0, noise_amplitude, (60, 8, 8))
    np.savez(tmp_path / "images.npz", x=images.astype(np.uint16), y=np.arange(60) % 2)
    assert create_trainer(data=str(tmp_path / "images.npz"), has_bfloat16=True).precision == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        *("mlp", "convnet", "resnet", "conv4"),
        pytest.param("resnet18", marks=pytest.mark.slow),
        pytest.param({"name": "timm:test_vit", "args": {"drop_path_rate": 0.1}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_auto_precision_accepts_ordinary_model(create_trainer, model):
    data = {"source": "digits", "size": 32, "limit": 64}
    assert create_trainer(model=model, data=data, has_bfloat16=True).precision == "bf16"


@pytest.mark.parametrize(("model_name", "disabled_name"), [("ViewLate", "channels_last"), ("NumpyLate", "bfloat16")])
def test_late_fallback_disables_only_failing_optimization(create_trainer, model_name, disabled_name):
    trainer = create_trainer(model_name, has_bfloat16=True, cuda_graph=False)
    expected_names = set(trainer.optimization_names)
    expected_names.remove(disabled_name)
    assert trainer.train_until().row["val_accuracy"] > 0.5
    assert set(trainer.optimization_names) == expected_names
    (reason,) = trainer.fallback_reasons
    assert reason.startswith(f"Disabled {disabled_name} in epoch 1, because step 6 failed")

    resumed = create_trainer(model_name, has_bfloat16=True, cuda_graph=False)
    resumed.load(trainer.save())
    assert set(resumed.optimization_names) == expected_names


def test_late_fallback_raises_unrelated_error(create_trainer):
    trainer = create_trainer("FailingLate", has_bfloat16=True, cuda_graph=False)
    with pytest.raises(RuntimeError, match="unrelated"):
        trainer.train_until()
    assert trainer.fallback_reasons == []
    assert trainer.precision == "bf16"


@pytest.mark.parametrize(
    ("model_name", "is_channels_last"), [("SpatialDropoutLayer", True), ("SpatialDropoutFunction", False)]
)
def test_channels_last_preserves_dropout_masks(create_trainer, model_name, is_channels_last):
    trainer = create_trainer(model_name, precision="fp32", lr=0.02, cuda_graph=False)
    assert ("channels_last" in trainer.optimization_names) == is_channels_last
    expected = create_trainer(model_name, fast_paths=False, lr=0.02).train_until().row["train_loss"]
    assert trainer.train_until().row["train_loss"] == pytest.approx(expected, rel=1e-3)
    assert create_trainer(model_name, has_bfloat16=True).precision == "bf16"


@pytest.mark.slow
def test_optimized_model_compiles_as_one_graph():
    model = SpatialDropoutLayer(num_classes=10)
    Optimizations(channels_last=True, bfloat16=True, pool_first=True).apply(model)
    images = torch.randn(4, 1, 8, 8)
    outputs = []
    for forward in (model, torch.compile(model, backend="eager", fullgraph=True)):
        torch.manual_seed(0)
        outputs.append(forward(images))
    torch.testing.assert_close(*outputs)
