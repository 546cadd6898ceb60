"""The image files of a source, before they are decoded."""

from collections.abc import Iterable
from typing import NamedTuple

from tune_harness.data.sources.files import Listing


class ImageRecord(NamedTuple):
    path: str
    label: str | None
    split: int
    group: str = ""


class ImageRecords(NamedTuple):
    records: list[ImageRecord]
    group_name: str | None = None
    """The column that the records' groups come from, if there is one."""


def create_listing(records: Iterable[ImageRecord]) -> Listing:
    """Convert one or more records to the parallel lists that `FileSource` takes."""
    paths, labels, splits, _ = zip(*records, strict=True)
    return Listing(list(paths), list(labels), list(splits))
