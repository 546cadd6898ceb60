import contextlib
import copy
import dataclasses
import math

import pytest
import torch
from torch import nn

from tune_harness.seeds import EpochSeeds
from tune_harness.training.averaging import WeightAveragingHook
from tune_harness.training.loop import DivergenceError, Trainer
from tune_harness.training.optimizations import Optimizations


def assert_same(first, second, device):
    # cuDNN's kernels are not deterministic.
    torch.testing.assert_close(
        first, second, rtol=0.02 if device.type == "cuda" else 0, atol=0.01 * (device.type == "cuda")
    )


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_trainer_equals_plain_pytorch_loop(create_trainer, optimizer):
    rates = [0.03, 0.01] if optimizer == "sgd" else [3e-3, 1e-3]
    settings = {"optimizer": {"name": optimizer, "weight_decay": 0.05}, "lr": rates, "clip_norm": 0.5}
    trainer = create_trainer("Recurrent", precision="fp32", label_smoothing=0.2, epochs=2, **settings)
    model = copy.deepcopy(trainer.model)
    groups = [
        {"params": [parameter], "lr": rates[name.startswith("out.")], "weight_decay": 0.05 * ("weight" in name)}
        for name, parameter in model.named_parameters()
    ]
    optimizer_classes = {
        "sgd": lambda g: torch.optim.SGD(g, momentum=0.9),
        "adam": torch.optim.Adam,
        "adamw": torch.optim.AdamW,
    }
    reference = optimizer_classes[optimizer](groups)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 2 * trainer.steps)
    for epoch in range(2):
        losses = []
        for images, labels in trainer.task.batches(EpochSeeds.for_epoch(0, epoch)):
            reference.zero_grad()
            losses.append(nn.functional.cross_entropy(model(images), labels, label_smoothing=0.2))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            reference.step()
            schedule.step()
        assert trainer.train_until().row["train_loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=1e-3, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model_name", ["Dropout", "HostRandom", "ViewOnlyInTraining"])
@pytest.mark.parametrize("stop_after", [1, 14, 19, 30])
def test_trainer_resumes_exactly_from_any_step(create_trainer, device, model_name, stop_after):
    settings = {
        "optimizer": "adamw",
        "lr": 3e-3,
        "data": {"source": "digits", "augment": {"crop": 1}},
        "averaged_epochs": [1, 2],
    }
    baseline = create_trainer(model_name, **settings)
    expected = [vars(baseline.train_until()) for _ in range(2)]

    first = create_trainer(model_name, **settings)
    epochs = [epoch for _ in range(stop_after) if (epoch := first.train_until(0))]
    saved = first.save()
    second = create_trainer(model_name, **settings)
    second.load(saved)
    epochs += [second.train_until() for _ in range(2 - second.epoch)]
    assert_same([vars(epoch) for epoch in epochs], expected, device)


def test_weight_averaging_does_not_change_training(create_trainer, device):
    with_average, without = create_trainer("Dropout", averaged_epochs=[1], lr=0.3), create_trainer("Dropout", lr=0.3)
    first = with_average.train_until()
    assert first.averaged["val_loss"] != first.row["val_loss"]
    assert_same([first.row, with_average.train_until().row], [without.train_until().row for _ in range(2)], device)


def test_zero_rate_freezes_group_and_its_statistics(create_trainer):
    trainer = create_trainer(lr=[0, 0.1])
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train_until()
    changed = {name for name, tensor in trainer.model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {"out.weight", "out.bias"}
    assert trainer.model.features[0].weight.grad is None


def test_micro_batches_equal_full_batch(create_trainer):
    full_batch, parts = (create_trainer("Recurrent", precision="fp32", micro_batch_size=size) for size in (None, 21))
    assert parts.train_until().row["train_loss"] == pytest.approx(full_batch.train_until().row["train_loss"], rel=1e-4)
    torch.testing.assert_close(parts.model.state_dict(), full_batch.model.state_dict(), rtol=1e-3, atol=1e-4)


def test_trainer_raises_on_nonfinite_loss(create_trainer, device):
    trainer = create_trainer(lr=1e30)
    with pytest.raises(DivergenceError):
        trainer.train_until()
    assert device.type == "cuda" or trainer.steps_done < 5


def test_epoch_row_has_first_rate_and_unsmoothed_validation_loss(create_trainer):
    trainer = create_trainer(lr=[0.1, 0.2], label_smoothing=0.5, schedule={"per": "epoch"})
    row = [trainer.train_until().row for _ in range(2)][1]
    assert row["lr"] == pytest.approx([rate * (1 + math.cos(math.pi / 3)) / 2 for rate in (0.1, 0.2)])
    ((images, labels),) = trainer.task.context.split("val").parts["digits"].batches(1000)
    with torch.no_grad():
        logits = trainer.model(images)
    assert row["val_loss"] == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), rel=1e-3)

    from sklearn import metrics

    truth, predicted = labels.cpu(), logits.argmax(1).cpu()
    assert row["val_accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted))
    assert row["val_balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, predicted))
    assert row["val_macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))


@pytest.mark.parametrize("device", [torch.device("cpu")])
def test_epoch_reads_no_value_from_device(create_trainer, monkeypatch):
    """A meta tensor has no values, so any `.item()` raises, and so does mixing it with a CPU's tensor."""
    meta = torch.device("meta")
    augment = {"crop": 1, "flip": True, "cutout": 2, "resized_crop": 0.7}
    settings = {"clip_norm": 1, "label_smoothing": 0.1, "data": {"source": "digits", "augment": augment}}
    built = create_trainer("Dropout", **settings)
    task = type(built.task)(dataclasses.replace(built.task.context, device=meta))
    groups = [[name] for name, _ in built.model.named_parameters()][:2]
    monkeypatch.setattr(Optimizations, "create_autocast", lambda *_: contextlib.nullcontext())
    hooks = {"average": WeightAveragingHook([1])}
    trainer = Trainer(task, built.model.to(meta), groups, built.config, built.step.optimizations, meta, hooks=hooks)
    trainer._optimizer._is_fused = False  # the fused kernels have no meta version
    monkeypatch.setattr(trainer, "_end_epoch", lambda: "ended")
    assert trainer.train_until() == "ended"
    assert trainer.steps_done == trainer.steps
    assert all(parameter.grad.is_meta for parameter in trainer.model.parameters())
