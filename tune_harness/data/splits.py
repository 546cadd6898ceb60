"""Assign samples to the training, validation and test splits.

The assignment depends only on the samples' content, their groups and the seed, not on file names or order. So a data
set gets the same splits in any format and on any machine.
"""

import os
from dataclasses import dataclass
from numbers import Real

import numpy as np

from tune_harness.data.digests import compute_content_id
from tune_harness.data.names import SPLITS, TEST, TRAIN, VAL, format_truncated_list
from tune_harness.errors import InputError
from tune_harness.messages import get_logger
from tune_harness.space.data import DataSpec

logger = get_logger(__name__)

DEFAULT_FRACTION = 0.15
UNUSED = -1

_UNIT_NAMES = {"sample": "samples", "class": "classes", "folder": "top directories"}


@dataclass(frozen=True)
class Samples:
    """The samples of all sources, in parallel arrays."""

    ids: np.ndarray
    labels: np.ndarray
    sources: np.ndarray
    source_splits: np.ndarray
    """The split that each sample's source puts it in."""
    groups: np.ndarray | None = None
    """The name of each sample's group, or an empty string."""
    group_name: str = ""
    """The column, array or pattern that `groups` comes from."""


def is_source(value: object) -> bool:
    """Return whether a value of `data.val` or `data.test` is a source, as opposed to a fraction, a count or None."""
    return value is not None and not isinstance(value, Real)


def check_amounts(spec: DataSpec) -> None:
    """Raise `InputError` unless `data.val` and `data.test` are fractions, counts or sources."""
    for name, value in (("val", spec.val), ("test", spec.test)):
        if value is None or isinstance(value, str | os.PathLike | list | tuple) or callable(value):
            continue
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        is_amount = is_number and (0 < value < 1 or (value >= 1 and value % 1 == 0 and repr(value) != "1.0"))
        is_dataset = hasattr(value, "__getitem__") and not isinstance(value, dict)
        if not (is_amount or is_dataset or (is_number and value == 0 and name == "test")):
            zero = "0, " if name == "test" else ""
            raise InputError(f"data.{name}: {value!r} must be {zero}a fraction below 1, an integer count or a source.")


def assign_splits(samples: Samples, classes: list[str], spec: DataSpec, split_by: str, joined_count: int) -> np.ndarray:
    """Return each sample's split, or `UNUSED`.

    Args:
        samples: The samples of all sources.
        classes: The names of the labels.
        spec: The amounts, the seed and the limit.
        split_by: The unit that stays in one split: "sample", "class" or "folder".
        joined_count: The number of leading sources that are `data.source`. The others are held out.

    Raises:
        InputError: The data is too small for the requested splits.
    """
    splits = samples.source_splits.copy()
    is_joined = samples.sources < joined_count
    strata = samples.labels * joined_count + samples.sources
    units = _get_units(samples, classes, split_by)
    if split_by != "sample":
        # A source's own splits are kept only if they share no class.
        for split in (VAL, TEST):
            is_given = is_joined & (splits == split)
            if np.isin(units[is_given], units[is_joined & ~is_given]).any():
                splits[is_given] = TRAIN

    keys = _hash_ids(units, spec.split_seed)
    is_candidate = splits == TRAIN
    for split, requested in ((TEST, spec.test), (VAL, spec.val)):
        is_given = is_joined & (splits == split)
        if requested is not None and is_given.any():
            splits[is_given] = UNUSED
            if is_source(requested) or requested:
                logger.warning(
                    f"data.{SPLITS[split]} is set, so the source's own {is_given.sum():,} such images are not used."
                )
        if is_source(requested) or requested == 0:
            continue
        is_eligible = is_candidate & ~np.isin(samples.sources, samples.sources[splits == split])
        if is_eligible.any():
            amount = DEFAULT_FRACTION if requested is None else requested
            rows = _hold_out(samples, is_eligible, splits == TRAIN, keys, strata, amount, split, split_by)
            splits[rows] = split

    if split_by != "sample":
        _remove_shared_classes(splits, units, samples, classes)
    elif samples.groups is not None:
        _remove_held_out_duplicates(splits, samples)
        _report_groups(splits, samples.groups, samples.group_name)
    if spec.limit is not None:
        rows = np.flatnonzero(splits == TRAIN)
        # With the split's seed, the kept samples would be those that were nearly held out.
        order, ranks, _ = _interleave_strata(_hash_ids(samples.ids[rows], spec.split_seed + 2**32), strata[rows])
        order = order[np.argsort(ranks[order] > 0, kind="stable")]
        splits[rows[order[spec.limit :]]] = UNUSED
    return splits


def _get_units(samples: Samples, classes: list[str], split_by: str) -> np.ndarray:
    """Return an id for each sample. Samples with equal ids stay in one split."""
    if split_by == "sample":
        if samples.groups is None:
            return samples.ids
        names, indices = np.unique(samples.groups, return_inverse=True)
        return np.where(samples.groups == "", samples.ids, _hash_names(names.tolist())[indices])
    if split_by == "class":
        return _hash_names(classes)[samples.labels]
    top_directories = [name.split("/")[0] for name in classes]
    if top_directories == classes:
        raise InputError(
            "data.source: split_by=folder requires nested classes such as 'Greek/alpha', but the classes are "
            f"{format_truncated_list(classes)}."
        )
    return _hash_names(top_directories)[samples.labels]


def _hold_out(
    samples: Samples,
    is_eligible: np.ndarray,
    is_training: np.ndarray,
    keys: np.ndarray,
    strata: np.ndarray,
    amount: float,
    split: int,
    split_by: str,
) -> np.ndarray:
    """Return the rows that move from the training split to `split`. Rows with equal keys move together."""
    counts_samples = split_by == "sample"
    total = int(is_eligible.sum()) if counts_samples else len(np.unique(keys[is_eligible]))
    count = int(amount) if amount >= 1 else max(1, round(amount * total))

    rows = np.flatnonzero(is_eligible & is_training)
    unit_keys, row_units, sizes = np.unique(keys[rows], return_inverse=True, return_counts=True)
    if not counts_samples:
        order = _sort_units(unit_keys, row_units, np.zeros_like(rows))
        weights = np.ones_like(order)
        reserved = "one for training"
    elif samples.groups is None:
        order = _sort_units(unit_keys, row_units, strata[rows])
        weights = sizes[order]
        reserved = "one training sample (and its duplicates) per class"
    else:
        order = _sort_groups(unit_keys, row_units, sizes, strata[rows])
        weights = sizes[order]
        reserved = f"one training group per class (grouped by '{samples.group_name}'; data.groups=none disables that)"
    if weights.sum() < count:
        raise InputError(
            f"data.{SPLITS[split]}: {amount} requires {count:,} of {total:,} {_UNIT_NAMES[split_by]}, but only "
            f"{weights.sum():,} are available after reserving {reserved}. Reduce data.val or data.test, or add data."
        )
    # Centering the cut keeps a large unit from overshooting the count by more than it would fall short.
    selected = order[: max(1, np.count_nonzero(np.cumsum(weights) - weights / 2 < count))]
    return np.flatnonzero(is_training & np.isin(keys, unit_keys[selected]))


def _sort_units(unit_keys: np.ndarray, row_units: np.ndarray, row_strata: np.ndarray) -> np.ndarray:
    """Return the units in the order in which they are held out, without the last of each stratum."""
    unit_strata = np.full(len(unit_keys), row_strata.max(initial=0))
    np.minimum.at(unit_strata, row_units, row_strata)
    order, ranks, stratum_sizes = _interleave_strata(unit_keys, unit_strata)
    return order[(ranks < stratum_sizes - 1)[order]]


def _sort_groups(
    group_keys: np.ndarray, row_groups: np.ndarray, sizes: np.ndarray, row_strata: np.ndarray
) -> np.ndarray:
    """Like `_sort_units`, for groups that differ in size and may contain several classes.

    A group counts toward its rarest stratum, so that the few patients with a rare diagnosis reach every split.
    """
    _, strata, stratum_sizes = np.unique(row_strata, return_inverse=True, return_counts=True)
    rarity_ranks = np.argsort(np.argsort(stratum_sizes, kind="stable"))
    group_strata = np.full(len(group_keys), len(stratum_sizes))
    np.minimum.at(group_strata, row_groups, rarity_ranks[strata])

    # The groups are sorted by key. Each gets the fraction of its stratum's samples that precedes its middle.
    positions = np.empty(len(group_keys))
    for stratum in np.unique(group_strata):
        members = np.flatnonzero(group_strata == stratum)
        positions[members] = (np.cumsum(sizes[members]) - sizes[members] / 2) / sizes[members].sum()
    order = np.argsort(positions, kind="stable")
    last_indices = np.zeros(len(stratum_sizes), int)
    np.maximum.at(last_indices, strata, np.argsort(order)[row_groups])
    return np.delete(order, last_indices)


def _interleave_strata(keys: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an order whose every prefix is stratified, each item's rank in its stratum, and that stratum's size."""
    by_key = np.argsort(keys, kind="stable")
    by_stratum = by_key[np.argsort(strata[by_key], kind="stable")]
    _, starts, sizes = np.unique(strata[by_stratum], return_index=True, return_counts=True)
    ranks = np.empty_like(by_key)
    ranks[by_stratum] = np.arange(len(keys)) - np.repeat(starts, sizes)
    stratum_sizes = np.empty_like(by_key)
    stratum_sizes[by_stratum] = np.repeat(sizes, sizes)
    return by_key[np.argsort(((ranks + 0.5) / stratum_sizes)[by_key], kind="stable")], ranks, stratum_sizes


def _find_overlap(splits: np.ndarray, split: int, values: np.ndarray) -> np.ndarray:
    """Return a mask of the samples of `split` whose value also occurs in a preceding split."""
    return (splits == split) & np.isin(values, values[(splits != UNUSED) & (splits < split)])


def _remove_shared_classes(splits: np.ndarray, units: np.ndarray, samples: Samples, classes: list[str]) -> None:
    """Remove from each held-out split the classes and the images that a preceding split has."""
    for split in (VAL, TEST):
        is_shared = _find_overlap(splits, split, units)
        if is_shared.any():
            names = format_truncated_list([classes[label] for label in np.unique(samples.labels[is_shared])])
            if is_shared.sum() == (splits == split).sum():
                raise InputError(
                    f"data.{SPLITS[split]} requires classes that no other split has, but has only {names}."
                )
            logger.warning(f"Removing from data.{SPLITS[split]} the classes that another split has: {names}")
        splits[is_shared | _find_overlap(splits, split, samples.ids)] = UNUSED


def _remove_held_out_duplicates(splits: np.ndarray, samples: Samples) -> None:
    """Remove held-out samples that also occur in a group of a preceding split.

    Merging those groups instead would let one blank image, which every scan has, join all patients.
    """
    for split in (VAL, TEST):
        is_duplicate = _find_overlap(splits, split, samples.ids) & (samples.source_splits == TRAIN)
        if is_duplicate.any() and is_duplicate.sum() == (splits == split).sum():
            raise InputError(
                f"data.groups: every sample of the {SPLITS[split]} split also occurs in another group of "
                f"'{samples.group_name}'. Choose groups that keep identical samples together, or set data.groups=none."
            )
        if is_duplicate.any():
            logger.warning(
                f"Removing {is_duplicate.sum():,} samples from the {SPLITS[split]} split that another split also has."
            )
        splits[is_duplicate] = UNUSED


def _report_groups(splits: np.ndarray, groups: np.ndarray, group_name: str) -> None:
    names, indices = np.unique(groups, return_inverse=True)
    has_group = groups != ""
    message = f"Keeping each of the {np.count_nonzero(names):,} groups of '{group_name}' in one split (data.groups)."
    if ungrouped_count := np.count_nonzero(~has_group & (splits != UNUSED)):
        message += f" {ungrouped_count:,} samples have no group."
    logger.info(message)
    for split in (VAL, TEST):
        if shared := np.unique(groups[has_group & _find_overlap(splits, split, indices)]).tolist():
            logger.warning(
                f"The given splits share {len(shared):,} groups of '{group_name}' ({format_truncated_list(shared)}), "
                f"so the {SPLITS[split]} score may be too high. Set data.{SPLITS[split]}={DEFAULT_FRACTION} to take "
                "that split from the training data by group."
            )


def _hash_names(names: list[str]) -> np.ndarray:
    return np.array([compute_content_id(ascii(name).encode()) for name in names], dtype=np.uint64)


def _hash_ids(ids: np.ndarray, seed: int) -> np.ndarray:
    """Apply a seeded bijection of 64-bit integers. Unlike a NumPy generator's stream, no version can change it."""
    mixed = ids ^ np.uint64(compute_content_id(b"%d" % seed))
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return mixed
