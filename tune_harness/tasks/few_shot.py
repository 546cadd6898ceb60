"""Few-shot classification with MAML (Finn, Abbeel and Levine, 2017)."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from tune_harness.data import SourceSplit, augment_images
from tune_harness.data.joined import interleave
from tune_harness.data.readers import upload
from tune_harness.errors import InputError
from tune_harness.models import get_logits
from tune_harness.seeds import EpochSeeds, derive_seed
from tune_harness.space.schema import TaskSpec
from tune_harness.space.section import NonNegative, NonNegativeInt, PositiveInt, StrictInt
from tune_harness.tasks.adaptation import InnerLoop, can_vectorize, enable_batch_statistics, get_inner_learning_rates
from tune_harness.tasks.base import Card, Context
from tune_harness.tasks.episode_data import EpisodeData, open_episode_data
from tune_harness.tasks.episodes import ClassPool, Episodes, EpisodeSize, apply_views, as_episodes, create_view_table
from tune_harness.tasks.images import ImageTask
from tune_harness.tasks.learner import Learner, Preprocessor
from tune_harness.tasks.request import DataRequest
from tune_harness.tasks.source import get_task_settings
from tune_harness.training.losses import smoothed_cross_entropy
from tune_harness.training.protocols import Batch

IntAboveOne = Annotated[StrictInt, Field(ge=2)]

_EPISODES_PER_CLASS = 5
# With larger images a CPU is faster on one episode at a time, which stays in its cache.
_MAX_VECTORIZED_PIXELS = 32 * 32


class FewShot(ImageTask):
    metrics: ClassVar = {"accuracy": "max", "loss": "min", "accuracy_ci95": "min"}

    def __init__(
        self,
        context: Context,
        ways: IntAboveOne = 5,
        shots: PositiveInt = 1,
        queries: PositiveInt = 5,
        inner_lr: NonNegative | list[NonNegative] = 0.4,
        inner_steps: PositiveInt = 1,
        first_order: bool = False,
        episodes: PositiveInt | None = None,
        rotations: bool = False,
        reflections: bool = False,
        invert: bool | Literal["auto"] = "auto",
        split_by: Literal["class", "folder"] = "class",
        eval_inner_steps: NonNegativeInt = 3,
        eval_episodes: IntAboveOne = 600,
        eval_ways: IntAboveOne | None = None,
        eval_shots: PositiveInt | None = None,
        eval_queries: PositiveInt | None = None,
    ) -> None:
        super().__init__(context)
        self._data: EpisodeData = context.data
        self._size = EpisodeSize(ways, shots, queries)
        self._episodes = episodes
        self._eval_episodes = eval_episodes
        self._inner_lr = inner_lr
        self._steps = inner_steps
        self._eval_steps = eval_inner_steps
        self._second_order = not first_order
        self._validate_settings(
            split_by, {"ways": eval_ways, "shots": eval_shots, "queries": eval_queries}, rotations, invert
        )
        self._preprocessor = Preprocessor(self._data.get_preprocessing(), invert).to(context.device)
        self._views = {
            source: create_view_table(part.shape[1], part.shape[2], rotations, reflections).to(context.device)
            for source, part in self._data.selections["train"].items()
        }
        self._pools = {
            source: ClassPool(part.labels, len(self._views[source]))
            for source, part in self._data.selections["train"].items()
        }
        self._data.check("train", self._size, views=max(map(len, self._views.values()), default=1))
        self._loop: InnerLoop | None = None

    @classmethod
    def open_data(cls, request: DataRequest) -> EpisodeData:
        return open_episode_data(request)

    def model_hints(self) -> Mapping[str, Any]:
        return {**super().model_hints(), "num_classes": max(self._size.ways, self._data.scored.ways)}

    def steps_per_epoch(self) -> int:
        return sum(self._count_steps_by_source())

    def batches(self, seeds: EpochSeeds) -> Iterable[Batch]:
        steps = self._count_steps_by_source()
        order_generator = np.random.default_rng(seeds.order)
        generator = torch.Generator().manual_seed(seeds.augment)
        epochs = [
            self._iter_meta_batches(*pair, order_generator, generator) for pair in zip(self._pools, steps, strict=True)
        ]
        return interleave(epochs, steps, [seeds.order])

    def get_example_batch(self) -> Batch:
        return tuple(tensor[:2] for tensor in super().get_example_batch())

    def loss(self, model: Any, batch: Batch) -> Tensor:
        support, support_labels, queries, query_labels = batch
        logits = self._get_inner_loop(model, support[0])(support, support_labels, queries)
        return smoothed_cross_entropy(logits.flatten(0, 1), query_labels.flatten(), self.context.config.label_smoothing)

    def evaluate(self, model: Any, split: str) -> Mapping[str, float]:
        parts = self.context.split(split).parts
        scores = {source: self._score_episodes(model, part, split) for source, part in parts.items()}
        return self.merge_source_metrics(
            _create_metrics(torch.cat(list(scores.values()))),
            {source: _create_metrics(values) for source, values in scores.items()},
        )

    def get_metric_modes(self) -> Mapping[str, str]:
        return self.merge_source_metrics(self.metrics, dict.fromkeys(self._data.selections["val"], self.metrics))

    def probe(self, model: Any) -> Tensor:
        images = self.get_example_batch()[0][0]
        output_count = self.model_hints()["num_classes"]
        with enable_batch_statistics(model):
            logits = get_logits(model(images))
        if logits.ndim != 2 or len(logits) != len(images) or logits.shape[1] < output_count:
            raise InputError(
                f"model: for {len(images)} images it gives an output of shape {list(logits.shape)}, but task.ways "
                f"needs {output_count} logits for each. Let it take num_classes, or set that in model.args."
            )
        return logits

    @classmethod
    def deploy(cls, model: nn.Module, card: Card) -> nn.Module:
        settings = get_task_settings(cls, TaskSpec(**card["config"]["task"]))
        zeros = torch.zeros(2, *card["input_shape"])
        rates = get_inner_learning_rates(model, settings["inner_lr"], card["config"]["groups"], zeros)
        loop = InnerLoop(model, rates, settings["eval_inner_steps"], card["model_hints"]["num_classes"])
        return Learner(loop, Preprocessor(card["preprocessing"], settings["invert"])).eval()

    def _validate_settings(
        self, split_by: str, scored: Mapping[str, int | None], rotations: bool, invert: bool | str
    ) -> None:
        data = self._data
        groups = list(self.context.config.groups)
        varying = [f"eval_{key}" for key, value in scored.items() if value not in (None, getattr(data.scored, key))]
        if split_by != data.split_by:
            varying.append("split_by")
        if varying:
            raise InputError(
                f"task.{varying[0]} can't be a domain, since all trials must be scored on the same episodes."
            )
        if isinstance(self._inner_lr, list) and len(self._inner_lr) != len(groups):
            raise InputError(
                f"task.inner_lr lists {len(self._inner_lr)} rates, but groups has {len(groups)} ({', '.join(groups)})."
            )
        for _, height, width in (part.shape for part in data.selections["train"].values()):
            if rotations and height != width:
                raise InputError(f"task.rotations needs square images, and these are {height}x{width}. Set data.size.")
        if invert is True and not data.values.unit_range:
            raise InputError("task.invert needs ordinary pixels (0..1 or 0..255), and the data holds other values.")

    def _count_steps_by_source(self) -> list[int]:
        classes = [len(pool) for pool in self._pools.values()]
        steps = (self._episodes or _EPISODES_PER_CLASS * sum(classes)) / self.context.config.batch_size
        return [max(1, round(steps * count / sum(classes))) for count in classes]

    def _iter_meta_batches(
        self, source: str, steps: int, order_generator: np.random.Generator, generator: torch.Generator
    ) -> Iterator[Episodes]:
        config = self.context.config
        part = self.context.split("train").parts[source]
        table = self._views[source]
        is_cropped = config.data.augment.crop or config.data.augment.resized_crop < 1
        crop_generator = generator if is_cropped else None
        for _ in range(steps):
            indices, views = map(
                torch.from_numpy, self._pools[source].draw(config.batch_size, self._size, order_generator)
            )
            # Inversion comes first, so that augmentation pads with the background value.
            images = self._preprocessor.invert(part.read_images(indices, crop_generator))
            if len(table) > 1:
                images = apply_views(images, table[upload(views, table.device)])
            images = augment_images(images.flatten(0, 2), config.data.augment, generator).unflatten(0, indices.shape)
            yield as_episodes(self._preprocessor.normalize(images), self._size.shots)

    def _get_inner_loop(self, model: nn.Module, images: Tensor) -> InnerLoop:
        if self._loop is None or self._loop.model is not model:
            rates = get_inner_learning_rates(model, self._inner_lr, self.context.config.groups, images)
            loop = InnerLoop(model, rates, self._steps, self._size.ways, self._second_order)
            is_faster = not images.is_cpu or math.prod(self._data.shape[1:]) <= _MAX_VECTORIZED_PIXELS
            self._loop = replace(loop, vectorized=is_faster and can_vectorize(loop, images))
        return self._loop

    def _score_episodes(self, model: nn.Module, part: SourceSplit, split: str) -> Tensor:
        """Return each episode's accuracy and loss."""
        config = self.context.config
        size = self._data.scored
        scores = []
        generator = np.random.default_rng(derive_seed(config.data.split_seed, f"{split} episodes"))
        indices, _ = ClassPool(part.labels).draw(self._eval_episodes, size, generator)
        for chunk in torch.from_numpy(indices).split(config.micro_batch_size or config.batch_size):
            *inputs, labels = as_episodes(self._preprocessor(part.read_images(chunk)), size.shots)
            trained = self._get_inner_loop(model, inputs[0][0])
            logits = replace(trained, steps=self._eval_steps, ways=size.ways, second_order=False)(*inputs).double()
            losses = functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
            scores.append(torch.stack([(logits.argmax(2) == labels).double(), losses], dim=2).mean(1))
        return torch.cat(scores).cpu()


def _create_metrics(scores: Tensor) -> dict[str, float]:
    accuracy, loss = scores.mean(0).tolist()
    return {"accuracy": accuracy, "loss": loss, "accuracy_ci95": 1.96 * scores[:, 0].std().item() / len(scores) ** 0.5}
