"""Decide whether a directory's labels come from the tables in it or from its subdirectories."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tune_harness.data.names import TEST, VAL, format_truncated_list, parse_split_name
from tune_harness.data.sources import table_file
from tune_harness.data.sources.directory_layout import DirectoryLayout
from tune_harness.data.sources.directory_tree import DirectoryTree
from tune_harness.data.sources.listing import ImageRecord, ImageRecords
from tune_harness.data.sources.table import find_table_images, list_table, read_groups
from tune_harness.data.sources.table_columns import Table, open_table
from tune_harness.errors import InputError
from tune_harness.formats import FORMAT_VERSION
from tune_harness.messages import get_logger
from tune_harness.space.data import DataSpec

logger = get_logger(__name__)

DIRECTORY_LABELS = "directory"
"""The value of `data.labels` that selects the subdirectories, whatever tables there are."""

_OUTPUT_TABLE_WORDS = ("submission", "predict")
_MAX_TABLES = 100
_MIN_ROWS_PER_CLASS = 5


def list_with_tables(tree: DirectoryTree, layout: DirectoryLayout, spec: DataSpec) -> ImageRecords | None:
    """Return the records of a directory that has label tables, or None if it has none.

    Tables that agree with the class directories add groups, splits and further images. Tables that disagree replace
    them if they label every image.

    Raises:
        InputError: A label table is invalid, or it is ambiguous which labels are meant.
    """
    labels = {record.path: record.label for record in layout.records if record.label is not None}
    if not layout.has_classes:
        if spec.labels == DIRECTORY_LABELS:
            return None
        return _combine_tables(_select_tables(list(_iter_tables(tree, spec))), tree, layout, {})
    try:
        tables = list(_iter_tables(tree, spec, skip_invalid=True))
        if spec.labels != DIRECTORY_LABELS:
            label_tables = [table for table in tables if _is_label_table(table, labels)]
            if spec.labels is not None or not all(_is_redundant(table, layout, labels) for table in label_tables):
                return _combine_tables(label_tables, tree, layout, labels)
        return _add_groups(tables, layout)
    except InputError as error:
        raise InputError(f"{error} To use the subdirectories as classes, set data.labels={DIRECTORY_LABELS}.") from None


def _combine_tables(
    tables: list[Table], tree: DirectoryTree, layout: DirectoryLayout, labels: dict[str, str]
) -> ImageRecords | None:
    if not tables:
        return None
    names = format_truncated_list([os.path.relpath(table.file, tree.root) for table in tables])
    listings = [_list_table_with_splits(table, layout) for table in tables]
    group_name = next((listing.group_name for listing in listings if listing.group_name), None)
    records = [record for listing in listings for record in listing.records]
    records_by_path = {record.path: record for record in records}
    if len(records_by_path) < sum(len({record.path for record in listing.records}) for listing in listings):
        raise InputError(f"{tree.root} has the tables {names}, which list the same images. Pass one as data.source.")
    if labels and _is_same_partition((record.label, labels.get(record.path)) for record in records):
        return ImageRecords(_extend_layout(layout, labels, records_by_path), group_name)
    if uncovered_paths := [path for path in labels if path not in records_by_path]:
        raise InputError(
            f"the labels in {names} differ from the subdirectories of {tree.root}, and are missing for "
            f"{format_truncated_list(uncovered_paths, 3)}. To use a table's rows alone, pass it as data.source."
        )
    unlisted_paths = [path for paths in tree.images.values() for path in paths if path not in records_by_path]
    logger.info(f"Reading the labels from {names}.")
    if unlisted_paths:
        logger.warning(
            f"Skipping {len(unlisted_paths):,} images that have no label in {names}: "
            f"{format_truncated_list(unlisted_paths, 3)}"
        )
    return ImageRecords(records, group_name)


def _find_table_files(tree: DirectoryTree) -> list[Path]:
    files = []
    for path in tree.find_files(table_file.SUFFIXES):
        name = os.path.basename(path).lower()
        if any(word in name for word in _OUTPUT_TABLE_WORDS):
            continue
        # Most text files are licenses, notes or one image's annotations.
        stem = name.removesuffix(".txt")
        split, words = parse_split_name(stem)
        if stem == name or "labels" in words or (split is not None and set(words) <= {"list", "label"}):
            files.append(Path(path))
    if len(files) > _MAX_TABLES:
        logger.warning(f"Not reading the {len(files):,} tables in {tree.root}, as the limit is {_MAX_TABLES}.")
        return []
    return files


def _iter_tables(tree: DirectoryTree, spec: DataSpec, *, skip_invalid: bool = False) -> Iterator[Table]:
    """Yield the tables that list images and say something about them."""
    for file in _find_table_files(tree):
        try:
            table = open_table(file, spec, FORMAT_VERSION)
        except InputError as error:
            if not skip_invalid:
                raise
            logger.warning(f"Skipping a table: {error}")
            continue
        if not table or not (table.image_column_candidates or (spec.images and table.has_column(spec.images))):
            continue
        lacks_labels = spec.labels not in (None, DIRECTORY_LABELS) and not table.has_column(str(spec.labels))
        if lacks_labels and table.named_split in (VAL, TEST):
            continue
        # In a list of classes, no value repeats, and the ids may match `0.jpg` by accident.
        has_paths = table_file.has_image_suffix(table.sample_cells[table.image_column])
        if any(has_paths or len(set(table.get_values(column))) < len(table.rows) for column in table.other_columns):
            yield table


def _select_tables(tables: list[Table]) -> list[Table]:
    """Omit the validation and test tables that lack the training table's labels."""
    training_tables = [table for table in tables if table.named_split not in (VAL, TEST)]
    return [
        table
        for table in tables
        if table.evident_label_columns
        or any((table.titles, table.other_columns) == (other.titles, other.other_columns) for other in training_tables)
    ]


def _is_label_table(table: Table, directory_labels: dict[str, str]) -> bool:
    """Return whether a table beside class directories has labels."""
    if table.spec.labels is not None:
        return True
    evident_columns = table.evident_label_columns
    group_column = table.find_group_column(evident_columns)
    row_labels = [directory_labels.get(path or "") for path in find_table_images(table)]
    columns = [column for column in table.other_columns if column != group_column]
    if not any(row_labels):
        return bool(evident_columns)
    matching_columns = [column for column in columns if _has_same_partition(table, [column], row_labels)]
    if len(evident_columns) == 1 and matching_columns and evident_columns[0] not in matching_columns:
        raise InputError(
            f"in {table.file}, the column '{table.titles[matching_columns[0]]}' matches the subdirectories, and "
            f"'{table.titles[evident_columns[0]]}' does not. Set data.labels to the column that holds the labels."
        )
    if evident_columns or (matching_columns and len(columns) == 1):
        return True
    may_have_labels = not matching_columns and any(_is_categorical(table.get_values(column)) for column in columns)
    if may_have_labels:
        raise InputError(
            f"{table.file} has the columns {format_truncated_list(table.titles, 20)}, which may hold other labels "
            "than the subdirectories. To use a column, set data.labels to its title."
        )
    return False


def _is_redundant(table: Table, layout: DirectoryLayout, directory_labels: dict[str, str]) -> bool:
    """Return whether `table` only repeats the directories' labels and splits. Outdated rows are then no error."""
    label_columns = table.select_label_columns()
    has_splits = table.split_column is not None or table.named_split is not None
    if has_splits and not layout.splits_by_path:
        return False
    paths = find_table_images(table)
    if any(path and path not in directory_labels for path in paths):
        return False
    return _has_same_partition(table, label_columns, [directory_labels.get(path or "") for path in paths])


def _has_same_partition(table: Table, columns: list[int], labels: list[str | None]) -> bool:
    values = zip(*map(table.get_values, columns), strict=True)
    return _is_same_partition(zip(values, labels, strict=True))


def _list_table_with_splits(table: Table, layout: DirectoryLayout) -> ImageRecords:
    """List `table`. A row's split is in its split column, else in the table's name, else in the image's directory."""
    listing = list_table(table, needs_labels=True)
    named_split = table.named_split
    records = []
    for record in listing.records:
        path = os.path.normpath(record.path)
        split = record.split
        if table.split_column is None:
            split = layout.splits_by_path.get(path, split) if named_split is None else named_split
        records.append(record._replace(path=path, split=split))
    return listing._replace(records=records)


def _add_groups(tables: list[Table], layout: DirectoryLayout) -> ImageRecords | None:
    """Return the directories' records with the tables' groups, or None if no table has groups."""
    groups: dict[str | None, str] = {}
    group_name = None
    for table in tables:
        if (column := table.find_group_column()) is not None:
            group_name = table.titles[column]
            groups |= zip(find_table_images(table), read_groups(table, column), strict=True)
    records = [record._replace(group=groups.get(record.path, "")) for record in layout.records]
    # In face or speaker identification, the subject is the class.
    if group_name is None or _is_same_partition((record.label, record.group or None) for record in records):
        return None
    layout.commit_records()
    return ImageRecords(records, group_name)


def _extend_layout(
    layout: DirectoryLayout, labels: dict[str, str], table_records: dict[str, ImageRecord]
) -> list[ImageRecord]:
    """Add the groups, splits and further images of tables whose labels correspond to the class directories."""
    class_names = {record.label: labels[path] for path, record in table_records.items() if path in labels}
    records = [
        record._replace(label=labels.get(path) or class_names.get(record.label, record.label))
        for path, record in table_records.items()
    ]
    return records + [record for record in layout.commit_records(table_records) if record.path not in table_records]


def _is_same_partition(pairs: Iterable[tuple[object, str | None]]) -> bool:
    """Return whether two labelings differ at most in their names. Pairs without a second label are ignored."""
    distinct_pairs = {pair for pair in pairs if pair[1] is not None}
    return len(distinct_pairs) == len(dict(distinct_pairs)) == len({second for _, second in distinct_pairs})


def _is_categorical(values: Sequence[str]) -> bool:
    return 1 < len(set(values)) <= len(values) / _MIN_ROWS_PER_CLASS
