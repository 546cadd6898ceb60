"""Find a table's header, and the columns that hold the images, labels, splits and groups."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tune_harness.data import image_io
from tune_harness.data.groups import find_group_name
from tune_harness.data.names import SPLIT_WORDS, format_truncated_list, normalize_title, parse_split_name
from tune_harness.data.sources.image_locator import ImageLocator
from tune_harness.data.sources.table_file import Row, count_values, has_image_suffix, read_rows
from tune_harness.errors import InputError, format_suggestion
from tune_harness.space.data import DataSpec

_LABEL_TITLES = ("label", "labels", "class", "classname", "labelname", "category", "target", "y")
_LABEL_ID_TITLES = ("classid", "labelid", "categoryid")
_PATIENT_TITLES = ("patient", "patientid")
_SPLIT_TITLES = ("split", "set", "subset", "partition", "dataset", "usage")
_GEOMETRY_TITLE = re.compile(r"(roi|bbox|box|center)?[xyz](min|max|center|\d)?|width|height|w|h|bbox|(file)?size")
_IMAGE_TITLE = re.compile(r"(image|img|file|photo)?(s|id|name|path|file|filename)?")
_ID_TITLE = re.compile(r"id|im(a)?g|file|name|photo|pic|code|key|path|sample")
_FLAG = re.compile(r"(0|(?P<one>1))([.,]0+)?(e\+00)?|false|(?P<true>true)", re.IGNORECASE)
_MIN_ONE_HOT_FRACTION = 0.9
_MAX_HEADER_ROWS = 50


@dataclass(frozen=True)
class Table:
    file: Path
    titles: list[str]
    rows: list[Row]
    """The data rows, padded to the length of the first."""
    sample_cells: list[str]
    """The first row that refers to an image."""
    locator: ImageLocator
    spec: DataSpec
    format_version: int

    @cached_property
    def image_column(self) -> int:
        return self._select_column("images", self.spec.images, self.image_column_candidates)

    @cached_property
    def image_column_candidates(self) -> list[int]:
        """The columns of paths, or else the columns of file names without a suffix."""
        is_image = _get_suffix_predicate(self.format_version)
        cells = dict(enumerate(self.sample_cells[: len(self.rows[0].cells)]))
        if columns := [column for column, cell in cells.items() if is_image(cell)]:
            return columns
        # Any column of small integers, such as labels, ages or a data frame's index, matches `0.jpg`.
        return [
            column
            for column, cell in cells.items()
            if self.locator.has_image(cell)
            and (not cell.isdecimal() or _ID_TITLE.search(self._normalized_titles.get(column, "id")))
            and len(set(self.get_values(column))) > len(self.rows) / 2
        ]

    @property
    def named_split(self) -> int | None:
        """The split in the table's file name."""
        return parse_split_name(self.file.stem)[0]

    @cached_property
    def split_column(self) -> int | None:
        for column in self._find_columns(_SPLIT_TITLES):
            if any(value.lower() in SPLIT_WORDS for value in self.get_values(column)):
                return column
        return None

    @cached_property
    def other_columns(self) -> list[int]:
        """The columns that may hold labels."""
        excluded = {self.image_column, self.split_column, *self._find_columns([""])}
        columns = [column for column in self._used_columns if column not in excluded]
        if self.format_version == 1:
            return columns
        titles = {column: self._normalized_titles.get(column, "") for column in columns}
        geometry = {column for column, title in titles.items() if _GEOMETRY_TITLE.fullmatch(title)}
        # Without a coordinate `x`, `y` is the usual name of the target.
        if "x" not in titles.values():
            geometry -= set(self._find_columns(["y"]))
        return [column for column in columns if column not in geometry]

    @cached_property
    def evident_label_columns(self) -> list[int]:
        """The column that `data.labels` or a conventional title marks as the labels, or the one-hot columns."""
        if self.spec.labels is not None:
            return [self._select_column("labels", self.spec.labels, [])]
        columns = self._find_columns(_LABEL_TITLES)
        if self.format_version > 1:
            one_hot_columns = self._find_one_hot_columns()
            if len(one_hot_columns) > 2 or (one_hot_columns and not columns):
                return one_hot_columns
            columns = [c for c in columns or self._find_columns(_LABEL_ID_TITLES) if c in self.other_columns]
        return columns if len(columns) == 1 else []

    def select_label_columns(self) -> list[int]:
        """Return the label column, or the one-hot columns.

        Raises:
            InputError: The choice is ambiguous.
        """
        if self.evident_label_columns:
            return self.evident_label_columns
        columns = self.other_columns
        if empty_columns := set(self._find_columns(_LABEL_TITLES)) - set(self._used_columns):
            columns = sorted(empty_columns)
        elif len(columns) > 1 or (self.format_version > 1 and self._find_columns(_PATIENT_TITLES)):
            # As the only other column, a subject or a speaker is the class, but a patient is not.
            columns = [column for column in columns if column != self.find_group_column()]
        return [self._select_column("labels", None, columns)]

    def find_group_column(self, label_columns: Collection[int] = ()) -> int | None:
        """Return the column that `data.groups` selects, if there is one."""
        excluded = {self.image_column, *label_columns}
        columns = {self.titles[column]: column for column in self._normalized_titles if column not in excluded}
        title = find_group_name(columns, self.spec.groups)
        return None if title is None else columns[title]

    def has_column(self, title: str) -> bool:
        return bool(self._find_columns([normalize_title(title)]))

    def get_values(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.rows]

    @cached_property
    def _used_columns(self) -> list[int]:
        return [column for column in range(len(self.rows[0].cells)) if any(cells[column] for _, cells in self.rows)]

    @cached_property
    def _normalized_titles(self) -> dict[int, str]:
        return dict(enumerate(map(normalize_title, self.titles[: len(self.rows[0].cells)])))

    def _find_columns(self, titles: Collection[str]) -> list[int]:
        return [column for column, title in self._normalized_titles.items() if title in titles]

    def _find_one_hot_columns(self) -> list[int]:
        """Return all remaining columns if nearly every row has a single 1 among 0s in them."""
        excluded = {self.image_column, self.split_column, self.find_group_column()}
        columns = [column for column, title in self._normalized_titles.items() if title and column not in excluded]
        flag_rows = ([parse_flag(cells[column]) for column in columns] for _, cells in self.rows)
        valid_count = sum(None not in flags and flags.count(True) == 1 for flags in flag_rows)
        return columns if len(columns) > 1 and valid_count > _MIN_ONE_HOT_FRACTION * len(self.rows) else []

    def _select_column(self, setting: str, title: str | None, candidates: list[int]) -> int:
        if title is not None and not (candidates := self._find_columns([normalize_title(title)])):
            suggestion = format_suggestion(title, self.titles)
            raise InputError(f"data.{setting}: {self.file} has no column '{title}'. {suggestion}")
        if len(candidates) != 1:
            problem = f"has the columns {format_truncated_list(self.titles, 20)}" if self.titles else "needs a header"
            raise InputError(f"{self.file} {problem}. Set data.{setting} to the column that holds the {setting}.")
        return candidates[0]


def parse_flag(cell: str) -> bool | None:
    """Return the value of a one-hot cell, or None if it is neither 0 nor 1."""
    match = _FLAG.fullmatch(cell)
    return None if match is None else match["one"] is not None or match["true"] is not None


def open_table(file: Path, spec: DataSpec, format_version: int) -> Table | None:
    """Read `file` and separate its header from its data. Return None if no cell refers to an image."""
    rows = read_rows(file, spec.encoding)
    locator = ImageLocator(file)
    start = _find_first_row(rows, _get_suffix_predicate(format_version))
    if start is None:
        start = _find_first_id_row(rows[:_MAX_HEADER_ROWS], locator)
    if start is None:
        return None
    sample_cells = rows[start].cells
    if format_version > 1:
        start = _find_data_start(rows, start)
    # Above the data, the last row with the most values is the header, and the others are captions.
    titles = max((cells for _, cells in reversed(rows[:start])), key=count_values, default=[])
    width = len(sample_cells)
    data_rows = [Row(number, cells + [""] * (width - len(cells))) for number, cells in rows[start:] if cells != titles]
    return Table(file, titles, data_rows, sample_cells, locator, spec, format_version) if data_rows else None


def _get_suffix_predicate(format_version: int) -> Callable[[str], bool]:
    if format_version == 1:
        return lambda cell: cell.lower().endswith(image_io.SUFFIXES)
    return has_image_suffix


def _find_first_row(rows: list[Row], is_image: Callable[[str], bool]) -> int | None:
    return next((index for index, (_, cells) in enumerate(rows) if any(map(is_image, cells))), None)


def _find_first_id_row(rows: list[Row], locator: ImageLocator) -> int | None:
    # One-hot titles such as `0` and `1` match `0.jpg`, so the header is excluded first.
    header_index = next((index for index, (_, cells) in enumerate(rows) if _has_image_title(cells)), -1)
    start = _find_first_row(rows[header_index + 1 :], locator.has_image)
    return None if start is None else header_index + 1 + start


def _has_image_title(cells: list[str]) -> bool:
    return any(title and _IMAGE_TITLE.fullmatch(title) for title in map(normalize_title, cells))


def _find_data_start(rows: list[Row], start: int) -> int:
    """Move `start` up over data rows without a valid image, so that they are reported and not taken for captions.

    A row is data if it is below an evident header, or repeats a value of its column, such as a label.
    """
    while start > 0:
        cells = rows[start - 1].cells
        if count_values(cells) < 2 or _has_image_title(cells) or set(map(normalize_title, cells)) & {*_LABEL_TITLES}:
            break
        headers = (other for _, other in rows[: start - 1] if _has_image_title(other))
        is_below_header = any(count_values(header) >= count_values(cells) for header in headers)
        pairs = (pair for _, other in rows[start:] if other != cells for pair in zip(cells, other, strict=False))
        if not is_below_header and not any(cell and cell == other_cell for cell, other_cell in pairs):
            break
        start -= 1
    return start
