"""A plain PyTorch loop. Run it with `python -m tune_harness --space examples/own_loop/space.yaml`."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import tune_harness as th

images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16


def train(trial: th.Trial) -> None:
    width = trial.params["width"]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(trial.device)
    optimizer = torch.optim.RMSprop(model.parameters(), trial.params["lr"])
    if state := trial.load_checkpoint():
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    x, y = images.to(trial.device), labels.to(trial.device)
    for _ in range(trial.start_epoch, trial.epochs):
        for batch in torch.randperm(1400).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        val_loss = nn.functional.cross_entropy(model(x[1400:]), y[1400:])
        checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        trial.report({"val_loss": val_loss}, checkpoint)
