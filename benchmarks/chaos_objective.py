"""The training function of `chaos.py --kind function`. It logs its steps as the tests' `FaultInjectionModel` does."""

import os
import time
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import tune_harness as th

BATCH_SIZE = 16


def train(trial: th.Trial) -> None:
    inputs = torch.rand(trial.params["steps_per_epoch"] * BATCH_SIZE, 64)
    labels = (inputs[:, 0] > 0.5).long()
    model = nn.Sequential(nn.Linear(64, 16), nn.Dropout(0.2), nn.Linear(16, 2))
    optimizer = torch.optim.RMSprop(model.parameters(), 0.01)
    if state := trial.load_checkpoint():
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    for _ in range(trial.start_epoch, trial.epochs):
        for batch, targets in DataLoader(TensorDataset(inputs, labels), BATCH_SIZE, shuffle=True):
            log_step(trial, batch)
            loss = nn.functional.cross_entropy(model(batch), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        trial.report({"loss": loss}, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def log_step(trial: th.Trial, batch: Tensor) -> None:
    directory = Path(os.environ["FAULT_FLAG_DIRECTORY"])
    line = f"{zlib.crc32(batch.numpy())}\n"
    for name in (f"worker-{os.getpid()}", f"batches-{trial.params['name']}"):
        with (directory / name).open("a") as log:
            log.write(line)
    if (directory / "slow").exists():
        time.sleep(trial.params["delay_seconds"])
