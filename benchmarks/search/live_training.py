"""Training a workload's configs in this process, an epoch at a time."""

import argparse
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from tune_harness.cache import Cache
from tune_harness.space import Config, Space
from tune_harness.tasks.request import DataRequest
from tune_harness.training.evaluation import evaluate_model
from tune_harness.training.loop import DivergenceError
from tune_harness.trial.components import TrialComponents
from tune_harness.trial.device import set_thread_count
from tune_harness.trial.trainer_factory import TrainerFactory

WORKLOADS = Path(__file__).with_name("workloads")
_WEIGHTS = "weights.pt"

Curve = Iterator[dict[str, float]]
"""Each epoch's `raw` accuracy and `loss`, its `averaged` accuracy if asked for, and with the last the `test` accuracy.

It ends early where the training diverges.
"""


def add_data_option(parser: argparse.ArgumentParser, flag: str, *, required: bool = False) -> None:
    help_text = "the path of each data set that a workload names: fashion or cifar. Fine-tuning needs both"
    parser.add_argument(
        flag, nargs="+", type=lambda pair: pair.split("=", 1), metavar="NAME=PATH", help=help_text, required=required
    )


def load_workload(workload: str) -> Space:
    """Load a workload. Its data and initial weights are only names, which `resolve_data` replaces."""
    return Space.load(WORKLOADS / f"{workload}.yaml")


def resolve_data(space: Space, paths: Mapping[str, str]) -> Space:
    overrides: list[tuple[str, object]] = [("data.source", paths[space.base.data.source])]
    if space.base.model.weights:
        overrides.append(("model.weights", _get_pretrained_weights(paths["fashion"])))
    return space.apply_overrides(overrides)


def create_factory(components: TrialComponents, device: str) -> TrainerFactory:
    set_thread_count(1)
    return TrainerFactory(
        components, Cache.open(), torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
    )


def train_config(factory: TrainerFactory, config: Config, averaged_epochs: Collection[int]) -> Curve:
    trainer = factory.create_trainer(config, factory.choose_precision(config), averaged_epochs)
    with suppress(DivergenceError):
        while trainer.epoch < config.epochs:
            epoch = trainer.train_until()
            scores = {"raw": epoch.row["val_accuracy"], "loss": epoch.row["val_loss"]}
            if epoch.averaged:
                scores["averaged"] = epoch.averaged["val_accuracy"]
            if trainer.epoch == config.epochs:
                scores["test"] = evaluate_model(trainer.task, trainer.model, "test", trainer.device)["accuracy"]
            yield scores


def _get_pretrained_weights(source: str) -> Path:
    """Return the weights to fine-tune: the small convnet after two epochs on the source, as 3x16x16 images."""
    values = {"data": {"source": source, "size": 16}, "model": "small.py:convnet", "epochs": 2}
    config = Space.load(values, (), WORKLOADS).base
    components = TrialComponents.open(config, Cache.open())
    request = DataRequest(config.data, {}, Cache.open(), replace(components.model.needs, channels=3))
    components = replace(components, data=request.images())
    key = f"pretrained-{components.data.fingerprint}-{components.model.fingerprint}"
    return (
        Cache.open().ensure_entry(
            key, lambda directory: _train_initial_weights(components, config, directory / _WEIGHTS)
        )
        / _WEIGHTS
    )


def _train_initial_weights(components: TrialComponents, config: Config, path: Path) -> None:
    factory = create_factory(components, config.device)
    trainer = factory.create_trainer(config, factory.choose_precision(config))
    for _ in range(config.epochs):
        trainer.train_until()
    head = list(trainer.model.state_dict())[-1].rpartition(".")[0]
    torch.save(
        {name: tensor.cpu() for name, tensor in trainer.model.state_dict().items() if not name.startswith(head)}, path
    )
