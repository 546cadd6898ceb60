"""Images for few-shot learning: no two splits share a class."""

from collections import Counter
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from tune_harness.data import ImageData
from tune_harness.data.digests import compute_digest
from tune_harness.data.names import format_truncated_list
from tune_harness.errors import InputError, format_option
from tune_harness.messages import get_logger
from tune_harness.tasks.episodes import EpisodeSize
from tune_harness.tasks.images import remove_normalization
from tune_harness.tasks.request import DataRequest

logger = get_logger(__name__)

_MAX_DEFAULT_SIDE = 28


@dataclass(frozen=True)
class EpisodeData(ImageData):
    scored: EpisodeSize
    """The episodes that all trials are scored on, whatever they train with."""
    split_by: str
    light_background: bool

    def get_summary(self) -> dict[str, Any]:
        test_classes = [self.classes[label] for label in _get_labels(self, "test")]
        return super().get_summary() | {"episodes": asdict(self.scored), "test_classes": test_classes}

    def get_preprocessing(self) -> dict[str, Any]:
        return super().get_preprocessing() | {"light_background": self.light_background}

    def check(self, split: str, size: EpisodeSize, views: int = 1) -> None:
        """Raise `InputError` if a source of `split` has too few classes or images for episodes of `size`."""
        for source, part in self.selections[split].items():
            labels, counts = np.unique_counts(part.labels)
            if len(labels) * views < size.ways:
                with_views = f", or {len(labels) * views} with their views" if views > 1 else ""
                raise InputError(
                    f"task.ways: an episode needs {size.ways} classes, but the {split} split of {source} has only "
                    f"{len(labels)}{with_views}. "
                    "Lower it, add classes, or move some with data.val and data.test, which count classes."
                )
            if small_classes := [self.classes[label] for label in labels[counts < size.shots + size.queries]]:
                raise InputError(
                    f"task.shots + task.queries is {size.shots} + {size.queries}, so each class needs "
                    f"{size.shots + size.queries} images, but in the {split} split of {source} "
                    f"{format_truncated_list(small_classes)} fall short, with as few as {counts.min()}."
                )


def open_episode_data(request: DataRequest) -> EpisodeData:
    settings = request.settings
    scored = EpisodeSize(*(settings[f"eval_{field.name}"] or settings[field.name] for field in fields(EpisodeSize)))
    if request.trained:
        images = _select_unseen_classes(request.images(split_by="class"), request.trained["data"])
        light = request.trained["preprocessing"]["light_background"]
    else:
        images = _split_classes(request, scored.ways)
        light = images.values.unit_range and bool(np.mean(images.normalization[0]) > 0.5)
        if request.model_needs.normalisation is None and images.values.unit_range:
            images = remove_normalization(images)
    inherited = {field.name: getattr(images, field.name) for field in fields(ImageData)}
    data = EpisodeData(**inherited, scored=scored, split_by=settings["split_by"], light_background=light)
    for split in ("val", "test"):
        data.check(split, scored)
    return data


def _split_classes(request: DataRequest, ways: int) -> ImageData:
    """Split by class. If the default fraction is too small for an episode, a split gets `ways` classes, if possible."""
    spec = request.spec
    split_by = request.settings["split_by"]
    images = request.images(split_by=split_by, largest_side=_MAX_DEFAULT_SIDE)
    counts = {split: len(_get_labels(images, split)) for split in images.selections}
    small_splits = [split for split in ("val", "test") if getattr(spec, split) is None and counts[split] < ways]
    if not small_splits or split_by != "class":
        return images
    total = len({label for split in images.selections for label in _get_labels(images, split)})
    if total < 2 * ways:
        raise InputError(
            f"task.ways: {ways}-way episodes need at least {2 * ways} classes, {ways} to train and {ways} others to "
            f"validate, but the data has {total}."
        )
    amounts = dict.fromkeys(small_splits, ways)
    if "test" in small_splits and total - max(ways, counts["val"]) < 2 * ways:
        logger.warning(f"{total} classes are too few for three splits of {ways}, so there is no test split.")
        amounts["test"] = 0
    request = replace(request, spec=spec.model_copy(update=amounts))
    return request.images(split_by="class", largest_side=_MAX_DEFAULT_SIDE)


def _select_unseen_classes(images: ImageData, search_summary: dict[str, Any]) -> ImageData:
    """Keep the classes that the search's data lacks, or if there are none, its test classes."""
    kept = set(images.classes) - set(search_summary["classes"]) or set(images.classes) & set(
        search_summary["test_classes"]
    )
    if not kept:
        raise InputError(
            f"{format_option('data')}: all its {len(images.classes)} classes ({format_truncated_list(images.classes)}) "
            "were seen in training. Few-shot learning is scored on new classes, and classes are matched by name."
        )
    if excluded := [name for name in images.classes if name not in kept]:
        directory_counts = Counter(name.split("/")[0] for name in excluded)
        names = [f"{name} ({count})" if count > 1 else name for name, count in directory_counts.items()]
        logger.warning(
            f"Excluding {len(excluded)} classes seen in training or held out by the search: "
            f"{format_truncated_list(names, 10)}. Scoring the other {len(kept)}."
        )
    is_kept = np.array([name in kept for name in images.classes])
    test = {
        source: replace(part, rows=part.rows[mask], labels=part.labels[mask], digest=compute_digest(part.digest, mask))
        for source, part in images.selections["test"].items()
        if (mask := is_kept[part.labels]).any()
    }
    return replace(images, selections=images.selections | {"test": test})


def _get_labels(images: ImageData, split: str) -> list[int]:
    return sorted({label for part in images.selections[split].values() for label in np.unique(part.labels).tolist()})
