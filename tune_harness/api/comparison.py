"""Comparing experiments. It imports neither Ray nor torch."""

import os
from collections.abc import Iterable
from typing import Any

from tune_harness.report.comparison import compare_searches, open_experiments


def compare(
    paths: Iterable[str | os.PathLike[str]], *, to: str | os.PathLike[str] | None = None, force: bool = False
) -> dict[str, Any]:
    """Compare the results of experiments with their noise, and compare their splits and spaces.

    Args:
        paths: Two or more directories or `s3://` URLs.
        to: An HTML file to which the comparison is also written.
        force: Replace `to` even if it is not a previous comparison.

    Returns:
        What `compare --json` prints.

    Raises:
        InputError: `paths` are not two or more distinct experiments, or `to` is invalid or in the way.
    """
    analyses = open_experiments(paths)
    document = compare_searches(analyses)
    if to is not None:
        from tune_harness.report.comparison_page import write_comparison_page

        write_comparison_page(analyses, document, to, force)
    return document
