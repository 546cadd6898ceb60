"""One trial's config: a space with every domain replaced by a value."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, Self, cast

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from tune_harness.space.data import DataSpec
from tune_harness.space.durations import parse_duration
from tune_harness.space.model import ModelSpec
from tune_harness.space.names import LossName, OptimizerName, ScheduleName, is_reference
from tune_harness.space.section import NonNegative, NonNegativeInt, Number, Positive, PositiveInt, Section

SHORT_FORMS = {
    "data": "source",
    "model": "name",
    "task": "name",
    "optimizer": "name",
    "schedule": "name",
    "init": "name",
    "loss": "name",
}
"""`model: X` is short for `model: {name: X}`."""


_KEYS_BY_NAME = {
    "optimizer": {"sgd": ["momentum", "nesterov"], "adam": ["betas"], "adamw": ["betas"]},
    "schedule": {"multistep": ["milestones", "gammas"], "callable": ["args"]},
    "loss": {"callable": ["args"]},
    "init": {"normal": ["std"]},
}
"""For each section, the keys that apply only with certain values of its `name`. "callable" is any reference."""


def _normalize_keyword(value: Any) -> Any:
    if value is None:
        return "none"
    return value.lower() if isinstance(value, str) else value


def _parse_none(value: Any) -> Any:
    return None if _normalize_keyword(value) == "none" else value


def _check_epochs(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"([\d.]+(?:e-\d+)?)\s*%", value)) and float(match[1]) <= 100:
        return f"{match[1]}%"
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return value
    raise ValueError("must be a number of epochs from 0, or a percentage of them from 0% to 100%")


def _check_duration(value: str | float) -> str | float:
    parse_duration(value)
    return value


Keyword = BeforeValidator(_normalize_keyword)
Epochs = Annotated[int | float | str, BeforeValidator(_check_epochs)]
BelowOne = Annotated[Number, Field(ge=0, lt=1)]


def convert_to_epochs(value: float | str, epochs: int) -> Fraction:
    """Convert a number of epochs, or a percentage of `epochs`, exactly, so that 70% of 10 epochs is 7."""
    return Fraction(value[:-1]) * epochs / 100 if isinstance(value, str) else Fraction(str(value))


class TaskSpec(Section):
    """The task's name beside its own keys, which the task checks."""

    model_config = ConfigDict(extra="allow")
    name: Any = "classify"
    """`classify`, `few_shot`, `generate`, `module:Class` or `file.py:Class`."""

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class OptimizerSpec(Section):
    name: OptimizerName = "sgd"
    """A class of `torch.optim`, such as `adamw` or `rmsprop`, `package.module:Class` or `file.py:callable`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further keyword arguments for the optimizer."""
    momentum: BelowOne = 0.9
    """For sgd."""
    nesterov: bool = False
    """For sgd."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """For adam and adamw."""
    weight_decay: NonNegative = 5e-4
    """Biases and norm layers get none."""

    @model_validator(mode="after")
    def _check_args(self) -> Self:
        own_keys = {key: f"optimizer.{key}" for key in ("weight_decay", *_KEYS_BY_NAME["optimizer"].get(self.name, []))}
        own_keys |= {"lr": "lr", "params": "groups"}
        if duplicates := [key for key in self.args if key in own_keys]:
            raise ValueError(f"args must not contain {duplicates[0]}. Set {own_keys[duplicates[0]]}")
        return self


class ScheduleSpec(Section):
    name: ScheduleName = "cosine"
    """How the learning rates decay after the warm-up: `cosine`, `multistep`, `constant` or `file.py:callable`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """For a callable: its keyword arguments."""
    warmup_epochs: Epochs = 0
    """Epochs, or a percentage of them such as 10%."""
    per: Annotated[Literal["step", "epoch"], Keyword] = "step"
    """How often the rates change."""
    milestones: Annotated[list[Epochs], Field(min_length=1)] = Field(default=["50%", "75%"])
    """For multistep: epochs or percentages at which the rates drop."""
    gammas: NonNegative | list[NonNegative] = 0.1
    """For multistep: the factor at each milestone, or one for all."""


class LossSpec(Section):
    name: LossName | None = None
    """`file.py:callable` or `package.module:callable`, called with `(outputs, targets)`. By default the task's loss."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the loss."""


class InitSpec(Section):
    name: Annotated[Literal["default", "normal", "xavier", "kaiming"], Keyword] = "default"
    """How convolutions and linear layers start. `default` leaves it to the model."""
    std: Positive = 0.02
    """For normal."""


class Constraint(Section):
    """Inclusive bounds on one metric."""

    min: Number | None = Field(default=None, exclude_if=lambda bound: bound is None)
    max: Number | None = Field(default=None, exclude_if=lambda bound: bound is None)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.keys() - {"min", "max"} or all(v is None for v in values.values()):
            raise ValueError("must be a mapping with min, max or both, such as {max: 5}")
        return values

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError("min must not exceed max")
        return self

    @property
    def low(self) -> float:
        return -math.inf if self.min is None else self.min

    @property
    def high(self) -> float:
        return math.inf if self.max is None else self.max

    def is_satisfied(self, value: float) -> bool:
        """Return whether `value` is within the bounds. NaN is not."""
        return self.low <= value <= self.high


class SearchSpec(Section):
    trials: PositiveInt | None = None
    """By default 24, or each combination of a space of grids."""
    metric: str | None = None
    """What ranks the trials. By default the task's first, such as val_accuracy."""
    mode: Annotated[Literal["max", "min"], Keyword] | None = None
    """By default the metric's own direction."""
    sampler: Annotated[Literal["auto", "random", "grid", "tpe"], Keyword] = "auto"
    """How configs are sampled."""
    stop: Annotated[Literal["auto", "none", "asha"], Keyword] = "auto"
    """How trials are pruned."""
    confirm: NonNegativeInt = 0
    """The number of new seeds on which the top trials are retrained before the best is selected."""
    warm_start: str | None = None
    """An earlier experiment to learn from: a directory or an s3:// URL."""
    trial_timeout: Annotated[str | float, AfterValidator(_check_duration)] | None = None
    """A duration. A trial that trains for longer is stopped and fails."""
    constraints: dict[str, Constraint] = Field(default_factory=dict)
    """Bounds that the best trial must satisfy, by metric, such as `{latency_ms: {max: 5}}`."""

    @property
    def bounds(self) -> tuple[tuple[str, float, float], ...]:
        """The constraints as (metric, low, high), with infinity for an unset bound."""
        return tuple((name, constraint.low, constraint.high) for name, constraint in self.constraints.items())

    def find_violated_constraints(self, metrics: Mapping[str, Any]) -> list[str]:
        """Return the names of the constraints that `metrics` violate. A metric that is absent or None is skipped."""
        return [
            name
            for name, constraint in self.constraints.items()
            if metrics.get(name) is not None and not constraint.is_satisfied(metrics[name])
        ]


class CheckpointsSpec(Section):
    keep_every: NonNegativeInt = 0
    """Keep every Nth epoch, besides a trial's latest and best."""
    keep_trials: Annotated[PositiveInt | Literal["all"], Keyword] = 3
    """How many of the best ended trials keep their checkpoints."""
    every: Annotated[str | float, AfterValidator(_check_duration)] = "10m"
    """The longest time without a checkpoint inside an epoch."""


class BaseConfig(Section):
    """The keys that every kind of space has."""

    description: str = ""
    """A comment. It has no effect."""
    epochs: PositiveInt = 10
    """The length of each trial. With objective or command, the number of reports, by default 1."""
    device: Annotated[Literal["auto", "cpu"], Keyword] = "auto"
    """`auto` uses a GPU where there is one."""
    seed: NonNegativeInt = 0
    """The seed of the sampler and of the trials."""
    search: SearchSpec = SearchSpec()
    """The trial count, the metric, the sampler and the pruner."""
    checkpoints: CheckpointsSpec = CheckpointsSpec()
    """The frequency and the retention of checkpoints."""

    @property
    def warmup_epochs(self) -> Fraction:
        """The length of the learning rate warm-up in epochs. It is 0 unless the built-in loop has one."""
        return Fraction(0)

    @classmethod
    def make_default(cls) -> Self:
        """Return an unvalidated config with every default, for comparison with the values of a space."""
        return cast(Self, cls.model_construct())

    def get_inactive_keys(self) -> dict[tuple[str, str], str]:
        """Return each (section, key) that has no effect on this trial, with the setting that disables it."""
        return {}

    def to_json_dict(self) -> dict[str, Any]:
        """Return the config as JSON values, without the inactive keys, so that it is a valid space itself."""
        values = self.model_dump(mode="json", fallback=make_placeholder)
        for section, key in self.get_inactive_keys():
            del values[section][key]
        # The base class's fields are serialized first, but a space reads better with its own kind's keys first.
        for key in BaseConfig.model_fields:
            if key != "description":
                values[key] = values.pop(key)
        return values


class Config(BaseConfig):
    """The config of a trial of the built-in loop."""

    task: TaskSpec = TaskSpec()
    """The task, with the task's own keys."""
    data: DataSpec
    """The samples and their split."""
    model: ModelSpec = ModelSpec()
    """The network."""
    batch_size: PositiveInt = 128
    """Samples in each step of the optimizer."""
    micro_batch_size: Annotated[PositiveInt | None, BeforeValidator(_parse_none)] = None
    """Samples in each forward pass, where a full batch does not fit in memory."""
    optimizer: OptimizerSpec = OptimizerSpec()
    """The optimizer and its settings."""
    groups: list[Annotated[Literal["body", "head"], Keyword]] | dict[str, str] = Field(default=["body", "head"])  # type: ignore[assignment]
    """`body` and `head`, or names with patterns of parameters. The first that matches counts."""
    lr: NonNegative | list[NonNegative] = 0.05
    """One learning rate for all groups, or a list with one for each."""
    schedule: ScheduleSpec = ScheduleSpec()
    """The learning rate schedule."""
    loss: LossSpec = LossSpec()
    """The training loss."""
    label_smoothing: BelowOne = 0.0
    """The fraction of the target that is spread over all classes."""
    init: InitSpec = InitSpec()
    """The initial weights."""
    clip_norm: Annotated[Positive | None, BeforeValidator(_parse_none)] = None
    """The largest global L2 norm of the gradients."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], Keyword] = "auto"
    """Of training. Validation is always in float32."""
    fast_paths: bool = True
    """Allow the speed-ups that were checked against the plain model."""
    cuda_graph: bool = True
    """On a GPU, replay the full training step as one CUDA graph where the model allows it."""
    compile: bool = False
    """Train through torch.compile."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: expand_short_form(key, value) for key, value in values.items()}

    @model_validator(mode="after")
    def _check_across_keys(self) -> Self:
        names = list(self.groups)
        schedule = self.schedule
        if not names or len(set(names)) < len(names):
            raise ValueError(f"groups is {names}, but must name one group or more, each once")
        if len(self.rates) != len(names):
            raise ValueError(
                f"lr lists {len(self.rates)} rates, but groups has {len(names)} ({', '.join(names)}). "
                "Give one rate for each group, or one number for all"
            )
        if self.warmup_epochs > self.epochs:
            raise ValueError(f"schedule.warmup_epochs is {schedule.warmup_epochs}, but epochs is only {self.epochs}")
        gamma_count = len(schedule.gammas) if isinstance(schedule.gammas, list) else 1
        if schedule.name == "multistep" and gamma_count not in (1, len(schedule.milestones)):
            raise ValueError(
                f"schedule.gammas lists {gamma_count} values for {len(schedule.milestones)} milestones. "
                "Give one for each milestone, or one number for all"
            )
        if self.data.train_on_val and self.search.metric != "train_loss":
            raise ValueError("data.train_on_val leaves nothing to validate on, so search.metric must be train_loss")
        return self

    @property
    def warmup_epochs(self) -> Fraction:
        return convert_to_epochs(self.schedule.warmup_epochs, self.epochs)

    @property
    def rates(self) -> list[float]:
        """One learning rate for each group."""
        return self.lr if isinstance(self.lr, list) else [self.lr] * len(self.groups)

    @classmethod
    def make_default(cls) -> Self:
        return cls.model_validate({"data": ""})

    def get_inactive_keys(self) -> dict[tuple[str, str], str]:
        inactive = {}
        for section, keys_by_name in _KEYS_BY_NAME.items():
            name = getattr(self, section).name
            active_keys = keys_by_name.get("callable" if is_reference(name) else name, [])
            for keys in keys_by_name.values():
                for key in keys:
                    if key not in active_keys:
                        inactive[section, key] = f"{section}.name: {name}"
        return inactive


def expand_short_form(key: str, value: Any) -> Any:
    """Return the mapping that `value` abbreviates at `key`, or `value` itself if it is not a short form."""
    if key in SHORT_FORMS and not isinstance(value, dict):
        return {SHORT_FORMS[key]: value}
    return value


def make_placeholder(value: object) -> str:
    """Return the string that an experiment stores for an object that was passed from Python."""
    return f"<python {getattr(value, '__name__', type(value).__name__)}>"


def is_placeholder(value: object) -> bool:
    """Return whether `value` is a result of `make_placeholder`."""
    return isinstance(value, str) and value.startswith("<python ")
