"""A validated space: the set of configs that an experiment searches."""

import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tune_harness.space.checks import check_configs, check_values
from tune_harness.space.combinations import count_combinations
from tune_harness.space.domain_parser import parse_domains
from tune_harness.space.domains import Choice, Domain, Params, fill, is_continuous, serialize_domains, walk
from tune_harness.space.file import check_size, find_space, read_space_file
from tune_harness.space.keys import is_under
from tune_harness.space.kinds import get_config_class, validate_config
from tune_harness.space.overrides import assign_value, is_location, map_leaves, normalize_config
from tune_harness.space.schema import BaseConfig, Config, is_placeholder, make_placeholder
from tune_harness.space.variants import ModelVariant, list_model_variants

DEFAULT_TRIALS = 24
_RANDOM_BOUNDARY_SAMPLES = 32


class Space:
    """A tree of values and domains.

    The constructor takes values that were validated before, such as an experiment's. Use `load` for a user's input.

    `base` and `get_config` return an instance of `config_class`. They are annotated `Config | Any`, so that code for
    the built-in loop needs no cast. Code for another kind narrows with `isinstance`.
    """

    def __init__(self, values: Mapping[str, Any], name: str = "space") -> None:
        self.name = name
        self.config_class = get_config_class(values)
        self.tree: dict[str, Any] = {key: parse_domains(value, key, key) for key, value in values.items()}
        self.domains = {domain.key: domain for domain, _ in walk(self.tree)}

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str] | Mapping[str, Any],
        overrides: Iterable[tuple[str, Any]] = (),
        directory: Path | None = None,
    ) -> Space:
        """Read a space, apply overrides, validate it and fill in its defaults.

        Args:
            source: The name of a shipped space, a file or a mapping.
            overrides: Pairs of a dotted key and its new value.
            directory: The base of relative paths in a mapping and in `overrides`. By default the working directory.

        Raises:
            InputError: The space is invalid.
        """
        directory = directory or Path.cwd()
        if isinstance(source, Mapping):
            check_size(dict(source), "space")
            name = "space"
            source_directory = directory
        else:
            path = find_space(source)
            name = path.stem
            source_directory = path.absolute().parent
            source = read_space_file(path)
        values = normalize_config(source, source_directory)
        for key, value in overrides:
            assign_value(values, key, value, directory)
        if "command" in values and values.get("working_directory") is None:
            values["working_directory"] = os.path.abspath(source_directory)
        return cls(cls(values, name)._validate(), name)

    @property
    def is_builtin(self) -> bool:
        """Whether the built-in loop trains this space, as opposed to an `objective` or a `command`."""
        return self.config_class is Config

    @cached_property
    def base(self) -> Config | Any:
        """One valid config, from which to read the keys that cannot be domains."""
        return self.get_config(next(self.iter_boundary_params()))

    @cached_property
    def size(self) -> int | None:
        """The number of distinct configs, or None if a domain is continuous."""
        if any(map(is_continuous, self.domains.values())):
            return None
        return count_combinations(self.tree)

    @cached_property
    def trials(self) -> int:
        """The number of trials in a complete search."""
        grid_size = count_combinations(self.tree, grids_only=self.base.search.sampler != "grid")
        requested = self.base.search.trials or max(DEFAULT_TRIALS, grid_size)
        return min(requested, self.size or requested)

    @cached_property
    def max_epoch_count(self) -> int:
        """The epoch count of the longest trial that can be sampled."""
        return max(map(self.get_epoch_count, self.iter_boundary_params()))

    def sample_params(self, sample: Callable[[Domain], float]) -> Params:
        """Call `sample` for each domain that applies, given its previous results, and return the results by key."""
        params: Params = {}
        fill(self._root_domains, lambda domain: params.setdefault(domain.key, sample(domain)))
        return params

    @cached_property
    def _root_domains(self) -> list[Domain]:
        """The domains outside any choice. The sampler fills these for each candidate, without the rest of the tree."""
        return [domain for domain, conditions in walk(self.tree) if not conditions]

    def get_values(self, params: Params) -> dict[str, Any]:
        """Return the tree with each domain replaced by its value in `params`."""
        return _fill_params(self.tree, params)

    def get_config(self, params: Params) -> Config | Any:
        """Return the config of the trial with `params`.

        Raises:
            InputError: The config is invalid.
        """
        return validate_config(self.get_values(params))

    def get_epoch_count(self, params: Params) -> int:
        """Return `get_config(params).epochs` without building the config."""
        if "epochs" not in self.domains:
            return self.base.epochs
        return int(_fill_params(self.tree["epochs"], params))

    def get_sampled_values(self, params: Params) -> dict[str, Any]:
        """Return the values of the outermost domains in `params`, by dotted path."""
        values: dict[str, Any] = {}
        for key, domain in self.domains.items():
            if key in params and not is_under(domain.path, *values):
                values[domain.path] = _fill_params(domain, params)
        return values

    def list_model_variants(self) -> list[ModelVariant]:
        """Return each distinct model name, weights and image size of a validated space of the built-in loop.

        Raises:
            InputError: There are too many to prepare.
        """
        return list_model_variants(self.tree)

    def find_placeholders(self) -> dict[str, str]:
        """Return the keys whose Python object is missing from this stored space, each with its placeholder."""
        placeholders = {}

        def collect_placeholder(key: str, value: Any) -> None:
            if is_location(key) and is_placeholder(value):
                placeholders[key] = value

        map_leaves(self.to_dict(), collect_placeholder)
        return placeholders

    def iter_boundary_params(self) -> Iterator[Params]:
        """Yield params with each boundary value of each domain, then random mixtures, to expose invalid configs."""
        yield self._get_boundary_params({})
        for domain, conditions in walk(self.tree):
            for value in _list_boundary_values(domain)[1:]:
                yield self._get_boundary_params({**conditions, domain.key: value})
        if len(self.domains) > 1:
            generator = random.Random(0)
            for _ in range(_RANDOM_BOUNDARY_SAMPLES):
                yield self.sample_params(lambda domain: generator.choice(_list_boundary_values(domain)))

    def to_dict(self) -> dict[str, Any]:
        """Return the values as a space file states them. Objects from Python are kept."""
        return serialize_domains(self.tree)

    def to_json_dict(self) -> dict[str, Any]:
        """Return `to_dict()` with a placeholder for each object from Python."""
        return map_leaves(self.to_dict(), lambda _, value: value if _is_scalar(value) else make_placeholder(value))

    def apply_overrides(self, overrides: Iterable[tuple[str, Any]]) -> Space:
        """Return a copy with the value at each dotted key replaced. The copy is not validated."""
        values = self.to_dict()
        for key, value in overrides:
            assign_value(values, key, value, Path.cwd())
        return Space(values, self.name)

    def _get_boundary_params(self, fixed: Params) -> Params:
        return self.sample_params(lambda domain: fixed.get(domain.key, _list_boundary_values(domain)[0]))

    def _validate(self) -> dict[str, Any]:
        """Return the validated values with every default, so that a later change of a default does not affect them."""
        domains = [domain for domain, _ in walk(self.tree)]
        check_values(self.to_dict(), domains)
        configs: list[BaseConfig] = [self.get_config(params) for params in self.iter_boundary_params()]
        check_configs(configs, domains)
        validated: dict[str, Any] = {}
        for config in configs:
            validated = _merge_values(validated, config.to_json_dict())
        return serialize_domains(_restore_domains_and_objects(self.tree, validated))


def _fill_params(tree: Any, params: Params) -> Any:
    return fill(tree, lambda domain: params[domain.key])


def _list_boundary_values(domain: Domain) -> list[float]:
    if isinstance(domain, Choice):
        return list(range(len(domain.options)))
    # The interior value exposes a range of floats at a key that requires integers.
    interior = domain.snap(domain.get_value(1)) if domain.step else domain.from_quantile(0.318)
    return [domain.low, domain.high, interior]


def _merge_values(first: Any, second: Any) -> Any:
    """Return `first` with the keys that only `second` has, recursively."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: _merge_values(first.get(key, value), value) for key, value in {**first, **second}.items()}
    return first


def _restore_domains_and_objects(written: Any, validated: Any) -> Any:
    """Return `validated` with the domains and the Python objects of `written`."""
    if isinstance(written, dict) and isinstance(validated, dict):
        return {
            key: _restore_domains_and_objects(written[key], item) if key in written else item
            for key, item in validated.items()
        }
    if isinstance(written, list) and isinstance(validated, list):
        return [_restore_domains_and_objects(*pair) for pair in zip(written, validated, strict=True)]
    return validated if _is_scalar(written) else written


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float | None)
