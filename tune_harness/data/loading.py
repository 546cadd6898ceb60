"""Convert the `data` section of a space to `ImageData`. This runs once, on the driver."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from tune_harness.cache import Cache
from tune_harness.data.groups import AUTO_GROUPS, NO_GROUPS
from tune_harness.data.image_data import DataRequirements, ImageData, Normalization, Selection
from tune_harness.data.metadata import NO_LABEL, PixelRange, SourceOptions
from tune_harness.data.names import SPLITS, TEST, TRAIN, VAL, format_truncated_list
from tune_harness.data.sizing import compute_default_size
from tune_harness.data.source_set import SOURCE_KEY, LoadedSource, NamedSource, merge_classes, open_sources
from tune_harness.data.sources.resolver import SourceResolver
from tune_harness.data.splits import UNUSED, Samples, assign_splits, check_amounts, is_source
from tune_harness.errors import InputError, format_suggestion
from tune_harness.formats import FORMAT_VERSION
from tune_harness.messages import get_logger
from tune_harness.space.data import DataSpec

logger = get_logger(__name__)

_HELD_OUT_KEYS = {"data.val": VAL, "data.test": TEST}


def open_images(spec: DataSpec, cache: Cache, needs: DataRequirements = DataRequirements()) -> ImageData:  # noqa: B008
    """Decode the sources unless the cache has them, and split them.

    Args:
        spec: The `data` section.
        cache: Where the decoded images are stored.
        needs: The requirements of the task and the model.

    Returns:
        The description from which workers create batches.

    Raises:
        InputError: A source or a setting is invalid.
    """
    check_amounts(spec)
    spec = _resolve_groups(spec, needs)
    options = SourceOptions.create_for_training(needs.format_version)
    with ExitStack() as resources:
        resolver = SourceResolver(spec, cache, needs.labels or needs.split_by != "sample", resources, options)
        named_sources = open_sources(spec.source, SOURCE_KEY, resolver)
        _check_groups_found(named_sources, spec)
        joined_count = len(named_sources)
        values = named_sources[0].source.metadata.values
        channels = needs.channels or max(named.source.metadata.shape[0] for named in named_sources)
        shapes = [(channels, *_get_size(named, spec, needs)) for named in named_sources]
        for key, value in (("data.val", spec.val), ("data.test", spec.test)):
            if is_source(value):
                held_out = open_sources(value, key, resolver, named_sources)
                named_sources += held_out
                shapes += shapes[:joined_count] if len(held_out) == joined_count else [shapes[0]] * len(held_out)
        resolver.check_settings_used()
        sources = [named.load(shape, values.unit_range) for named, shape in zip(named_sources, shapes, strict=True)]

    classes = merge_classes([source.get_classes() for source in sources])
    samples = _collect_samples(sources, classes)
    if resolver.needs_labels:
        samples = replace(samples, source_splits=np.where(samples.labels == NO_LABEL, UNUSED, samples.source_splits))
    if not (samples.source_splits == TRAIN).any():
        raise InputError(f"data.source: {named_sources[0].name} has no training split.")
    splits = assign_splits(samples, classes, spec, needs.split_by, joined_count)
    if needs.split_by == "sample":
        _check_splits(samples, splits, classes, needs.labels)
    if needs.format_version > 1:
        # An unused split adds no class. A class that `data.limit` removes remains.
        is_used = (splits != UNUSED) | (samples.source_splits == TRAIN)
        classes = merge_classes([source.get_classes(is_used[samples.sources == i]) for i, source in enumerate(sources)])

    selections = _select_splits(sources, samples, splits, classes)
    normalization = _compute_normalization(sources, selections["train"], needs, values)
    return ImageData(
        classes, shapes[0], normalization, values, selections, first_label=options.get_recorded_first_label()
    )


def open_for_evaluation(
    spec: DataSpec,
    cache: Cache,
    preprocessing: dict[str, Any],
    classes: Sequence[str] | None,
    format_version: int = FORMAT_VERSION,
) -> ImageData:
    """Open all of a source as the test split.

    Args:
        spec: The source, and the settings for reading it.
        cache: Where the decoded images are stored.
        preprocessing: The trained model's preprocessing, which is applied unchanged.
        classes: The trained model's classes, to which labels are matched by name. None accepts any labels.
        format_version: The format of the trained model.

    Returns:
        Data whose training and validation splits are empty.

    Raises:
        InputError: The source is invalid, or has a class that is not in `classes`.
    """
    values = PixelRange(1 / preprocessing["scale"], preprocessing["unit_range"])
    options = SourceOptions.create_for_evaluation(format_version, preprocessing)
    spec = spec.model_copy(update={"groups": NO_GROUPS, "val": None, "test": None})
    sources = []
    with ExitStack() as resources:
        resolver = SourceResolver(spec, cache, bool(classes), resources, options)
        for named in open_sources(spec.source, SOURCE_KEY, resolver):
            shape = preprocessing.get("source_shapes", {}).get(named.name, preprocessing["shape"])
            sources.append(named.load(tuple(shape), values.unit_range))
    source_classes = merge_classes([source.get_classes() for source in sources])
    model_classes = list(classes) if classes else source_classes
    if unknown := sorted(set(source_classes) - set(model_classes)):
        suggestion = format_suggestion(unknown[0], model_classes)
        raise InputError(f"data.source: the model has no class {format_truncated_list(unknown)}. {suggestion}")
    test = {source.origin.name: source.select(np.arange(len(source.rows)), model_classes) for source in sources}
    selections = {"train": {}, "val": {}, "test": test}
    normalization = tuple(preprocessing["mean"]), tuple(preprocessing["std"])
    first_label = options.get_recorded_first_label()
    return ImageData(model_classes, sources[0].shape, normalization, values, selections, first_label=first_label)


def _resolve_groups(spec: DataSpec, needs: DataRequirements) -> DataSpec:
    """Disable automatic groups where they don't apply: in format 1, and in splits by class."""
    if needs.split_by != "sample" and spec.groups not in (AUTO_GROUPS, NO_GROUPS):
        raise InputError(f"data.groups: '{spec.groups}' has no effect, as this task splits by class. Remove it.")
    if spec.groups == AUTO_GROUPS and (needs.format_version == 1 or needs.split_by != "sample"):
        return spec.model_copy(update={"groups": NO_GROUPS})
    return spec


def _check_groups_found(sources: list[NamedSource], spec: DataSpec) -> None:
    names = [named.name for named in sources if named.source.metadata.groups is None]
    if names and spec.groups not in (AUTO_GROUPS, NO_GROUPS):
        raise InputError(
            f"data.groups: '{spec.groups}' must be a column or an array of {format_truncated_list(names)} other than "
            "the labels, or a regular expression that matches every file name, such as '^(patient\\d+)_'."
        )


def _get_size(named: NamedSource, spec: DataSpec, needs: DataRequirements) -> tuple[int, int]:
    if size := spec.size or needs.size:
        return (size, size) if isinstance(size, int) else (size[0], size[1])
    return compute_default_size(named.name, named.source.metadata.shape, needs.largest_side, needs.format_version)


def _collect_samples(sources: list[LoadedSource], classes: list[str]) -> Samples:
    samples = Samples(
        ids=np.concatenate([source.decoded.ids[source.rows] for source in sources]),
        labels=np.concatenate([source.get_labels(classes) for source in sources]),
        sources=np.repeat(np.arange(len(sources)), [len(source.rows) for source in sources]),
        source_splits=np.concatenate([_get_source_splits(source) for source in sources]),
    )
    source_groups = [source.origin.source.metadata.groups for source in sources]
    if not any(source_groups):
        return samples
    values = [
        np.asarray(groups.values)[source.rows] if groups else np.full(len(source.rows), "")
        for source, groups in zip(sources, source_groups, strict=True)
    ]
    return replace(samples, groups=np.concatenate(values), group_name=next(filter(None, source_groups)).name)


def _get_source_splits(source: LoadedSource) -> np.ndarray:
    splits = source.origin.source.metadata.splits[source.rows]
    held_out_split = _HELD_OUT_KEYS.get(source.origin.key)
    if held_out_split is None:
        return splits
    # A held-out source with splits of its own contributes the matching one, not its training images.
    if held_out_split in splits:
        return np.where(splits == held_out_split, held_out_split, UNUSED)
    return np.full_like(splits, held_out_split)


def _select_splits(
    sources: list[LoadedSource], samples: Samples, splits: np.ndarray, classes: list[str]
) -> dict[str, dict[str, Selection]]:
    selections: dict[str, dict[str, Selection]] = {name: {} for name in SPLITS}
    for index, source in enumerate(sources):
        in_source = samples.sources == index
        for split, split_name in enumerate(SPLITS):
            mask = splits[in_source] == split
            if not mask.any():
                continue
            selection = source.select(mask, classes)
            if split != TRAIN and (samples.source_splits[in_source][mask] == TRAIN).any():
                selection = selection.remove_augmentation(split_name)
            selections[split_name][source.origin.name] = selection
    return selections


def _check_splits(samples: Samples, splits: np.ndarray, classes: list[str], needs_labels: bool) -> None:
    training_labels = np.unique(samples.labels[samples.source_splits == TRAIN])
    if needs_labels and len(training_labels) < 2:
        raise InputError(
            f"data.source: training needs two classes or more, and there is only '{classes[training_labels[0]]}'."
        )
    for split in (VAL, TEST):
        labels = np.unique(samples.labels[splits == split])
        if needs_labels and (untrained := [classes[label] for label in np.setdiff1d(labels, training_labels)]):
            names = format_truncated_list(untrained)
            if len(untrained) == len(labels):
                training_names = format_truncated_list([classes[label] for label in training_labels])
                raise InputError(
                    f"data.{SPLITS[split]}: its classes ({names}) match none of the training split's "
                    f"({training_names}). Classes are matched by name."
                )
            logger.warning(f"The {SPLITS[split]} split has classes with no training image: {names}")
        if duplicate_count := np.isin(samples.ids[splits == split], samples.ids[splits == TRAIN]).sum():
            logger.warning(
                f"The given {SPLITS[split]} split shares {duplicate_count:,} identical images with the training split."
            )


def _compute_normalization(
    sources: list[LoadedSource], train: dict[str, Selection], needs: DataRequirements, values: PixelRange
) -> Normalization:
    channels = sources[0].shape[0]
    if sources[0].decoded.is_normalized:
        return (0.0,) * channels, (1.0,) * channels
    if needs.normalization is not None:
        if values.unit_range:
            return needs.normalization
        logger.warning("The images are not on the scale of the model's normalization, so the training split's is used.")
    moments = [
        np.broadcast_to(source.decoded.moments[selection.rows], (len(selection.rows), 2, channels))
        for source in sources
        if (selection := train.get(source.origin.name))
    ]
    mean, mean_square = np.concatenate(moments).mean(axis=0)
    variance = mean_square - mean**2
    # The variance of a constant channel is only rounding error.
    std = np.sqrt(np.where(variance > 1e-12 * mean_square, variance, 1))
    return tuple(float(f"{value:.7g}") for value in mean), tuple(float(f"{value:.7g}") for value in std)
