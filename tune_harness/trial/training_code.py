"""The user's optimizers, schedules and losses of a search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tune_harness.cache import Cache
from tune_harness.errors import InputError
from tune_harness.space import Config
from tune_harness.space.names import is_reference
from tune_harness.training.arguments import UserCallables
from tune_harness.usercode import Code, compute_fingerprint

SECTIONS = ("optimizer", "schedule", "loss")


@dataclass(frozen=True)
class TrainingCode:
    """Loads the callables. It pickles, and works on any node whose cache has the entries of `codes`."""

    codes: Mapping[tuple[str, str], Code] = field(default_factory=dict)
    """By section and reference."""

    @classmethod
    def locate(cls, configs: Sequence[Config], cache: Cache, format_version: int) -> TrainingCode:
        """Put the code that any of `configs` refers to into `cache`.

        Raises:
            InputError: A reference is invalid.
        """
        keys = dict.fromkeys(key for config in configs for key in _list_references(config))
        return cls({key: Code.locate(key[1], cache, f"{key[0]}.name", format_version) for key in keys})

    @property
    def fingerprints(self) -> dict[str, str]:
        """One for each section that refers to code."""
        parts: dict[str, list[str]] = {}
        for (section, _), code in self.codes.items():
            parts.setdefault(section, []).append(code.fingerprint)
        return {section: compute_fingerprint(sorted(values)) for section, values in parts.items()}

    def load(self, config: Config, cache: Cache) -> UserCallables:
        """Return the callables of `config` with unmodified module state. The next task and model share the import.

        Raises:
            InputError: An import failed, or its result is not callable.
        """
        targets: dict[str, Any] = {}
        for section, name in _list_references(config):
            target = targets[section] = self.codes[section, name].load_fresh(cache, reserve=True)
            if not callable(target):
                raise InputError(f"{section}.name: '{name}' is a {type(target).__name__}, but must be callable.")
        return UserCallables(**targets)


def _list_references(config: Config) -> list[tuple[str, str]]:
    return [(section, name) for section in SECTIONS if is_reference(name := getattr(config, section).name)]
