"""The commands that say what a search found and what to search next."""

import shlex
from typing import Annotated

from typer import Argument, Exit, Option

from tune_harness.cli import flags
from tune_harness.cli.output import print_json, print_lines
from tune_harness.errors import InputError
from tune_harness.messages import get_logger

logger = get_logger(__name__)


def report(
    location: flags.Dir,
    to: Annotated[str | None, Option(metavar="FILE.html", help="By default report.html in the experiment.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the analysis. Writes no page unless --to is given.")] = False,
    histograms: Annotated[
        str | None, Option(metavar="PATTERN", help="Also write a PNG for each layer that matches, as in 'head.*'.")
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Open the page, and update it until the search ends.")] = False,
    force: flags.Force = False,
) -> None:
    """Write one HTML page with the result, advice and pictures."""
    from tune_harness.experiment.reader import ExperimentSnapshot

    if watch and as_json:
        raise InputError("--watch and --json can't be combined: --json prints one document.")
    snapshot = ExperimentSnapshot.open(location)
    lines = []
    if watch:
        from tune_harness.api.signals import Interrupted, Signals
        from tune_harness.report.watch import watch_report

        try:
            with Signals():
                lines = [f"Wrote {path}" for path in watch_report(snapshot, to, histograms, force)]
        except Interrupted as interrupt:
            logger.info(f"{interrupt} The page is no longer updated.")
            raise Exit(128 + interrupt.number) from None
    elif not as_json or to is not None or histograms is not None:
        from tune_harness.report.writing import write_report

        lines = [f"Wrote {path}" for path in write_report(snapshot, to, histograms, force)]
    if as_json:
        from tune_harness.report.analysis import analyze_search
        from tune_harness.report.search_analysis import SearchAnalysis

        for line in lines:
            logger.info(line)
        print_json(analyze_search(SearchAnalysis(snapshot)))
    else:
        print_lines(lines)


def compare(
    locations: Annotated[list[str], Argument(metavar="DIR DIR...", help="The experiments.")],
    to: Annotated[str | None, Option(metavar="FILE.html", help="Also write the comparison as a page.")] = None,
    as_json: flags.Json = False,
    force: flags.Force = False,
) -> None:
    """Set experiments side by side, and say whether their differences exceed the noise."""
    from tune_harness.api import comparison
    from tune_harness.report.comparison_text import print_comparison

    document = comparison.compare(locations, to=to, force=force)
    if to is not None:
        logger.info(f"Wrote {to}")
    if as_json:
        print_json(document)
    else:
        print_comparison(document)


def refine(
    location: flags.Dir,
    to: Annotated[str, Option(metavar="FILE.yaml", help="The space to write.")],
    force: flags.Force = False,
) -> None:
    """Write the next space to search, from what this one found."""
    from tune_harness.experiment.reader import ExperimentSnapshot
    from tune_harness.report import refinement

    path, changes = refinement.refine_space(ExperimentSnapshot.open(location), to, force)
    print_lines(
        [*changes, f"Wrote {path}. To search it:", shlex.join(["python", "-m", "tune_harness", "--space", str(path)])]
    )
