import io
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.own_code.function_search import FunctionSearch, preserve_worker_settings, write_objective
from tune_harness.experiment.checkpoints import WEIGHTS_FILE
from tune_harness.experiment.events import EpochEnded

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SOURCE = """
    import os
    import {package} as L
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset, random_split
    from tune_harness.lightning import TrialCallback

    def log_event(name):
        os.environ["EVENTS"] = os.environ.get("EVENTS", "") + name + " "

    class Regressor(L.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
            self.losses = []

        def setup(self, stage):
            inputs = torch.linspace(-1, 1, 96).view(24, 4)
            self.splits = random_split(TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), [16, 8])

        def train_dataloader(self):
            return DataLoader(self.splits[0], 4, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.splits[1], 8)

        def training_step(self, batch):
            loss = (self.layers(batch[0]) - batch[1]).square().mean()
            self.log("train_loss", loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", (self.layers(batch[0]) - batch[1]).square().mean())

        def on_train_epoch_end(self):
            log_event("epoch")
            self.losses.append(self.trainer.callback_metrics["train_loss"].item())
            self.log("loss", self.losses[-1])

        def teardown(self, stage):
            log_event("teardown")

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.5)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
            decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [dict(scheduler=plateau, monitor="train_loss"), decay]

    class CrashLogger(L.Callback):
        def on_exception(self, trainer, module, exception):
            log_event("crash")

    def fit_module(trial, *callbacks):
        module = Regressor(trial.params["lr"])
        options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        options.update(accelerator="cpu", callbacks=[*callbacks, CrashLogger(), {callback}], {options})
        L.Trainer(max_epochs=trial.epochs, **options).fit(module)
        return module

    def train(trial):
        for _ in range({fit_count}):
            fit_module(trial, TrialCallback(trial))
        log_event("returned")
"""


@pytest.fixture(autouse=True)
def _preserve_worker_settings(tmp_path):
    with preserve_worker_settings(tmp_path):
        yield


def write_module(package="lightning.pytorch", options="", callback="", fit_count=1):
    return write_objective(SOURCE.format(package=package, options=options, callback=callback, fit_count=fit_count))


def fit_without_harness(search):
    config = search.space.get_config(search.trials[0].params)
    fit_module = runpy.run_path("train.py")["fit_module"]
    torch.manual_seed(config.seed)
    return fit_module(SimpleNamespace(params=config.params, epochs=config.epochs))


def list_logged_events():
    return os.environ["EVENTS"].split()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"package": "pytorch_lightning"},
        {"options": "limit_val_batches=0"},
        {"options": "max_steps=16"},
        {"options": "val_check_interval=0.5, accumulate_grad_batches=3"},
        {"options": "reload_dataloaders_every_n_epochs=2"},
        {"callback": "L.callbacks.EarlyStopping('train_loss', 9, patience=2)"},
    ],
    ids=str,
)
def test_resumed_fit_equals_a_fit_without_the_callback(settings):
    search = FunctionSearch(write_module(**settings), epochs=4).run(fault_epochs=[1, 2, 3, 4])
    losses = search.list_values()
    assert search.list_states() == ["completed"]
    assert list_logged_events().count("epoch") == len(losses)
    module = fit_without_harness(search)
    assert losses == module.losses
    files = search.journal.read_checkpoint(search.list_events(EpochEnded)[-1].checkpoint)
    torch.testing.assert_close(torch.load(io.BytesIO(files[WEIGHTS_FILE])), module.state_dict(), rtol=0, atol=0)


def test_epoch_without_validation_reports_no_stale_metric():
    search = FunctionSearch(write_module(options="check_val_every_n_epoch=2"), epochs=5).run(fault_epochs=[2])
    assert [value is not None for value in search.list_values("val_loss")] == [False, True, False, True, False]
    assert search.list_values() == fit_without_harness(search).losses


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_pruning_and_pausing_are_a_normal_teardown(package):
    search = FunctionSearch(write_module(package), epochs=2, trials=5, stop="auto").run()
    assert set(search.list_states()) == {"completed", "pruned"}
    events = list_logged_events()
    assert "crash" not in events
    assert events.count("teardown") > len(search.trials)
    assert events.count("returned") == search.list_states().count("completed")
    assert [path.name for path in Path().iterdir()] == ["train.py"]


def test_second_fit_fails_once():
    search = FunctionSearch(write_module(fit_count=2), epochs=2, trials=3).run()
    assert search.list_states() == ["failed"]
    assert "only one call of Trainer.fit" in search.controller.fatal_error
