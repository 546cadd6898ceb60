"""The document of `compare --json` as a table and sentences, for the terminal and for the page."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from tune_harness.display.describe import describe_score, describe_settings, format_value
from tune_harness.messages import escape_control_characters
from tune_harness.space.durations import format_duration

_RELATION_TEXTS = {"same": "the same", "different": "different", "absent": "absent", "unknown": "unknown"}
_UNKNOWN_SPLIT_NOTE = (
    "Samples are unknown if your own code reads them, or if an experiment did not record them (format 1)."
)


def build_result_rows(document: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the cells of each row by its heading, with one for each experiment. An empty row is left out."""
    columns = list(map(_format_column, document["experiments"]))
    return {heading: cells for heading in columns[0] if any(cells := [column[heading] for column in columns])}


def build_difference_rows(document: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the cells of each key that differs between the spaces."""
    return {key: list(map(format_value, values)) for key, values in document["differences"].items()}


def describe_splits(document: Mapping[str, Any]) -> list[str]:
    """Return sentences that say which experiments share their validation and test samples."""
    pairs_by_relations: dict[tuple[str, str], list[str]] = {}
    for pair in document["splits"]:
        names = " and ".join(f"#{index + 1}" for index in pair["experiments"])
        pairs_by_relations.setdefault((pair["val"], pair["test"]), []).append(names)
    sentences = []
    for (val, test), pairs in pairs_by_relations.items():
        subject = "All experiments" if len(pairs_by_relations) == 1 and len(pairs) > 1 else ", ".join(pairs)
        sentences.append(
            f"{subject}: the validation samples are {_RELATION_TEXTS[val]}, and the test samples are "
            f"{_RELATION_TEXTS[test]}."
        )
    if any("unknown" in relations for relations in pairs_by_relations):
        sentences.append(_UNKNOWN_SPLIT_NOTE)
    return sentences


def print_comparison(document: Mapping[str, Any]) -> None:
    """Print the output of `compare`."""
    experiments = dict(enumerate(document["experiments"], 1))
    headings = ["", *(f"#{number}" for number in experiments)]
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    rows = [[heading, *cells] for heading, cells in build_result_rows(document).items()]
    if differences := build_difference_rows(document):
        rows += [[], ["Differences:"], *([key, *cells] for key, cells in differences.items())]
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120 * len(experiments)
    print(escape_control_characters("".join(f"#{number}  {one['path']}\n" for number, one in experiments.items())))
    console.print(table)
    results = [f"#{number}  {one['result']['text']}" for number, one in experiments.items()]
    print(escape_control_characters("\n".join(["", *results, *describe_splits(document)])))


def _format_column(experiment: Mapping[str, Any]) -> dict[str, str]:
    best = experiment["best"] or {}
    scores = dict(best.get("scores", {}))
    test_score = scores.pop("test", None)
    confirmed = best.get("confirmed")
    noise = experiment["noise"]
    return {
        "State": experiment["state"],
        "Trials": f"{experiment['trial_count']:,}",
        "Time": format_duration(experiment["elapsed"]),
        "Metric": f"{experiment['metric']} ({experiment['mode']})",
        "Best score": "".join(map(_format_score, scores.values())),
        "Test score": f"{test_score['metric']} {_format_score(test_score)}" if test_score else "",
        "Mean on fresh seeds": describe_score(confirmed["mean"]) if confirmed else "",
        "Noise of a score": f"{noise['size']:.2g}, from {noise['source']}" if noise else "",
        "Best trial": best.get("trial", ""),
        "Best settings": "\n".join(describe_settings({key: value}) for key, value in best.get("settings", {}).items()),
    }


def _format_score(score: Mapping[str, Any]) -> str:
    if not score["interval"]:
        return describe_score(score["value"])
    return f"{describe_score(score['value'])} (95%: {' to '.join(map(describe_score, score['interval']))})"
