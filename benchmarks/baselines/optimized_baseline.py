"""The baselines' training loop: hand-optimized PyTorch, with the tutorials' slower `DataLoader` as an option."""

import gzip
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

BATCH_SIZE = 128
VALIDATION_COUNT = 2000
PADDING = 2
MEAN = 0.286
STD = 0.353

Arrays = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class TrainingConfig:
    model: str
    epochs: int
    lr: float
    weight_decay: float = 5e-4
    smoothing: float = 0.1
    init_std: float | None = None
    seed: int = 0
    device: str = "cpu"
    data_loader: bool = False
    """A `DataLoader` with torchvision's transforms, instead of batched tensor operations."""
    low_precision: bool = False
    """Channels-last, and bfloat16 where the CPU has it."""


def read_idx(directory: Path) -> Arrays:
    images, labels = (
        gzip.decompress((directory / f"train-{name}-ubyte.gz").read_bytes()) for name in ("images-idx3", "labels-idx1")
    )
    shape = np.frombuffer(images, ">i4", 3, offset=4)
    return np.frombuffer(images, np.uint8, offset=16).reshape(shape), np.frombuffer(labels, np.uint8, offset=8)


def load_data(directory: Path, train_count: int) -> tuple[Arrays, Arrays]:
    images, labels = read_idx(directory)
    parts = slice(train_count), slice(-VALIDATION_COUNT, None)
    training, validation = ((images[part].copy(), labels[part].astype(np.int64)) for part in parts)
    return training, validation


def iter_loader_batches(arrays: Arrays, training: bool, device: str) -> Iterator[Any]:
    import torch
    from PIL import Image
    from torchvision import transforms

    images, labels = arrays
    steps = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    if training:
        steps = [transforms.RandomCrop(images.shape[1], PADDING), transforms.RandomHorizontalFlip(), *steps]
    transform = transforms.Compose(steps)

    class Samples(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(images)

        def __getitem__(self, row: int) -> tuple[Any, int]:
            return transform(Image.fromarray(images[row])), int(labels[row])

    for batch, targets in torch.utils.data.DataLoader(Samples(), BATCH_SIZE, shuffle=training, drop_last=training):
        yield batch.to(device), targets.to(device)


def iter_tensor_batches(arrays: Arrays, training: bool, device: str) -> Iterator[Any]:
    import torch

    images, labels = (torch.tensor(array, device=device) for array in arrays)
    count, side = images.shape[:2]
    if not training:
        for batch, targets in zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True):
            yield (batch[:, None] / 255 - MEAN) / STD, targets
        return
    windows = torch.nn.functional.pad(images, (PADDING,) * 4).unfold(1, side, 1).unfold(2, side, 1)
    for rows in torch.randperm(count, device=device)[: count // BATCH_SIZE * BATCH_SIZE].split(BATCH_SIZE):
        top, left = torch.randint(2 * PADDING + 1, (2, BATCH_SIZE), device=device)
        batch = windows[rows, top, left]
        batch = torch.where(torch.rand(BATCH_SIZE, 1, 1, device=device) < 0.5, batch.flip(2), batch)
        yield (batch[:, None] / 255 - MEAN) / STD, labels[rows]


def train_model(
    config: TrainingConfig, data: tuple[Arrays, Arrays], restore: Callable[..., int] | None = None
) -> Iterator[tuple[float, dict[str, Any]]]:
    """Train, and yield the validation accuracy and the state to save, after each epoch.

    `restore(model, optimizer, schedule)` loads a checkpoint into them, and returns the number of finished epochs.
    """
    import nets
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(config.seed)
    batches = iter_loader_batches if config.data_loader else iter_tensor_batches
    has_bfloat16 = config.device == "cuda" or torch.cpu._is_avx512_bf16_supported()
    precision = torch.autocast(config.device, torch.bfloat16, enabled=config.low_precision and has_bfloat16)
    model = getattr(nets, config.model)()
    for layer in model.modules():
        if config.init_std and isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=config.init_std)
    model.to(config.device, memory_format=torch.channels_last if config.low_precision else torch.preserve_format)
    optimizer = torch.optim.SGD(model.parameters(), config.lr, momentum=0.9, weight_decay=config.weight_decay)
    steps = config.epochs * (len(data[0][0]) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)
    start_epoch = restore(model, optimizer, schedule) if restore else 0
    for _ in range(start_epoch, config.epochs):
        model.train()
        for images, labels in batches(data[0], True, config.device):
            with precision:
                loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=config.smoothing)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad(), precision:
            correct = sum((model(x).argmax(1) == y).sum() for x, y in batches(data[1], False, config.device))
        yield int(correct) / VALIDATION_COUNT, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
