"""Optimizers, schedules, losses and a Dataset, as users write them."""

import torch
from torch import nn
from torch.optim import lr_scheduler

CALLS = []


class NoisySign(torch.optim.Optimizer):
    def __init__(self, params, lr, noise=0.1):
        super().__init__(params, {"lr": lr, "noise": noise})
        self.step_count = 0

    @torch.no_grad()
    def step(self):
        self.step_count += 1
        for group in self.param_groups:
            for parameter in group["params"]:
                mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
                mean.lerp_(parameter.grad + group["noise"] * torch.randn_like(parameter), 1 / self.step_count)
                parameter.view(-1).sub_(group["lr"] * mean.sign().view(-1))


class HiddenState(torch.optim.SGD):
    def step(self):
        CALLS.append(None)
        self.param_groups[0]["lr"] /= len(CALLS)
        super().step()


def create_flat_optimizer(params):
    return torch.optim.SGD([parameter for group in params for parameter in group["params"]])


def decay(progress, power=1):
    return (1 - progress) ** power


def decay_by_step(step, total_steps):
    return 1 - step / total_steps


def decay_ambiguously(t, total_steps):
    return 1 - t / total_steps


def decay_randomly(progress):
    return torch.rand(())


def decay_below_zero(progress):
    return 0.5 - progress


def create_cosine(optimizer, epochs):
    return lr_scheduler.CosineAnnealingLR(optimizer, epochs)


def create_plateau(optimizer, mode):
    return lr_scheduler.ReduceLROnPlateau(optimizer, mode, factor=0.5, patience=0, threshold=1e3, threshold_mode="abs")


def compute_focal_loss(outputs, targets, gamma=2):
    losses = nn.functional.cross_entropy(outputs, targets, reduction="none")
    return ((1 - (-losses).exp()) ** gamma * losses).mean()


def compute_growing_loss(outputs, targets):
    CALLS.append(None)
    return len(CALLS) * nn.functional.cross_entropy(outputs, targets)


class StatefulLoss(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(num_classes) + 0.5)
        self.register_buffer("counts", torch.ones(num_classes))
        self.call_count = 0

    def forward(self, outputs, targets):
        self.call_count += 1
        self.counts += torch.bincount(targets, minlength=len(self.counts))
        return nn.functional.cross_entropy(outputs * self.scale, targets, 1 / self.counts) * (1 + 1 / self.call_count)


class Ramps(torch.utils.data.Dataset):
    def __init__(self, start=0, length=40, gain=1.0, shift=0):
        self.start, self.length, self.gain, self.shift = start, length, gain, shift

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((1, 8, 8), self.gain * (self.start + index) / 100), (index + self.shift) % 2


def create_splits(gain=1.0, val_gain=1.0, **settings):
    return {"train": Ramps(gain=gain, **settings), "val": Ramps(80, 10, val_gain), "test": Ramps(90, 10)}
