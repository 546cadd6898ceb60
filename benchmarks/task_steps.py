"""Each task's training step beside a plain PyTorch loop that does the same work, on one CPU thread.

    python benchmarks/task_steps.py [--rounds 7] [--steps 40] [--precision fp32|auto] [TASK...]

Both sides draw batches, run the same model and loss, and take an Adam step on a cosine schedule. Neither validates.
The plain loop has its data ready as float tensors. They take turns, and the figures are medians of CPU time.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from tune_harness.cache import Cache
from tune_harness.space import Space
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.device import set_thread_count
from tune_harness.trial.model_builder import create_model
from tune_harness.trial.trainer_factory import TrainerFactory

Losses = Callable[[nn.Module], Iterator[Tensor]]
"""One epoch of a plain loop, as the loss of each step."""
Workload = tuple[dict[str, Any], Losses]

REGRESSION = Path(__file__).parent.parent / "examples/own_task/regression.py"
BATCH_SIZE = 64
VALIDATION_COUNT = 50
EPISODES = 4
WAYS = 5
QUERIES = 3
INNER_LR = 0.4


def write_random_images(path: Path, count: int, side: int = 28, classes: int = 10) -> tuple[str, Tensor, Tensor]:
    images, labels = torch.randint(256, (count, 1, side, side), dtype=torch.uint8), torch.arange(count) % classes
    np.savez(path, images=images[:, 0], labels=labels)
    return str(path), images / 255, labels


def iter_shuffled_batches(steps: int, *tensors: Tensor) -> Iterator[list[Tensor]]:
    for rows in torch.randperm(steps * BATCH_SIZE).split(BATCH_SIZE):
        yield [tensor[rows] for tensor in tensors]


def create_classify_workload(directory: Path, steps: int) -> Workload:
    source, images, labels = write_random_images(directory / "classify.npz", steps * BATCH_SIZE + VALIDATION_COUNT)

    def iter_losses(model: nn.Module) -> Iterator[Tensor]:
        return (functional.cross_entropy(model(x), y) for x, y in iter_shuffled_batches(steps, images, labels))

    return {"data": {"source": source, "val": VALIDATION_COUNT, "test": 0}, "model": "convnet"}, iter_losses


def create_joined_workload(directory: Path, steps: int) -> Workload:
    each = steps // 2
    sources = [
        write_random_images(directory / f"side{side}.npz", each * BATCH_SIZE + VALIDATION_COUNT, side)
        for side in (28, 20)
    ]

    def iter_losses(model: nn.Module) -> Iterator[Tensor]:
        loaders = [iter_shuffled_batches(each, images, labels) for _, images, labels in sources]
        for turn in torch.randperm(2 * each).remainder(2).tolist():
            images, labels = next(loaders[turn])
            yield functional.cross_entropy(model(images), labels)

    return {
        "data": {"source": [one[0] for one in sources], "val": VALIDATION_COUNT, "test": 0},
        "model": "convnet",
    }, iter_losses


def create_few_shot_workload(directory: Path, steps: int) -> Workload:
    classes, drawings = 40, 20
    source, images, _ = write_random_images(directory / "few_shot.npz", classes * drawings, classes=classes)
    by_class, labels = images.unflatten(0, (drawings, classes)).transpose(0, 1), torch.arange(WAYS)

    def compute_episode_loss(model: nn.Module) -> Tensor:
        chosen = [by_class[one, torch.randperm(drawings)[: 1 + QUERIES]] for one in torch.randperm(classes)[:WAYS]]
        support, queries = torch.stack([x[0] for x in chosen]), torch.cat([x[1:] for x in chosen])
        weights = dict(model.named_parameters())
        loss = functional.cross_entropy(model(support), labels)
        gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        adapted = {name: w - INNER_LR * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
        return functional.cross_entropy(functional_call(model, adapted, queries), labels.repeat_interleave(QUERIES))

    def iter_losses(model: nn.Module) -> Iterator[Tensor]:
        return (sum(compute_episode_loss(model) for _ in range(EPISODES)) / EPISODES for _ in range(steps))

    task = {"name": "few_shot", "ways": WAYS, "queries": QUERIES, "inner_lr": INNER_LR, "episodes": steps * EPISODES}
    model = {"name": "conv4", "args": {"width": 32, "strided": True}}
    return {"task": task, "data": source, "model": model, "batch_size": EPISODES}, iter_losses


def create_generate_workload(directory: Path, steps: int) -> Workload:
    source, images, _ = write_random_images(directory / "generate.npz", steps * BATCH_SIZE + VALIDATION_COUNT)

    def iter_losses(model: Any) -> Iterator[Tensor]:
        return (sum(model.loss(batch)).mean() for (batch,) in iter_shuffled_batches(steps, images))

    return {
        "task": "generate",
        "data": {"source": source, "val": VALIDATION_COUNT, "test": 0},
        "model": "vae",
    }, iter_losses


def create_own_task_workload(directory: Path, steps: int) -> Workload:
    steps *= 20  # each is very short
    table = torch.randn(steps * BATCH_SIZE + VALIDATION_COUNT, 11)
    np.savetxt(directory / "table.csv", table, delimiter=",", header="names")
    features, target = table[:, :-1].contiguous(), table[:, -1].contiguous()

    def iter_losses(model: nn.Module) -> Iterator[Tensor]:
        return (functional.huber_loss(model(x), y) for x, y in iter_shuffled_batches(steps, features, target))

    data = {"source": str(directory / "table.csv"), "val": VALIDATION_COUNT, "test": 0}
    return {"task": f"{REGRESSION}:Regression", "data": data, "model": f"{REGRESSION}:make_model"}, iter_losses


def compare(work: Workload, cache: Cache, rounds: int, precision: str) -> tuple[float, float]:
    """Return the seconds for a step of the harness and of the plain loop."""
    space, losses = work
    shared = {"batch_size": BATCH_SIZE, "optimizer": {"name": "adam", "weight_decay": 0}, "lr": 1e-3}
    config = Space.load(shared | space | {"epochs": rounds + 1, "precision": precision}).base
    components = TrialComponents.open(config, cache)
    factory = TrainerFactory(components, cache, torch.device("cpu"))
    trainer = factory.create_trainer(config, factory.choose_precision(config))
    trainer.task.evaluate = lambda model, split: {}

    model, _ = create_model(components.model, config, trainer.task, cache, factory.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.epochs * trainer.steps)

    def run_plain_epoch() -> None:
        seen = []
        for loss in losses(model):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            seen.append(loss.item())
        assert len(seen) == trainer.steps, "The two sides must take the same number of steps."

    _warm_up, *timed = [
        (measure_cpu_seconds(trainer.train_until), measure_cpu_seconds(run_plain_epoch)) for _ in range(config.epochs)
    ]
    harness_seconds, plain = (statistics.median(side) / trainer.steps for side in zip(*timed, strict=True))
    return harness_seconds, plain


def measure_cpu_seconds(run: Callable[[], object]) -> float:
    started = time.process_time()
    run()
    return time.process_time() - started


if __name__ == "__main__":
    tasks = {
        "classify": create_classify_workload,
        "joined": create_joined_workload,
        "few_shot": create_few_shot_workload,
        "generate": create_generate_workload,
        "own_task": create_own_task_workload,
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("tasks", nargs="*", default=list(tasks), help=", ".join(tasks))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--precision", choices=["fp32", "auto"], default="fp32", help="the harness's")
    arguments = parser.parse_args()
    set_thread_count(1)
    torch.manual_seed(0)
    print(f"{'task':10} {'harness ms':>11} {'plain ms':>9} {'harness / plain':>16}")
    with tempfile.TemporaryDirectory() as temp_directory:
        for name in arguments.tasks:
            work = tasks[name](Path(temp_directory), arguments.steps)
            harness_seconds, plain = compare(
                work, Cache.open(Path(temp_directory, "cache")), arguments.rounds, arguments.precision
            )
            print(
                f"{name:10} {harness_seconds * 1e3:11.3f} {plain * 1e3:9.3f} {harness_seconds / plain:16.2f}",
                flush=True,
            )
