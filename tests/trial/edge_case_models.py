"""Models that an optimization, a probe or a check could get wrong."""

import copy
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CALLS = 0


class Plain(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.out = nn.Linear(128, num_classes)

    def forward(self, images):
        return self.out(self.transform_features(self.features(images)))

    def transform_features(self, x):
        return x.flatten(1)


class Dropout(Plain):
    def transform_features(self, x):
        return nn.functional.dropout(x.flatten(1), 0.3, self.training)


class SpatialDropoutLayer(Plain):
    """Its mask would depend on the memory layout."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.features.append(nn.Dropout(0.5))


class SpatialDropoutFunction(Plain):
    def transform_features(self, x):
        return nn.functional.dropout(x, 0.5, self.training).flatten(1)


class View(Plain):
    def transform_features(self, x):
        return x.view(len(x), -1)


class ViewOnlyInTraining(Plain):
    def transform_features(self, x):
        return x.view(len(x), -1) if self.training else x.flatten(1)


class Branching(Plain):
    def transform_features(self, x):
        return x.flatten(1) * (0.5 if x[0, 0].sum() > x[0, 1].sum() else 1.0)


class HostRandom(Plain):
    def transform_features(self, x):
        return x.flatten(1) * (random.uniform(0.2, 1) if self.training else 1)


class Counting(Plain):
    calls = 0

    def transform_features(self, x):
        self.calls += self.training
        return x.flatten(1) * (1.0 if self.calls < 12 else 0.3)


class CountingInGlobal(Plain):
    def __init__(self, num_classes):
        global CALLS
        super().__init__(num_classes)
        CALLS = 0

    def transform_features(self, x):
        global CALLS
        CALLS += self.training
        return x.flatten(1) * (1.0 if CALLS < 12 else 0.3)


class CountingInClass(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        CountingInClass.calls = 0

    def transform_features(self, x):
        CountingInClass.calls += self.training
        return x.flatten(1) * (1.0 if self.calls < 12 else 0.3)


class Synchronizing(Dropout):
    """Synchronizes in a way that PyTorch does not report, and that makes CUDA reject a capture."""

    def transform_features(self, x):
        if x.is_cuda:
            torch.cuda.synchronize()
        return super().transform_features(x)


class Recomputing(Dropout):
    def transform_features(self, x):
        return checkpoint(super().transform_features, x, use_reentrant=False)


class Slicing(Plain):
    """Reads between the ReLU and the pooling."""

    def forward(self, images):
        return self.out(self.transform_features(nn.functional.adaptive_avg_pool2d(self.features[:3](images), 4)))


class LargeOffset(Plain):
    """bfloat16 rounds its features away."""

    def transform_features(self, x):
        return (x.flatten(1) + 2000) - 2000


class NarrowShortcut(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 8, 1, stride=2))


class Recurrent(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.rows = nn.GRU(8, 32, batch_first=True)
        self.out = nn.Linear(32, num_classes)

    def forward(self, images):
        return self.out(self.rows(images[:, 0])[0][:, -1])


class HostTensor(Plain):
    """Copies a constant to the device at each call."""

    def transform_features(self, x):
        return x.flatten(1) * torch.tensor([0.9]).to(x.device)


class ViewLate(Plain):
    """Takes a branch that fails in the channels-last layout only after the probe."""

    call_count = 0

    def transform_features(self, x):
        self.call_count += self.training
        return x.view(len(x), -1) if self.call_count > 5 else x.flatten(1)


class NumpyLate(ViewLate):
    """Takes a branch that fails in bfloat16 only after the probe."""

    def transform_features(self, x):
        self.call_count += self.training
        if self.call_count > 5:
            x.detach().cpu().numpy()
        return x.flatten(1)


class FailingLate(ViewLate):
    def transform_features(self, x):
        self.call_count += self.training
        if self.call_count > 5:
            raise RuntimeError("unrelated to any optimization")
        return x.flatten(1)


class AliasingInTraining(Plain):
    """Writes through `flatten`, which returns a view in the contiguous layout and a copy in channels-last."""

    def transform_features(self, x):
        x = x * 1
        if self.training:
            x.flatten(1)[:, ::2] = 0
        return x.flatten(1)


class LargeOffsetInTraining(Plain):
    def transform_features(self, x):
        return (x.flatten(1) + 2000) - 2000 if self.training else x.flatten(1)


class FaintFeatures(Plain):
    """Its batch norm amplifies a variation that is smaller than the rounding error of its input."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        with torch.no_grad():
            self.features[0].weight.mul_(0.01)
            self.features[0].bias.fill_(3)


class Squeezing(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.convolution = nn.Conv2d(1, 16, 8)
        self.out = nn.Linear(16, num_classes)

    def forward(self, images):
        return self.out(self.convolution(images).squeeze())


class MovingAverage(nn.Module):
    """Evaluates through a copy of its trained layers."""

    def __init__(self, num_classes, is_frozen=True):
        super().__init__()
        self.online = Plain(num_classes)
        self.average = copy.deepcopy(self.online).requires_grad_(not is_frozen)

    def forward(self, images):
        if not self.training:
            with torch.no_grad():
                return self.average(images)
        with torch.no_grad():
            self.average.load_state_dict(self.online.state_dict())
        return self.online(images)


class Cyclic(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.owners = [self]


class Activated(Plain):
    def __init__(self, num_classes, activation):
        super().__init__(num_classes)
        self.activation = activation

    def forward(self, images):
        return {
            "softmax": lambda logits: logits.softmax(1),
            "manual_softmax": lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True),
            "sigmoid": lambda logits: logits.sigmoid().view(len(logits), -1),
            "log_softmax": lambda logits: logits.log_softmax(1),
            "small_positive": lambda logits: logits.abs() / 1000,
        }[self.activation](super().forward(images))


class Lightning(Plain):
    def training_step(self, batch, batch_index):
        raise AssertionError

    def configure_optimizers(self):
        raise AssertionError


class ManyArguments(Plain):
    def __init__(self, num_classes, scale=1.0, stored=0, idle_rate=0.0, late_step=99, gated=0.0, gate=False, **kwargs):
        super().__init__(num_classes)
        self.scale = scale
        self.stored = stored
        self.idle_dropout = nn.Dropout(idle_rate)
        self.late_step = late_step
        self.dropout = nn.Dropout(gated if gate else 0.0)
        self.call_count = 0

    def transform_features(self, x):
        self.call_count += 1
        return self.dropout(x.flatten(1)) * self.scale * (self.call_count < self.late_step)


def create_linear(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))


LOADED_WEIGHT = torch.linspace(-1, 1, 64 * 64).view(64, 64)
BACKBONE = nn.Linear(64, 64)
BACKBONE.load_state_dict({"weight": LOADED_WEIGHT, "bias": torch.ones(64)})


def create_partly_loaded(num_classes):
    """Layers 1 to 4 have `LOADED_WEIGHT`. Layers 5 and 6 are random, although the factory sets the seed."""
    torch.manual_seed(0)
    layers = [nn.Linear(64, 64) for _ in range(4)]
    layers[0].load_state_dict(BACKBONE.state_dict())
    layers[1].weight.data.copy_(LOADED_WEIGHT)
    layers[2].weight = nn.Parameter(LOADED_WEIGHT.clone())
    nn.init.orthogonal_(layers[3].weight)
    return nn.Sequential(nn.Flatten(), BACKBONE, *layers, nn.Linear(64, num_classes))
