"""The sources of one data set, converted to common channels and common class indices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np

from tune_harness.data.digests import compute_digest
from tune_harness.data.image_data import Selection
from tune_harness.data.metadata import NO_LABEL, DecodedSource, Shape, Source
from tune_harness.data.names import SPLITS, TEST, VAL, sort_class_names
from tune_harness.data.sizing import check_size
from tune_harness.data.sources.resolver import SourceResolver
from tune_harness.errors import InputError

SOURCE_KEY = "data.source"

_VALUE_KINDS = {True: "ordinary pixels (0..1 or 0..255)", False: "values outside 0..1 and 0..255"}


@dataclass(frozen=True)
class NamedSource:
    key: str
    """The setting that gave the source."""
    name: str
    source: Source

    def load(self, shape: Shape, unit_range: bool) -> LoadedSource:
        """Decode the source for the input `shape`.

        Raises:
            InputError: Its channels or its value range are incompatible with `shape` and `unit_range`.
        """
        metadata = self.source.metadata
        channels, height, width = shape
        source_channels = metadata.shape[0]
        with prefix_errors(self.key):
            if source_channels not in (1, channels) and (source_channels, channels) != (3, 1):
                raise InputError(f"{self.name} has {source_channels} channels, which can't be converted to {channels}.")
            check_size(shape)
            if metadata.values.unit_range != unit_range:
                raise InputError(
                    f"{self.name} holds {_VALUE_KINDS[not unit_range]}, but training uses {_VALUE_KINDS[unit_range]}."
                )
            # Grayscale is stored once, and repeated in each batch.
            decoded = self.source.prepare((min(channels, source_channels), height, width))
        rows = np.delete(np.arange(len(decoded.ids)), decoded.broken_rows)
        return LoadedSource(self, shape, decoded, rows)


@dataclass(frozen=True)
class LoadedSource:
    origin: NamedSource
    shape: Shape
    decoded: DecodedSource
    rows: np.ndarray
    """The indices of the images that could be decoded."""

    def get_classes(self, mask: np.ndarray | slice = slice(None)) -> list[str]:
        """Return the classes that occur in `rows[mask]`, in the source's order."""
        metadata = self.origin.source.metadata
        return [metadata.classes[label] for label in np.unique(metadata.labels[self.rows[mask]]) if label != NO_LABEL]

    def get_labels(self, classes: Sequence[str]) -> np.ndarray:
        """Return, for each of `rows`, the index of its class's name in `classes`."""
        metadata = self.origin.source.metadata
        indices = {name: index for index, name in enumerate(classes)}
        # NO_LABEL indexes the additional last item.
        mapping = np.array([*(indices.get(name, NO_LABEL) for name in metadata.classes), NO_LABEL])
        return mapping[metadata.labels[self.rows]]

    def select(self, mask: np.ndarray, classes: Sequence[str]) -> Selection:
        """Select `rows[mask]`, ordered by content so that the format and the file names change no batch."""
        rows = self.rows[mask]
        labels = self.get_labels(classes)[mask]
        ids = self.decoded.ids[rows]
        order = np.lexsort((labels, ids))
        digest = compute_digest(ids[order], labels[order], self.decoded.code_fingerprint)
        return Selection(self.decoded.pixels, self.shape, rows[order], labels[order], digest)


@contextmanager
def prefix_errors(key: str) -> Iterator[None]:
    """Prefix each error about a source with the setting `key`, unless it already names a setting."""
    try:
        yield
    except (InputError, PermissionError, FileNotFoundError) as error:
        raise InputError(str(error) if str(error).startswith("data.") else f"{key}: {error}") from None


def open_sources(
    value: object, key: str, resolver: SourceResolver, opened: Sequence[NamedSource] = ()
) -> list[NamedSource]:
    """Open the source, or the list of sources, that the setting `key` has as its `value`.

    Each gets a name that differs from the others' and from those of `opened`.
    """
    references = list(value) if isinstance(value, list | tuple) else [value]
    if not references:
        raise InputError(f"{key}: the list of sources is empty.")
    sources: list[NamedSource] = []
    for reference in references:
        with prefix_errors(key):
            name, source = resolver.open_source(reference, key)
            if resolver.needs_labels:
                _check_labels(name, source, key, resolver)
        used_names = {other.name for other in (*opened, *sources)}
        candidates = (name if number == 1 else f"{name}-{number}" for number in count(1))
        unique_name = next(candidate for candidate in candidates if candidate not in used_names)
        sources.append(NamedSource(key, unique_name, source))
    return sources


def merge_classes(class_lists: Sequence[list[str]]) -> list[str]:
    """Return the union of the sources' classes, in the first one's order unless the others add classes."""
    names = {name for classes in class_lists for name in classes}
    return class_lists[0] if len(class_lists[0]) == len(names) else sort_class_names(names)


def _check_labels(name: str, source: Source, key: str, resolver: SourceResolver) -> None:
    """Require a label for each sample, except in the splits that `data.val` and `data.test` replace."""
    metadata = source.metadata
    is_unlabeled = metadata.labels == NO_LABEL
    for split, replacement in ((VAL, resolver.spec.val), (TEST, resolver.spec.test)):
        if key == SOURCE_KEY and replacement is not None:
            is_unlabeled &= metadata.splits != split
    if is_unlabeled.any():
        scope = ""
        if (metadata.labels != NO_LABEL).any():
            scope = f" for its {SPLITS[metadata.splits[is_unlabeled][0]]} split"
        raise InputError(
            f"{name} has no labels{scope}. Provide a subdirectory for each class, a table of paths and labels, "
            "or the name of the label array as data.labels."
        )
