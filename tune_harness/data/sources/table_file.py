"""Parse a text file into rows of cells: delimited text as spreadsheets save it, `path label` lines, or JSON Lines."""

import csv
import io
import json
import re
from pathlib import Path
from typing import NamedTuple

from tune_harness.data import image_io
from tune_harness.data.sources.directory_tree import UNSUPPORTED_IMAGE_SUFFIXES
from tune_harness.errors import InputError

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
IMAGE_SUFFIXES = image_io.SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES

_DELIMITERS = ",;\t|"
_SAMPLE_LENGTH = 50_000
_PATH_AND_LABEL = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.+)", re.IGNORECASE)


class Row(NamedTuple):
    line_number: int
    cells: list[str]


def read_rows(file: Path, encoding: str) -> list[Row]:
    """Return the rows of `file`, without empty rows and comments.

    Raises:
        InputError: The file is not valid in `encoding`, or is malformed.
    """
    try:
        text = file.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{file} is not {encoding} text: {error}. Save it as CSV UTF-8, or set data.encoding (cp1252, utf-16)."
        ) from None
    if file.suffix.lower() == ".jsonl":
        return _parse_json_lines(file, text)

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        rows = [cells for _, cells in _parse_delimited(text[:_SAMPLE_LENGTH], delimiter)]
        split_rows = [cells for cells in rows if len(cells) > 1]
        if any(any(map(has_image_suffix, cells)) for cells in rows):
            return sum(any(map(has_image_suffix, cells)) for cells in split_rows), 0
        return 0, len(split_rows)

    try:
        rows = _parse_delimited(text, max(_DELIMITERS, key=score_delimiter))
    except csv.Error as error:
        raise InputError(f"{file} is not a valid table: {error}.") from None
    if all(len(cells) == 1 and not has_image_suffix(cells[0]) for _, cells in rows):
        return [Row(line_number, _split_at_spaces(cells[0])) for line_number, cells in rows]
    return rows


def has_image_suffix(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def count_values(cells: list[str]) -> int:
    """Return the number of nonempty cells."""
    return sum(map(bool, cells))


def _parse_delimited(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells) and not _is_comment(row.cells)]


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and count_values(cells) == 1 and not has_image_suffix(cells[0])


def _split_at_spaces(line: str) -> list[str]:
    """Split a `path label` line. The path and a text label may contain spaces."""
    match = _PATH_AND_LABEL.fullmatch(line)
    if not match:
        return line.split()
    path, remainder = match.groups()
    if re.fullmatch(r"[-\d.\s]+", remainder):
        return [path, *remainder.split()]
    return [path, remainder]


def _parse_json_lines(file: Path, text: str) -> list[Row]:
    objects = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            objects[line_number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file}, line {line_number} is not valid JSON: {error}.") from None
        if not isinstance(objects[line_number], dict):
            raise InputError(f"{file}, line {line_number} must be a JSON object, but is {line:.40}.")
    titles = list(dict.fromkeys(key for values in objects.values() for key in values))
    rows = [Row(0, titles)]
    for line_number, values in objects.items():
        rows.append(Row(line_number, ["" if values.get(key) is None else str(values[key]).strip() for key in titles]))
    return rows
