"""The kinds of space: the built-in loop (`data`), a user's function (`objective`) and a user's program (`command`)."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from tune_harness.errors import InputError, format_suggestion
from tune_harness.space.command_template import TRIAL_PLACEHOLDERS, expand_argument, flatten_params, list_placeholders
from tune_harness.space.names import is_reference
from tune_harness.space.schema import BaseConfig, Config, SearchSpec, is_placeholder, make_placeholder
from tune_harness.space.section import PositiveInt
from tune_harness.space.validation import validate_section


def _check_objective(value: Any) -> Any:
    if callable(value) or is_placeholder(value) or is_reference(value):
        return value
    raise ValueError("must be file.py:callable, package.module:callable or, from Python, a callable")


def _serialize_objective(value: Any) -> str:
    return value if isinstance(value, str) else make_placeholder(value)


def _check_argument_vector(value: Any) -> Any:
    if isinstance(value, str):
        arguments = [word if re.fullmatch(r"[\w./=-]+", word) else repr(word) for word in shlex.split(value)]
        raise ValueError(f"must be a list of arguments, since no shell runs it. Write [{', '.join(arguments)}]")
    if not isinstance(value, list) or not value:
        raise ValueError("must be a list of a program and its arguments")
    return value


def _convert_argument(value: Any) -> str:
    if isinstance(value, dict) and list(value.values()) == [None]:
        raise ValueError(f'must be a string. YAML reads bare braces as a mapping, so write "{{{next(iter(value))}}}"')
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError("must be a number or a string without NUL characters")
    return str(value)


def _check_metric_pattern(pattern: str) -> str:
    try:
        group_count = re.compile(pattern).groups
    except (re.error, OverflowError) as error:
        raise ValueError(f"must be a regular expression: {error}") from None
    if group_count != 1:
        raise ValueError(f"must have exactly one capturing group, around the number, and has {group_count}")
    return pattern


class UserCodeConfig(BaseConfig):
    """The keys that `objective` and `command` spaces share."""

    params: dict[str, Any] = Field(default_factory=dict)
    """For objective and command: your own keys, nested or not, with values or domains."""
    epochs: PositiveInt = 1
    """The number of reports that a complete trial makes."""

    @model_validator(mode="after")
    def _require_metric(self) -> Self:
        if missing := [f"search.{key}" for key in ("metric", "mode") if not getattr(self.search, key)]:
            raise ValueError(
                f"{' and '.join(missing)} must be set in a space with objective or command, "
                "as in search: {metric: val_loss, mode: min}"
            )
        return self


class ObjectiveConfig(UserCodeConfig):
    """The config of a trial that calls a user's function."""

    objective: Annotated[Any, AfterValidator(_check_objective), PlainSerializer(_serialize_objective, when_used="json")]
    """Your training function: `file.py:callable` or `package.module:callable`. From Python also a callable."""


class CommandSearchSpec(SearchSpec):
    metric_pattern: Annotated[str, AfterValidator(_check_metric_pattern)] | None = None
    """For command: a regular expression whose one group captures the metric in a line of output."""


class CommandConfig(UserCodeConfig):
    """The config of a trial that runs a user's program."""

    command: Annotated[
        list[Annotated[str, BeforeValidator(_convert_argument)]], BeforeValidator(_check_argument_vector)
    ]
    """Your program and its arguments, with placeholders such as `{lr}`. No shell runs it."""
    working_directory: str
    """For command: the directory that it runs in. By default the space file's."""
    search: CommandSearchSpec = CommandSearchSpec()
    """The trial count, the metric, the sampler and the pruner."""

    @model_validator(mode="after")
    def _check_placeholders(self) -> Self:
        if reserved := [name for name in TRIAL_PLACEHOLDERS if name in self.params]:
            raise ValueError(
                f"params.{reserved[0]}: the placeholder {{{reserved[0]}}} is reserved for the trial's own value. "
                "Rename the param"
            )
        valid = [*flatten_params(self.params), *TRIAL_PLACEHOLDERS]
        if unknown := [name for name in list_placeholders(self.command) if name not in valid]:
            raise ValueError(
                f"command: unknown placeholder {{{unknown[0]}}}. {format_suggestion(unknown[0], valid)} "
                "A placeholder must be a key of params in every trial. Write '{{' and '}}' for literal braces"
            )
        return self


CONFIG_CLASSES: dict[str, type[BaseConfig]] = {"data": Config, "objective": ObjectiveConfig, "command": CommandConfig}
"""The config class of each kind of space, by the top-level key that selects it."""


def get_kind(values: Mapping[str, Any]) -> str:
    """Return the key of `CONFIG_CLASSES` that a space's `values` have, or "data" if they have none.

    Raises:
        InputError: `values` have several of these keys.
    """
    kinds = [kind for kind in CONFIG_CLASSES if kind in values] or ["data"]
    if len(kinds) > 1:
        raise InputError(
            f"The space has {' and '.join(kinds)}, but must have exactly one of data, objective or command."
        )
    return kinds[0]


def get_config_class(values: Mapping[str, Any]) -> type[BaseConfig]:
    """Return the config class for a space's `values`. See `get_kind`."""
    return CONFIG_CLASSES[get_kind(values)]


def validate_config(values: Mapping[str, Any]) -> Config | Any:
    """Validate `values`, which contain no domains.

    Returns:
        A `Config`, an `ObjectiveConfig` or a `CommandConfig`. Narrow it with `isinstance`.

    Raises:
        InputError: A key or a value is invalid.
    """
    kind = get_kind(values)
    for key in values:
        if key not in CONFIG_CLASSES[kind].model_fields:
            _reject_key_of_other_kind(key, kind)
    if kind != "command" and isinstance(values.get("search"), dict) and "metric_pattern" in values["search"]:
        raise InputError(f"search.metric_pattern applies only to a space with command, not to one with {kind}.")
    return validate_section(CONFIG_CLASSES[kind], values)


def format_command(config: CommandConfig, output_directory: str | os.PathLike[str], trial_id: str) -> list[str]:
    """Return the argument vector of one trial, to run without a shell in `config.working_directory`.

    Args:
        config: The trial's config, which gives the params, `{seed}` and `{epochs}`.
        output_directory: The value of `{output_directory}`.
        trial_id: The value of `{trial_id}`.
    """
    values = flatten_params(config.params) | {
        "output_directory": os.fspath(output_directory),
        "seed": config.seed,
        "epochs": config.epochs,
        "trial_id": trial_id,
    }
    return [expanded for argument in config.command for expanded in expand_argument(argument, values)]


def _reject_key_of_other_kind(key: str, kind: str) -> None:
    owners = [other for other, config_class in CONFIG_CLASSES.items() if key in config_class.model_fields]
    if owners == ["data"]:
        raise InputError(
            f"{key} is a key of the built-in loop, which a space with {kind} does not use. "
            f"To pass it to your code, write params.{key}."
        )
    if owners:
        raise InputError(f"{key} applies only to a space with {' or '.join(owners)}.")
