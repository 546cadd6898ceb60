"""Convert the rows of a label table to image records, and validate them."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from tune_harness.data.names import SPLIT_WORDS, TRAIN, format_truncated_list, normalize_class_name
from tune_harness.data.sources.listing import ImageRecord, ImageRecords
from tune_harness.data.sources.table_columns import Table, parse_flag
from tune_harness.data.sources.table_file import has_image_suffix
from tune_harness.errors import InputError, format_suggestion
from tune_harness.messages import get_logger

logger = get_logger(__name__)

_MISSING_VALUES = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "NULL")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]{3,}[!?]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
_LIST_OR_OBJECT = re.compile(r"\[.*,.*\]|\{.+:.+\}")
# Not three decimals, as 1.000 may be a thousand.
_FORMATTED_NUMBER = re.compile(r"-?\d+([.,]0{1,2}|([.,]\d+)?[eE][+-]\d\d)")


def list_table(table: Table, needs_labels: bool) -> ImageRecords:
    """Return a record for each row. Without a split column, all rows are training data.

    Raises:
        InputError: A column is ambiguous, or a row is invalid.
    """
    label_columns = table.select_label_columns() if needs_labels else table.evident_label_columns
    group_column = table.find_group_column(label_columns)
    width = max(len(table.rows[0].cells), len(table.titles))
    has_suffixes = any(map(has_image_suffix, table.get_values(table.image_column)))
    labels = []
    for line_number, cells in table.rows:
        location = f"{table.file}, line {line_number}"
        reference = cells[table.image_column]
        if any(cells[width:]):
            raise InputError(f"{location} has more cells than the first row. Quote values that contain the delimiter.")
        if not reference or (has_suffixes and not has_image_suffix(reference)):
            raise InputError(f"{location}: '{reference}' is not the path of an image.")
        labels.append(_read_label(table, cells, label_columns, location))
        if labels[-1] is None and needs_labels:
            raise InputError(f"{location}: '{reference}' has no label.")
    _check_spelling(table, labels)

    splits = _read_splits(table) or [TRAIN] * len(table.rows)
    groups = [""] * len(table.rows) if group_column is None else read_groups(table, group_column)
    paths = find_table_images(table)
    references = table.get_values(table.image_column)
    if missing := [reference for reference, path in zip(references, paths, strict=True) if path is None]:
        raise InputError(f"{table.file} lists images that don't exist: {format_truncated_list(missing, 20)}.")
    records = list(map(ImageRecord, filter(None, paths), labels, splits, groups, strict=True))
    if table.format_version > 1:
        _check_single_labels(table, records)
    return ImageRecords(records, None if group_column is None else table.titles[group_column])


def find_table_images(table: Table) -> list[str | None]:
    """Return the image file of each row, or None where there is none."""
    splits: Sequence[int | None] = _read_splits(table) or [table.named_split] * len(table.rows)
    return table.locator.find_images(table.get_values(table.image_column), splits)


def read_groups(table: Table, column: int) -> list[str]:
    """Return each row's group, or an empty string where the cell has no value."""
    return ["" if cell in _MISSING_VALUES else _normalize_value(cell) for cell in table.get_values(column)]


def _read_splits(table: Table) -> list[int]:
    if table.split_column is None:
        return []
    splits = []
    for line_number, cells in table.rows:
        name = cells[table.split_column]
        if name.lower() not in SPLIT_WORDS:
            suggestion = format_suggestion(name, SPLIT_WORDS)
            raise InputError(f"{table.file}, line {line_number}: '{name}' is not a split. {suggestion}")
        splits.append(SPLIT_WORDS[name.lower()])
    return splits


def _read_label(table: Table, cells: list[str], columns: list[int], location: str) -> str | None:
    if len(columns) > 1:
        if invalid_cells := [cells[column] for column in columns if parse_flag(cells[column]) is None]:
            raise InputError(f"{location}: {invalid_cells[0]!r} is in a one-hot column, so it must be 0 or 1.")
        names = [normalize_class_name(table.titles[column]) for column in columns if parse_flag(cells[column])]
        if len(names) > 1:
            raise InputError(f"{location} has the labels {format_truncated_list(names)}, but an image must have one.")
        return names[0] if names else None
    if not columns or (cell := cells[columns[0]]) in _MISSING_VALUES:
        return None
    if _SPREADSHEET_ERROR.fullmatch(cell) or _CONTROL_CHARACTER.search(cell):
        raise InputError(f"{location}: {cell!r} is not a label. It is a spreadsheet error, or has control characters.")
    if table.format_version > 1 and _LIST_OR_OBJECT.fullmatch(cell):
        raise InputError(f"{location}: {cell!r:.80} is not a label. It has several values, but an image must have one.")
    return _normalize_value(cell)


def _normalize_value(cell: str) -> str:
    if _FORMATTED_NUMBER.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
        return str(int(number))
    return normalize_class_name(cell)


def _check_single_labels(table: Table, records: list[ImageRecord]) -> None:
    first_rows: dict[str, int] = {}
    for row, record in enumerate(records):
        first_row = first_rows.setdefault(os.path.normpath(record.path), row)
        if records[first_row].label != record.label:
            raise InputError(
                f"{table.file} labels {record.path} as '{records[first_row].label}' in line "
                f"{table.rows[first_row].line_number} and as '{record.label}' in line {table.rows[row].line_number}. "
                "An image must have one label."
            )


def _check_spelling(table: Table, labels: list[str | None]) -> None:
    """Reject `Cat` beside `cat`, and warn of possible typing errors. Single letters are case-sensitive."""
    counts = Counter(label for label in labels if label)
    spellings: dict[str, str] = {}
    for label in sorted(counts):
        folded = unicodedata.normalize("NFKC", label.casefold() if len(label) > 1 else label)
        if (other := spellings.setdefault(" ".join(folded.split()), label)) != label:
            raise InputError(
                f"{table.file} has the labels '{other}' and '{label}', which differ only in case or spacing. "
                "Use one spelling, or rename one class."
            )
    if singletons := sorted(label for label, count in counts.items() if count == 1):
        logger.warning(
            f"Only one row of {table.file.name} has each of these labels, so check their spelling: "
            f"{format_truncated_list(singletons)}"
        )
