"""How a search runs, apart from what it searches."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tune_harness.errors import InputError, format_option
from tune_harness.space.durations import parse_duration

_UNRECORDED_OPTIONS = ("gpus_per_trial", "cpus_per_trial", "address", "cache_dir")


@dataclass(frozen=True)
class Options:
    """The keywords that `run`, `resume` and `retrain` share. An invalid value raises `InputError`."""

    time_budget: str | float | None = None
    gpus_per_trial: float | str | None = None
    cpus_per_trial: int | None = None
    address: str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    retry_failed: bool = False
    tensorboard: bool = False
    callbacks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.cpus_per_trial is not None and self.cpus_per_trial < 1:
            raise InputError(f"{format_option('cpus_per_trial', self.cpus_per_trial)}: it must be at least 1.")
        _ = self.seconds, self.gpus

    def to_flags(self) -> list[str]:
        """Return the options that an experiment does not record, as flags for the command that resumes it."""
        flags = []
        for name in _UNRECORDED_OPTIONS:
            if (value := getattr(self, name)) is not None:
                flags += [f"--{name.replace('_', '-')}", str(value)]
        if self.tensorboard:
            flags.append("--tensorboard")
        return flags

    @property
    def seconds(self) -> float | None:
        """The time budget in seconds."""
        try:
            return None if self.time_budget is None else parse_duration(self.time_budget)
        except ValueError as error:
            raise InputError(f"{format_option('time_budget', self.time_budget)}: it {error}.") from None

    @property
    def gpus(self) -> float | None:
        """The GPUs of each trial, or None to decide by the cluster."""
        if self.gpus_per_trial in (None, "auto"):
            return None
        try:
            gpus = float(str(self.gpus_per_trial))
        except ValueError:
            gpus = -1
        if not (gpus == 0 or 0.01 <= gpus <= 1):
            raise InputError(
                f"{format_option('gpus_per_trial', self.gpus_per_trial)}: it must be 0, 1, a fraction such as 0.25, or "
                "auto. A trial trains on one GPU."
            )
        return gpus


def get_shorthand_overrides(
    data: Any = None,
    model: Any = None,
    task: Any = None,
    trials: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    warm_start: str | os.PathLike[str] | None = None,
    objective: Any = None,
) -> list[tuple[str, Any]]:
    """Return the dotted key and the value of each option that is given and stands for a key of the space."""
    if isinstance(data, list | tuple) and len(data) == 1:
        data = data[0]
    values = {
        "data.source": data,
        "model.name": model,
        "task.name": task,
        "search.trials": trials,
        "epochs": epochs,
        "seed": seed,
        "search.warm_start": warm_start,
        "objective": objective,
    }
    return [(key, value) for key, value in values.items() if value is not None]
