import gc
import weakref

import pytest
import torch

from tests.trial.conftest import load_space
from tune_harness.cache import Cache
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.trainer_factory import TrainerFactory


def create_factory(config):
    return TrainerFactory(TrialComponents.open(config, Cache.open()), Cache.open(), torch.device("cpu"))


@pytest.fixture
def disable_automatic_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.slow
def test_init_skips_only_loaded_layers(create_trainer):
    model = create_trainer("create_partly_loaded", init={"name": "normal", "std": 5}).model.cpu()
    for layer in model[1:5]:
        assert torch.equal(layer.weight, torch.linspace(-1, 1, 64 * 64).view(64, 64))
        assert layer.bias.all()
    for layer in model[5:]:
        assert layer.weight.std().item() == pytest.approx(5, rel=0.1)
        assert not layer.bias.any()


@pytest.mark.slow
@pytest.mark.usefixtures("disable_automatic_collection")
def test_factory_frees_model_in_reference_cycle():
    config = load_space("Cyclic").base
    factory = create_factory(config)
    previous_model = weakref.ref(factory.create_trainer(config, "fp32").model)
    assert previous_model() is not None
    factory.create_trainer(config, "fp32")
    assert previous_model() is None


@pytest.mark.usefixtures("disable_automatic_collection")
def test_trainer_puts_model_in_no_reference_cycle(create_trainer):
    trainer = create_trainer(has_bfloat16=True, averaged_epochs=[1])
    trainer.train_until()
    trainer.save()
    modules = weakref.WeakSet(trainer.model.modules())
    del trainer
    assert not modules


def test_evaluate_checkpoint_reproduces_validation():
    config = load_space().base
    factory = create_factory(config)
    trainer = factory.create_trainer(config, "fp32")
    row = trainer.train_until().row
    assert factory.evaluate_checkpoint(config, trainer.save(), "val")["loss"] == pytest.approx(
        row["val_loss"], rel=1e-5
    )


@pytest.mark.parametrize("is_frozen", [True, False])
def test_trainer_finds_head_of_model_that_evaluates_through_copy(create_trainer, is_frozen):
    trainer = create_trainer("MovingAverage", args={"is_frozen": is_frozen}, lr=[0, 0.1])
    initial = {name: parameter.clone() for name, parameter in trainer.model.online.named_parameters()}
    assert trainer.train_until().row["val_accuracy"] > 0.5
    changed = {name for name, value in trainer.model.online.named_parameters() if not torch.equal(value, initial[name])}
    assert changed == {"out.weight", "out.bias"}


def test_trainer_supports_squeeze_on_batches_of_one(create_trainer):
    data = {"source": "digits", "limit": 30, "val": 21, "test": 0}
    settings = {"data": data, "batch_size": 3, "precision": "fp32"}
    expected = create_trainer("Squeezing", **settings).train_until().row
    actual = create_trainer("Squeezing", micro_batch_size=2, **settings).train_until().row
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=0)
