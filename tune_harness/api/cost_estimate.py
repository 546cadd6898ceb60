"""The part of a dry run that describes the built-in loop's data and model, and measures a trial's cost."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tune_harness.api.options import Options
from tune_harness.cache import Cache
from tune_harness.display.describe import describe_classes, describe_data
from tune_harness.engine.cluster import count_usable_cores
from tune_harness.errors import HarnessError, InputError
from tune_harness.search.jobs import Job
from tune_harness.space import Config, Params, Space
from tune_harness.space.durations import format_duration
from tune_harness.space.variants import find_variant_index
from tune_harness.training.evaluation import evaluate_model
from tune_harness.training.loop import DivergenceError, Trainer
from tune_harness.trial.device import set_thread_count
from tune_harness.trial.loop_runner import LoopRunnerFactory, LoopWorkload
from tune_harness.trial.preflight import PreflightResult
from tune_harness.trial.runner import WorkloadDescription
from tune_harness.trial.variants import prefix_errors, split_space
from tune_harness.usercode import describe_failure

_WARM_UP_STEPS = 3
_TIMED_SECONDS = 2.0
"""For all model variants together."""
_QUANTILE_COUNT = 120


@dataclass(frozen=True)
class _Cost:
    epoch_seconds: float
    megabytes: float
    """The size of a checkpoint."""
    precision: str


def describe_components(
    space: Space, workload: LoopWorkload, results: Sequence[PreflightResult], description: WorkloadDescription
) -> list[str]:
    """Return lines that describe the data, each model variant, and the notices of the preflight checks."""
    summary = description.manifest_fields["data"]
    lines = [f"Data:    {describe_data(space, summary)}"]
    if summary.get("classes"):
        lines.append(f"Classes: {describe_classes(summary['classes'])}")
    for variant, components, result in zip(space.list_model_variants(), workload.components, results, strict=True):
        label = variant.label if len(results) > 1 else components.model.label
        groups = ", ".join(f"{name} {count:,}" for name, count in result.parameters.items())
        lines.append(f"Model:   {label}, {sum(result.parameters.values()):,} parameters: {groups}")
    lines += [f"Note:    {notice}" for notice in description.notices]
    return lines


def estimate_cost(space: Space, config: Config, workload: LoopWorkload, cache: Cache, options: Options) -> list[str]:
    """Return lines with the search's time and disk use, from some timed steps of each model variant.

    Args:
        space: The space.
        config: The first trial's config. It is timed for its own variant, and a median config for each other one.
        workload: The opened space.
        cache: Holds its entries.
        options: The options of the launch.

    Raises:
        InputError: A config fails to train.
    """
    threads = options.cpus_per_trial or 1
    set_thread_count(threads)
    if torch.cuda.is_available() and config.device != "cpu" and options.gpus != 0:
        device = torch.device("cuda")
        slot_count = min(space.trials, torch.cuda.device_count())
    else:
        device = torch.device("cpu")
        slot_count = min(space.trials, max(1, count_usable_cores() // threads))
    variants = space.list_model_variants()
    configs = [subspace.get_config(_get_quantile_params(subspace, 0.5)) for subspace in split_space(space)]
    configs[find_variant_index(variants, config)] = config
    runner_factory = LoopRunnerFactory(variants, workload.components, cache, device)
    costs = []
    for variant, variant_config in zip(variants, configs, strict=True):
        try:
            with prefix_errors(variant, len(variants)):
                costs.append(_measure_cost(runner_factory, variant_config, _TIMED_SECONDS / len(variants)))
        except DivergenceError:
            return [
                "The first config diverges within its first steps, so there is no estimate. Try lower learning rates."
            ]
    epoch_seconds = statistics.fmean(cost.epoch_seconds for cost in costs)
    megabytes = max(cost.megabytes for cost in costs)
    total_seconds = epoch_seconds * _compute_mean_epoch_count(space) * math.ceil(space.trials / slot_count)
    max_megabytes = megabytes * _count_checkpoints(space, slot_count)
    hardware = "GPU" if device.type == "cuda" else "CPU"
    precision = " or ".join(dict.fromkeys(cost.precision for cost in costs))
    return [
        f"Time:    about {epoch_seconds:.2g}s an epoch on this machine's {hardware} in {precision}, and "
        f"{format_duration(total_seconds)} in all with {slot_count} at a time if no trial is pruned",
        f"Disk:    {megabytes:,.1f} MB a checkpoint, and about {max_megabytes:,.1f} MB at most",
    ]


def _measure_cost(runner_factory: LoopRunnerFactory, config: Config, timed_seconds: float) -> _Cost:
    try:
        trainer = runner_factory.create_runner(Job("", config)).trainer
        epoch_seconds = _measure_epoch_seconds(trainer, timed_seconds)
        return _Cost(epoch_seconds, sum(map(len, trainer.save().values())) / 1e6, trainer.precision)
    except HarnessError, DivergenceError:
        raise
    except Exception as error:
        raise InputError(f"The first config failed to train: {describe_failure(error)}") from error


def _get_quantile_params(space: Space, quantile: float) -> Params:
    return space.sample_params(lambda domain: domain.from_quantile(quantile))


def _compute_mean_epoch_count(space: Space) -> float:
    quantiles = ((index + 0.5) / _QUANTILE_COUNT for index in range(_QUANTILE_COUNT))
    return statistics.fmean(space.get_epoch_count(_get_quantile_params(space, quantile)) for quantile in quantiles)


def _count_checkpoints(space: Space, slot_count: int) -> int:
    """Return the largest number of checkpoints that the search keeps at once."""
    policy = space.base.checkpoints
    trial_count = space.trials
    if policy.keep_trials != "all":
        trial_count = min(trial_count, policy.keep_trials + slot_count)
    periodic_count = space.max_epoch_count // policy.keep_every if policy.keep_every else 0
    return trial_count * min(space.max_epoch_count, 2 + periodic_count)


def _measure_epoch_seconds(trainer: Trainer, timed_seconds: float) -> float:
    """Return the seconds of an epoch with its validation, extrapolated from some of its steps."""
    while trainer.epoch * trainer.steps + trainer.steps_done < _WARM_UP_STEPS:
        trainer.train_until(0)
    first_step = trainer.steps_done
    start_time = time.monotonic()
    has_validated = trainer.train_until(timed_seconds) is not None
    end_time = time.monotonic()
    step_count = (trainer.steps_done or trainer.steps) - first_step
    evaluate_model(trainer.task, trainer.model, "val", trainer.device)
    validation_seconds = time.monotonic() - end_time
    training_seconds = end_time - start_time
    if has_validated:
        training_seconds = max(0, training_seconds - validation_seconds)
    return training_seconds * trainer.steps / step_count + validation_seconds
