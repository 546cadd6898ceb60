"""The metrics of a task: their directions, and the metrics that hold their confidence intervals."""

from collections.abc import Mapping
from dataclasses import dataclass

INTERVAL_SUFFIX = "_ci95"

PARAMETER_COUNT = "parameter_count"
LATENCY_MS = "latency_ms"
MEASUREMENT_NAMES = (PARAMETER_COUNT, LATENCY_MS)
"""The properties of a model that training does not change. The built-in loop measures them before the first step."""


def get_interval_name(metric_name: str) -> str:
    """Return the name under which a task reports the half-width of a metric's 95% confidence interval.

    Args:
        metric_name: A metric with or without its split and source, such as `accuracy` or `val_accuracy/omniglot`.

    Returns:
        The name with the same split and source, such as `accuracy_ci95` or `val_accuracy_ci95/omniglot`.
    """
    name, separator, source = metric_name.partition("/")
    return f"{name}{INTERVAL_SUFFIX}{separator}{source}"


@dataclass(frozen=True)
class Metric:
    """A number that is reported for each epoch."""

    name: str
    """The key in an epoch's metrics, such as `val_accuracy`."""
    mode: str
    """Whether the metric is best at its "max" or at its "min"."""

    @property
    def interval_name(self) -> str:
        """The key of the half-width of the 95% confidence interval. A task need not report one."""
        return get_interval_name(self.name)


def list_epoch_metrics(task_metric_modes: Mapping[str, str]) -> list[Metric]:
    """Return the metrics that can rank a trial. The first is the default.

    Args:
        task_metric_modes: The mode of each metric of the task's `evaluate`, by its name without a split.
    """
    validation_metrics = [Metric(f"val_{name}", mode) for name, mode in task_metric_modes.items()]
    return [*validation_metrics, Metric("train_loss", "min")]
