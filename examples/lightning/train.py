"""A `LightningModule` without changes. Run it with `python -m tune_harness --space examples/lightning/space.yaml`."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import tune_harness as th
from tune_harness.lightning import TrialCallback

images, labels = map(torch.tensor, load_digits(return_X_y=True))
train_set, val_set = random_split(TensorDataset(images.float() / 16, labels), [0.8, 0.2])


class Classifier(L.LightningModule):
    def __init__(self, lr: float, dropout: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(dropout), nn.Linear(128, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams["lr"])


def train(trial: th.Trial) -> None:
    trainer = L.Trainer(
        max_epochs=trial.epochs,
        callbacks=[TrialCallback(trial)],
        # The experiment has the metrics and the checkpoints, so Lightning need not write its own.
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(**trial.params), DataLoader(train_set, 64, shuffle=True), DataLoader(val_set, 512))
