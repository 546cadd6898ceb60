"""The checks of a space that no single config can make: where domains occur, and whether each key has an effect."""

import math
from collections.abc import Sequence
from typing import Any

from tune_harness.errors import InputError
from tune_harness.space.command_template import list_placeholders
from tune_harness.space.domains import Domain, is_continuous
from tune_harness.space.keys import has_overlap, is_under
from tune_harness.space.kinds import CommandConfig
from tune_harness.space.overrides import LOCATIONS, USER_SECTIONS, is_location, map_leaves
from tune_harness.space.schema import BaseConfig, Config, convert_to_epochs

TUNABLE = (
    *("params", "epochs", "model", "data.size", "batch_size", "optimizer", "lr", "schedule"),
    *("label_smoothing", "init", "clip_norm", "data.augment", "data.args", "loss", "task"),
)
"""The keys at and under which a domain may occur, except for `task` itself and `task.name`."""


def is_tunable(path: str) -> bool:
    """Return whether a domain may occur at the dotted `path`."""
    return path not in ("task", "task.name") and is_under(path, *TUNABLE)


def check_values(values: dict[str, Any], domains: Sequence[Domain]) -> None:
    """Check that each of `domains` is allowed at its path, and that an experiment can store `values`.

    Raises:
        InputError: One of the checks fails.
    """
    keys = set()
    for domain in domains:
        if not is_tunable(domain.path):
            allowed = ", ".join(key for key in TUNABLE if key != "task")
            raise InputError(f"{domain.path} can't be a domain. Values under {allowed} and the task's keys can.")
        if domain.key in keys:
            raise InputError(f"{domain.path} is stated twice: as a nested key and as a key that contains a dot.")
        keys.add(domain.key)
    map_leaves(values, _check_serializable)


def check_configs(configs: Sequence[BaseConfig], domains: Sequence[Domain]) -> None:
    """Check that the sampler supports `domains`, and that each key has an effect on at least one of `configs`.

    Args:
        configs: The space's boundary configs.
        domains: The space's domains.

    Raises:
        InputError: One of the checks fails.
    """
    first = configs[0]
    if first.search.sampler == "grid" and (continuous := next(filter(is_continuous, domains), None)):
        raise InputError(
            f"search.sampler is 'grid', but {continuous.path} is {continuous.kind}, which has no grid. "
            "Use a list of values, or uniform with a step."
        )
    if isinstance(first, CommandConfig):
        _check_domains_are_used(first.command, domains)
    if isinstance(first, Config):
        if first.data.train_on_val and domains:
            raise InputError(
                f"{domains[0].path} is a domain, but data.train_on_val leaves nothing to compare trials on."
            )
        loop_configs = [config for config in configs if isinstance(config, Config)]
        _check_inactive_keys(loop_configs)
        _check_learning_rates(loop_configs)


def _check_serializable(key: str, value: Any) -> None:
    """Reject a value that JSON cannot hold, since an experiment could neither store it nor detect a change in it."""
    if is_location(key) or is_under(key, *LOCATIONS):
        return
    if not isinstance(value, str | int | float | None):
        raise InputError(
            f"{key} is {value!r}, but must be a number, a string, or a list or mapping of them. "
            "Bind other objects to the model, the task or the objective itself, as with functools.partial."
        )
    if is_under(key, *USER_SECTIONS) and isinstance(value, float) and not math.isfinite(value):
        raise InputError(
            f"{key} is {value!r}, but must be finite, since JSON has no such number. Use null or a string."
        )


def _check_domains_are_used(command: list[str], domains: Sequence[Domain]) -> None:
    used_paths = [name if name == "epochs" else f"params.{name}" for name in list_placeholders(command)]
    for domain in domains:
        if not any(has_overlap(domain.path, path) for path in used_paths):
            raise InputError(
                f"{domain.path} is a domain, but no argument of command uses it. "
                f'Add an argument with "{{{domain.path.removeprefix("params.")}}}".'
            )


def _check_inactive_keys(configs: list[Config]) -> None:
    for section, key in dict.fromkeys(inactive for config in configs for inactive in config.get_inactive_keys()):
        stating = [config for config in configs if key in getattr(config, section).model_fields_set]
        if stating and all((section, key) in config.get_inactive_keys() for config in stating):
            cause = stating[0].get_inactive_keys()[section, key]
            raise InputError(f"{section}.{key} would have no effect with {cause}.")


def _check_learning_rates(configs: list[Config]) -> None:
    if not any(any(config.rates) for config in configs):
        raise InputError("lr is 0 for every group, so nothing would be trained.")
    multistep = [config for config in configs if config.schedule.name == "multistep"]
    if multistep and all(
        convert_to_epochs(milestone, config.epochs) >= config.epochs
        for config in multistep
        for milestone in config.schedule.milestones
    ):
        raise InputError(
            f"schedule.milestones {multistep[0].schedule.milestones} would have no effect in "
            f"{max(config.epochs for config in multistep)} epochs. Use lower values, or percentages such as 75%."
        )
