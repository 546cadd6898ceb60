"""The comparison of experiments as one HTML file that needs no network."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tune_harness.export.output_file import OutputFile
from tune_harness.report.comparison import group_by_metric
from tune_harness.report.comparison_text import build_difference_rows, build_result_rows, describe_splits
from tune_harness.report.page import HTML_SUFFIXES, render_template
from tune_harness.report.plots import progress, theme
from tune_harness.report.search_analysis import SearchAnalysis

_SIGNATURE = "tune_harness compare"


@theme.apply_theme()
def write_comparison_page(
    analyses: Sequence[SearchAnalysis], document: Mapping[str, Any], to: str | os.PathLike[str], force: bool
) -> None:
    """Write the page of `document`, which is `compare_searches(analyses)`.

    Raises:
        InputError: `to` is not a local HTML file, or is a file other than a comparison and `force` is False.
    """
    output = OutputFile.from_path(to, HTML_SUFFIXES)
    output.check_writable(force, signature=_SIGNATURE)
    page = render_template(
        "comparison.html",
        signature=_SIGNATURE,
        experiments=document["experiments"],
        split_sentences=describe_splits(document),
        result_rows=build_result_rows(document),
        difference_rows=build_difference_rows(document),
        charts=list(map(progress.plot_compared_scores, group_by_metric(analyses))),
    )
    output.write(page)
