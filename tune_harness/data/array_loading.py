"""Convert the results of a task's reader to `ArrayData`. This runs once, on the driver."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tune_harness.cache import Cache
from tune_harness.data.array_data import ArrayData, Standardization, get_array_path
from tune_harness.data.digests import compute_content_id, compute_digest, make_entry_key
from tune_harness.data.groups import AUTO_GROUPS, NO_GROUPS, find_group_name
from tune_harness.data.names import SPLITS, TEST, TRAIN, VAL, normalize_class_name
from tune_harness.data.splits import DEFAULT_FRACTION, Samples, assign_splits, check_amounts, is_source
from tune_harness.errors import InputError, format_suggestion
from tune_harness.formats import FORMAT_VERSION
from tune_harness.seeds import derive_seed, get_random_state, restore_random_state, seed_globals
from tune_harness.space.data import DataSpec

Reader = Callable[[Any], Mapping[str, Any]]
Arrays = dict[str, np.ndarray]

_CPU = torch.device("cpu")


def open_arrays(
    spec: DataSpec,
    cache: Cache,
    read: Reader,
    standardized_names: Collection[str],
    stratify: str | None,
    trained: Mapping[str, Any] | None,
    format_version: int = FORMAT_VERSION,
) -> ArrayData:
    """Read, split and cache the sources of `spec`. `DataRequest.arrays` describes the arguments."""
    for key in ("size", "layout", "augment"):
        if getattr(spec, key) != DataSpec.model_fields[key].default:
            raise InputError(f"data.{key} would have no effect: it is for images, and this task reads arrays.")
    check_amounts(spec)
    sources = _list_sources(spec)
    results = [
        _read_source(read, source, derive_seed(0, f"source {bool(trained)}", index))
        for index, (_, source) in enumerate(sources)
    ]
    group_name = None
    if not trained and (format_version > 1 or spec.groups != AUTO_GROUPS):
        group_name = _find_group_array(results[0], spec.groups, {*standardized_names, stratify})
    # Text can't be a tensor, so it is accepted only as group ids, which `data.groups=none` and evaluation ignore.
    ignores_text = bool(trained) or spec.groups == NO_GROUPS
    numeric_results = [
        {
            name: array
            for name, array in result.items()
            if not (_is_text(array) and (ignores_text or name == group_name))
        }
        for result in results
    ]

    shapes = _get_row_shapes(numeric_results[0])
    if trained:
        shapes = {name: tuple(shape) for name, shape in trained["data"]["arrays"].items()}
    for (_, source), result in zip(sources, numeric_results, strict=True):
        _check_arrays(result, shapes, source)
    if unknown := sorted({*standardized_names, stratify or ""} - {"", *shapes}):
        suggestion = format_suggestion(unknown[0], shapes)
        raise InputError(f"task: request.arrays names the array '{unknown[0]}', which the reader lacks. {suggestion}")

    arrays = {name: np.concatenate([result[name] for result in numeric_results]) for name in shapes}
    source_indices = np.repeat(np.arange(len(results)), [_count_rows(result) for result in results])
    split_digests = {}
    if trained:
        splits = np.full(len(source_indices), TEST)
    else:
        source_splits = np.array([split for split, _ in sources])
        samples = _create_samples(arrays, stratify, source_indices, source_splits[source_indices])
        if group_name is not None:
            samples = _add_groups(samples, results, group_name)
        splits = _split_samples(samples, spec, int(sum(source_splits == TRAIN)))
        split_digests = {SPLITS[split]: compute_digest(np.sort(samples.ids[splits == split])) for split in (VAL, TEST)}
    rows = {name: np.flatnonzero(splits == split) for split, name in enumerate(SPLITS)}
    if trained:
        standardization = trained["preprocessing"]["standardise"]
    else:
        standardization = _compute_standardization(arrays, standardized_names, rows["train"])
    entry = _store_arrays(arrays, cache)
    fingerprint = compute_digest(entry, splits, sorted(standardization))
    return ArrayData(fingerprint, entry, shapes, rows, standardization, split_digests)


def _list_sources(spec: DataSpec) -> list[tuple[int, Any]]:
    """Return each source with its split."""
    sources = []
    for split, value in ((TRAIN, spec.source), (VAL, spec.val), (TEST, spec.test)):
        if isinstance(value, list | tuple):
            sources += [(split, source) for source in value]
        elif split == TRAIN or is_source(value):
            sources.append((split, value))
    if not any(split == TRAIN for split, _ in sources):
        raise InputError("data.source: the list of sources is empty.")
    return sources


def _read_source(read: Reader, source: Any, seed: int) -> Arrays:
    """Call `read(source)` with seeded global generators, so that a reader that generates its data is repeatable."""
    caller_state = get_random_state(_CPU)
    seed_globals(seed, _CPU)
    try:
        result = read(source)
    finally:
        restore_random_state(caller_state, _CPU)
    if not isinstance(result, Mapping) or not result:
        raise InputError(f"task: its reader must return a dict of arrays, not {type(result).__name__} {result!r:.60}.")
    arrays = {str(name): np.asarray(values) for name, values in result.items()}
    for name, array in arrays.items():
        if not array.ndim:
            raise _make_type_error(name, array, source)
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1 or not all(lengths.values()):
        raise InputError(f"data: the arrays of {source} must have one length, above 0, but have {lengths}.")
    return arrays


def _check_arrays(arrays: Arrays, shapes: dict[str, tuple[int, ...]], source: Any) -> None:
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise _make_type_error(name, array, source)
    if not arrays:
        raise InputError(f"data: {source} has no array of numbers.")
    if _get_row_shapes(arrays) != shapes:
        raise InputError(f"data: the rows of {source} are {_get_row_shapes(arrays)}, but training has {shapes}.")


def _make_type_error(name: str, array: np.ndarray, source: Any) -> InputError:
    return InputError(f"data: '{name}' of {source} must be rows of numbers, not {array.dtype} {array.shape}.")


def _is_text(array: np.ndarray) -> bool:
    return array.ndim == 1 and array.dtype.kind in "SUOT"


def _count_rows(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def _get_row_shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in arrays.items()}


def _find_group_array(arrays: Arrays, setting: str, feature_names: Collection[str | None]) -> str | None:
    candidates = [name for name, array in arrays.items() if array.size == len(array)]
    if setting == AUTO_GROUPS:
        return find_group_name((name for name in candidates if name not in feature_names), setting)
    name = find_group_name(candidates, setting)
    if name is None and setting != NO_GROUPS:
        raise InputError(
            f"data.groups: '{setting}' must be an array of the task's reader with one value per row. "
            f"{format_suggestion(setting, [*candidates, AUTO_GROUPS, NO_GROUPS])}"
        )
    return name


def _create_samples(arrays: Arrays, stratify: str | None, sources: np.ndarray, source_splits: np.ndarray) -> Samples:
    """Identify rows by their content, so that duplicates stay in one split."""
    contents = np.hstack([np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in arrays.values()])
    ids = np.array([compute_content_id(row.tobytes()) for row in contents], dtype=np.uint64)
    strata = np.zeros_like(sources)
    if stratify:
        strata = np.unique(arrays[stratify], axis=0, return_inverse=True)[1].ravel()
    return Samples(ids, strata, sources, source_splits)


def _add_groups(samples: Samples, results: list[Arrays], group_name: str) -> Samples:
    names: list[str] = []
    for result in results:
        values = result[group_name].ravel().tolist() if group_name in result else [None] * _count_rows(result)
        names += ["" if value is None or value != value else normalize_class_name(value) for value in values]
    # Equal measurements of two groups are two samples.
    group_ids = np.array([compute_content_id(ascii(name).encode()) for name in names], dtype=np.uint64)
    return replace(samples, ids=samples.ids ^ group_ids, groups=np.array(names), group_name=group_name)


def _split_samples(samples: Samples, spec: DataSpec, joined_count: int) -> np.ndarray:
    try:
        return assign_splits(samples, [], spec, "sample", joined_count)
    except InputError:
        if samples.groups is not None:
            raise
        val, test = (DEFAULT_FRACTION if amount is None else amount for amount in (spec.val, spec.test))
        distinct_count = len(np.unique(samples.ids[samples.source_splits == TRAIN]))
        raise InputError(
            f"data.val is {val} and data.test is {test}, which leaves too few of the {distinct_count:,} different rows "
            "to train on. Reduce them, or add data."
        ) from None


def _compute_standardization(arrays: Arrays, names: Collection[str], rows: np.ndarray) -> Standardization:
    standardization = {}
    for name in names:
        values = arrays[name][rows].astype(np.float64)
        if not np.isfinite(values).all():
            raise InputError(f"data: '{name}' has {np.sum(~np.isfinite(values)):,} values that are not finite.")
        std = np.where((values == values[0]).all(axis=0), 1, values.std(axis=0))
        standardization[name] = {"mean": values.mean(axis=0).tolist(), "std": std.tolist()}
    return standardization


def _store_arrays(arrays: Arrays, cache: Cache) -> str:
    def write_arrays(directory: Path) -> None:
        for index, array in enumerate(arrays.values()):
            np.save(get_array_path(directory, index), array)

    key = make_entry_key("rows", *(part for name, x in arrays.items() for part in (name, x.dtype.str, x.shape, x)))
    cache.ensure_entry(key, write_arrays)
    return key
