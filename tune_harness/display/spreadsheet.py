"""Rows as CSV in which users' text stays text."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tune_harness.messages import escape_control_characters

_FORMULA = re.compile(r"\s*[=+\-@]")


def format_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return CSV with a column for every key of any row, and `error` last."""
    keys = sorted(dict.fromkeys(key for row in rows for key in row), key=lambda key: key == "error")
    text = io.StringIO()
    table: list[list[Any]] = [keys, *([row.get(key) for key in keys] for row in rows)] if rows else []
    csv.writer(text, lineterminator="\n").writerows(map(_format_cell, line) for line in table)
    return text.getvalue()


def _format_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    prefix = "'" if _FORMULA.match(value) else ""
    return prefix + escape_control_characters(value)
