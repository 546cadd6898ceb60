"""`data.groups`: samples that must stay in one split, such as the images of one patient."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tune_harness.data.names import normalize_title

AUTO_GROUPS = "auto"
NO_GROUPS = "none"

# Coarsest first: one patient has several lesions or studies.
_GROUP_TITLE_PATTERNS = (
    r"(patient|subject|participant|donor|speaker)(s|ids?|uid|no|number|code|name)?",
    r"(person|individual|writer|case|lesion|study|exam|slide|series|scan|video|recording|group)(instance)?u?ids?",
    r"groups",
)


@dataclass(frozen=True)
class SampleGroups:
    name: str
    """The column, array or pattern that the values come from, for messages."""
    values: Sequence[str]
    """The group of each sample. An empty string means that the sample is in no group."""


def find_group_name(names: Iterable[str], setting: str) -> str | None:
    """Return the column or array that holds the groups, or None if there is none.

    Args:
        names: The candidates, without the images and the labels.
        setting: The value of `data.groups`.
    """
    if setting == NO_GROUPS:
        return None
    patterns = _GROUP_TITLE_PATTERNS if setting == AUTO_GROUPS else [re.escape(normalize_title(setting))]
    titles = {name: normalize_title(name) for name in names}
    matches = (name for pattern in patterns for name, title in titles.items() if title and re.fullmatch(pattern, title))
    return next(matches, None)


def match_file_groups(paths: Sequence[str], pattern: str) -> SampleGroups | None:
    """Return the text that `pattern` captures in each file name, or else in each path below the common directory.

    Returns:
        None unless `pattern` is a regular expression that matches every file.
    """
    try:
        expression = re.compile(pattern)
    except re.error:
        return None
    prefix_length = len(os.path.commonpath({os.path.dirname(path) for path in paths})) + 1
    for texts in (map(os.path.basename, paths), (path[prefix_length:] for path in paths)):
        matches = map(expression.search, texts)
        values = ["/".join(match.groups("")) or match[0] for match in matches if match]
        if len(values) == len(paths) and all(values):
            return SampleGroups(pattern, values)
    return None
