"""Opening the data, the model and the task for each variant of a space, so that the variants' scores compare."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tune_harness.cache import Cache
from tune_harness.data import ImageData
from tune_harness.errors import InputError
from tune_harness.space import ModelVariant, Space
from tune_harness.space.schema import make_placeholder
from tune_harness.space.variants import split_by_variant
from tune_harness.tasks.request import Data
from tune_harness.trial.components import TrialComponents


def split_space(space: Space) -> list[Space]:
    """Return a subspace for each result of `space.list_model_variants()`."""
    subspaces = split_by_variant(space.tree)
    if len(subspaces) == 1:
        return [space]
    return [Space(values, space.name) for values in subspaces]


def open_variants(space: Space, cache: Cache, format_version: int) -> tuple[TrialComponents, ...]:
    """Return the components of each result of `space.list_model_variants()`. Variants with equal data share it.

    Raises:
        InputError: A variant is invalid, or its scores would not be comparable with those of the first.
    """
    variants = space.list_model_variants()
    _check_object_names(variants)
    opened: list[TrialComponents] = []
    for variant, subspace in zip(variants, split_space(space), strict=True):
        with prefix_errors(variant, len(variants)):
            configs = map(subspace.get_config, subspace.iter_boundary_params())
            components = TrialComponents.open(subspace.base, cache, format_version, configs)
            if opened:
                _check_comparable(components.data, opened[0].data, variants[0], space.base.task.name)
        if equal := next((other for other in opened if _is_same_input(components.data, other.data)), None):
            components = replace(components, data=equal.data)
        opened.append(components)
    return tuple(opened)


@contextmanager
def prefix_errors(variant: ModelVariant, variant_count: int) -> Iterator[None]:
    """Name `variant` in each `InputError`, if the space has several."""
    try:
        yield
    except InputError as error:
        if variant_count == 1:
            raise
        raise InputError(f"With {variant.label}: {error}") from error


def _check_object_names(variants: Sequence[ModelVariant]) -> None:
    """A stored space and a worker identify a Python object by its placeholder."""
    factories: dict[str, Any] = {}
    for variant in variants:
        placeholder = make_placeholder(variant.name)
        if callable(variant.name) and factories.setdefault(placeholder, variant.name) != variant.name:
            raise InputError(
                f"model.name has two options that are both {placeholder}, but each must have its own __name__. "
                "Define a function for each."
            )


def _check_comparable(data: Data, first: Data, first_variant: ModelVariant, task_name: object) -> None:
    if _describe_splits(data) != _describe_splits(first):
        raise InputError(
            f"the data has other samples or splits than with {first_variant.label}, so their scores would not be "
            "comparable. Search each in its own experiment."
        )
    if task_name == "generate" and data.get_summary()["shape"] != first.get_summary()["shape"]:
        raise InputError(
            f"the images have another shape than with {first_variant.label}, but task: generate sums its loss over "
            "the pixels, so their scores would not be comparable. Use one data.size."
        )


def _describe_splits(data: Data) -> object:
    """Return a value that is equal for equal splits of one source, at any image size."""
    if not isinstance(data, ImageData):
        return data.fingerprint
    return data.classes, {
        (split, source): np.sort(part.rows).tobytes()
        for split, parts in data.selections.items()
        for source, part in parts.items()
    }


def _is_same_input(data: Data, other: Data) -> bool:
    return data.fingerprint == other.fingerprint and data.get_preprocessing() == other.get_preprocessing()
