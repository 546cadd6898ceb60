"""The training loop. It can stop after any step and continue in another process, with identical results."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tune_harness import seeds
from tune_harness.experiment.checkpoints import Files
from tune_harness.experiment.ranking import EpochMetrics
from tune_harness.messages import get_logger
from tune_harness.seeds import EpochSeeds
from tune_harness.space import Config
from tune_harness.training import checkpoint
from tune_harness.training.arguments import UserCallables
from tune_harness.training.cuda_graph import CudaGraphResources, GraphedStep
from tune_harness.training.evaluation import prepare_inference, validate_model
from tune_harness.training.fallback import STEP_ERRORS, retry_step
from tune_harness.training.freezing import freeze_parameters
from tune_harness.training.meters import AverageMeter
from tune_harness.training.norm_history import NormHistory
from tune_harness.training.optimizations import Optimizations
from tune_harness.training.optimizer import ParameterGroup, list_parameter_groups
from tune_harness.training.protocols import Batch, TaskProtocol
from tune_harness.training.schedules import schedule_by_step
from tune_harness.training.step import TrainStep
from tune_harness.training.torch_optimizer import ScheduledOptimizer, create_optimizer
from tune_harness.training.user_loss import UserLoss
from tune_harness.training.user_schedule import UserSchedule
from tune_harness.usercode import describe_failure, fork_seeded_rng
from tune_harness.weights import Call, ModelStateCollector, TaskStateTracker, restore_attributes

logger = get_logger(__name__)

AVERAGING_HOOK = "average"
"""The name of the hook whose metrics become `EpochResult.averaged`."""


class DivergenceError(Exception):
    """The loss is no longer finite."""


@dataclass(frozen=True)
class EpochResult:
    row: EpochMetrics
    averaged: EpochMetrics | None
    """The validation metrics of the averaged weights, in the epochs for which they were requested."""


class TrainerHook(Protocol):
    """Code that runs during each epoch. It must leave the model's state as it found it."""

    def on_epoch_start(self, trainer: Trainer, state: Mapping[str, Any] | None) -> None:
        """Prepare for an epoch. `state` is the result of `state_dict` if the epoch continues from a checkpoint."""

    def on_step_end(self, trainer: Trainer) -> None:
        """Observe the model after a step. This must not synchronize with the device."""

    def on_epoch_end(self, trainer: Trainer) -> EpochMetrics | None:
        """Return the hook's metrics for the epoch, if it has any. Validation follows."""

    def state_dict(self) -> dict[str, Any] | None:
        """Return what a checkpoint inside an epoch must store."""


class Trainer:
    """Trains one model.

    Args:
        task: Supplies the batches, the loss and the metrics.
        model: A newly built model on `device`, to which `optimizations` have been applied.
        groups: The parameter names for each of the config's learning rates.
        config: The trial's settings.
        optimizations: The optimizations to train with.
        device: The device to train on.
        hooks: By the name under which checkpoints store their state.
        graph_resources: If given, the step is replayed as a CUDA graph where that computes the same.
        reference_calls: The calls of the model whose outputs each epoch's checkpoint stores.
        callables: The user's optimizer, schedule and loss, where `config` refers to them.

    Attributes:
        epoch: The number of completed epochs.
        steps_done: The number of completed steps of the current epoch.
        steps: The number of steps of each epoch.
    """

    def __init__(
        self,
        task: TaskProtocol,
        model: nn.Module,
        groups: Sequence[Sequence[str]],
        config: Config,
        optimizations: Optimizations,
        device: torch.device,
        *,
        hooks: Mapping[str, TrainerHook] | None = None,
        graph_resources: CudaGraphResources | None = None,
        reference_calls: Sequence[Call] = (),
        callables: UserCallables = UserCallables(),  # noqa: B008
    ) -> None:
        self.task = task
        self.model = model
        self.config = config
        self.device = device
        self.epoch = 0
        self.steps_done = 0
        self.steps = task.steps_per_epoch()
        frozen_names = [name for names, rate in zip(groups, config.rates, strict=True) if not rate for name in names]
        self._frozen_norms = freeze_parameters(model, frozen_names)
        self._loss: UserLoss | None = None
        self._create_update_rule(list_parameter_groups(model, groups, config.optimizer), callables)
        compute_loss = _compose_loss(task, self._loss) if self._loss else task.loss
        self.step = TrainStep(model, compute_loss, self._optimizer, config, optimizations, device)
        self.graph: GraphedStep | None = None
        if graph_resources and self.step.parameters and self._optimizer.is_capturable and self._loss is None:
            self.graph = GraphedStep(self.step, len(groups), graph_resources)
        self._hooks = hooks or {}
        self._state_collector = ModelStateCollector(model, reference_calls)
        self._task_state = TaskStateTracker(task)
        self._norm_history = NormHistory()
        self._loss_meter = AverageMeter()
        self._first_rates: list[float] = []
        self._remaining_steps: Iterator[tuple[Batch, Any]] | None = None
        self._loaded_epoch_state: dict[str, Any] = {}
        self._fallback_reasons: list[str] = []

    @property
    def precision(self) -> str:
        """The precision that the training step currently runs in: "bf16" or "fp32"."""
        return "bf16" if self.step.optimizations.bfloat16 else "fp32"

    @property
    def optimization_names(self) -> list[str]:
        """The optimizations that are currently enabled. The first steps decide whether "cuda_graph" stays."""
        names = self.step.optimizations.names
        if self.graph and not self.graph.rejection_reason:
            names.append("cuda_graph")
        return names

    @property
    def fallback_reasons(self) -> list[str]:
        """One message for each time that an optimization was disabled during training."""
        if self.graph and self.graph.rejection_reason:
            return [*self._fallback_reasons, f"Disabled cuda_graph, because {self.graph.rejection_reason}."]
        return list(self._fallback_reasons)

    def train_until(self, seconds: float = math.inf) -> EpochResult | None:
        """Train for at least one step, and at most to the end of the epoch.

        Args:
            seconds: The time after which to pause.

        Returns:
            The epoch's metrics after validation, or None after a pause inside the epoch.

        Raises:
            DivergenceError: The training or validation loss is not finite.
        """
        deadline = time.monotonic() + seconds
        self._remaining_steps = self._remaining_steps or self._start_epoch()
        is_cpu = self.device.type == "cpu"
        for batch, learning_rates in self._remaining_steps:
            loss = self._run_step(batch, learning_rates)
            self._loss_meter.update(loss.item() if is_cpu else loss)
            self.steps_done += 1
            for hook in self._hooks.values():
                hook.on_step_end(self)
            should_pause = time.monotonic() > deadline and self.steps_done < self.steps
            if is_cpu or should_pause:
                self._check_finite(float(self._loss_meter.sum), "training")
            if should_pause:
                return None
        return self._end_epoch()

    def save(self) -> Files:
        """Return the files of a checkpoint. At the end of an epoch they include the task's artifacts."""
        state = {
            "epoch": self.epoch,
            "optimizer": self._optimizer.state_dict(),
            "paths": asdict(self.step.optimizations),
            "norms": self._norm_history.state_dict(),
            "task": self._task_state.state_dict(),
        }
        if self._loss:
            state["loss"] = self._loss.state_dict()
        if self.steps_done:
            state["inside_epoch"] = self._loaded_epoch_state or self._get_epoch_state()
            return checkpoint.serialize_checkpoint(self._state_collector.collect(), state)
        with prepare_inference(self.model, self.device):
            files = checkpoint.serialize_checkpoint(self._state_collector.collect_with_reference(), state)
        with prepare_inference(self.model, self.device):
            return {**self.task.artifacts(self.model), **files}

    def load(self, files: Files) -> None:
        """Continue from the `files` of a checkpoint. An optimization that it was trained without is disabled."""
        state = checkpoint.deserialize_file(files, checkpoint.STATE_FILE)
        weights = checkpoint.deserialize_file(files, checkpoint.WEIGHTS_FILE)
        self.model.load_state_dict(weights)
        restore_attributes(self.model, weights)
        self._optimizer.load_state_dict(state["optimizer"])
        if self._loss and "loss" in state:
            self._loss.load_state_dict(state["loss"])
        current = self.step.optimizations
        self.step.set_optimizations(
            replace(
                current,
                channels_last=current.channels_last and state["paths"]["channels_last"],
                bfloat16=current.bfloat16 and state["paths"]["bfloat16"],
            )
        )
        if self.graph:
            self.graph.reset()
        self._task_state.load_state_dict(state.get("task", {}))
        self._norm_history.load_state_dict(state["norms"])
        self._loaded_epoch_state = state.get("inside_epoch", {})
        self.epoch = state["epoch"]
        self.steps_done = self._loaded_epoch_state.get("steps_done", 0)
        self._remaining_steps = None

    def set_training_mode(self) -> None:
        """Put the model in training mode, except for the norm layers of frozen groups."""
        self.model.train()
        for layer in self._frozen_norms:
            layer.eval()

    def _create_update_rule(self, groups: list[ParameterGroup], callables: UserCallables) -> None:
        """Create the user's loss, the optimizer and the schedule."""
        config = self.config
        schedule = None
        with nullcontext() if callables == UserCallables() else fork_seeded_rng(config.seed % 2**32):
            if callables.loss is not None:
                self._loss = UserLoss(callables.loss, config.loss.args, self.task.model_hints(), self.device)
                if groups and (parameters := self._loss.get_parameters()):
                    groups.append(ParameterGroup(parameters, groups[-1].rate_index, 0.0))
            if callables.schedule is not None:
                schedule = UserSchedule(callables.schedule, config, self.steps)
            modes = self.task.get_metric_modes() if schedule else {}
            self._optimizer = create_optimizer(groups, config, callables.optimizer, schedule, modes)
        decay = schedule.get_factor if schedule and schedule.is_factor_function else None
        self._schedule = schedule_by_step(config, self.steps, decay)

    def _run_step(self, batch: Batch, learning_rates: Any) -> Tensor:
        try:
            return (self.graph or self.step)(batch, learning_rates)
        except torch.OutOfMemoryError:
            raise
        except STEP_ERRORS as error:
            result = retry_step(self.step, batch, learning_rates)
            if result is None:
                raise
            loss, disabled_names = result
            self._fallback_reasons.append(
                f"Disabled {' and '.join(disabled_names)} in epoch {self.epoch + 1}, because step "
                f"{self.steps_done + 1} failed: {describe_failure(error)}"
            )
            logger.warning(self._fallback_reasons[-1])
            if self.graph:
                self.graph.reset()
            return loss

    def _get_epoch_state(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "first_rates": self._first_rates,
            "loss_sum": float(self._loss_meter.sum),
            "random": seeds.get_random_state(self.device),
            **{name: hook.state_dict() for name, hook in self._hooks.items()},
        }

    def _start_epoch(self) -> Iterator[tuple[Batch, Any]]:
        """Return the batch and the learning rates of each remaining step of the epoch."""
        state = self._loaded_epoch_state
        self._loaded_epoch_state = {}
        self.set_training_mode()
        self._loss_meter = AverageMeter(sum=state.get("loss_sum", 0.0), count=self.steps_done)
        for name, hook in self._hooks.items():
            hook.on_epoch_start(self, state.get(name))
        seeds.seed_globals(seeds.derive_seed(self.config.seed, "model", self.epoch), self.device)
        batches = iter(self.task.batches(EpochSeeds.for_epoch(self.config.seed, self.epoch)))
        for _ in islice(batches, self.steps_done):
            pass
        if state:
            seeds.restore_random_state(state["random"], self.device)
        first_step = self.epoch * self.steps
        first_rates = self._schedule(first_step)
        if isinstance(self._optimizer, ScheduledOptimizer):
            first_rates = state.get("first_rates") or self._optimizer.get_rates(first_rates)
        self._first_rates = first_rates
        learning_rates: Any = [self._schedule(first_step + step) for step in range(self.steps_done, self.steps)]
        if self.graph:
            learning_rates = torch.tensor(learning_rates, device=self.device)
        return zip(batches, learning_rates, strict=False)

    def _end_epoch(self) -> EpochResult:
        if self.steps_done != self.steps:
            raise ValueError(f"The task gave {self.steps_done} batches, but its steps_per_epoch() is {self.steps}.")
        train_loss = float(self._loss_meter.average)
        self._check_finite(train_loss, "training")
        self._norm_history.record(self.epoch + 1, self.model)
        hook_metrics = {name: hook.on_epoch_end(self) for name, hook in self._hooks.items()}
        # After the hooks, because a task may keep its last predictions for its artifacts.
        metrics = validate_model(self.task, self.model, self.device)
        self._check_finite(metrics.get("val_loss", 0.0), "validation")
        row = {"epoch": self.epoch + 1, "lr": self._first_rates, "train_loss": train_loss}
        if isinstance(self._optimizer, ScheduledOptimizer):
            self._optimizer.on_validation_end({"train_loss": train_loss, **metrics})
        if not self.config.data.train_on_val:
            row |= metrics
        self.epoch += 1
        self.steps_done = 0
        self._remaining_steps = None
        return EpochResult(row, hook_metrics.get(AVERAGING_HOOK))

    def _check_finite(self, loss: float | None, phase: str) -> None:
        if loss is None or not math.isfinite(loss):
            raise DivergenceError(f"the {phase} loss was not finite in epoch {self.epoch + 1}")


def _compose_loss(task: TaskProtocol, loss: UserLoss) -> Callable[[Any, Batch], Tensor]:
    return lambda model, batch: loss(*task.compute_loss_inputs(model, batch))
