"""A matplotlib figure of the page, whose marks have tooltips."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.axis import Axis
from matplotlib.collections import Collection, LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from tune_harness.messages import escape_control_characters
from tune_harness.report.plots.scales import Scale
from tune_harness.report.plots.svg import render_svg

POINTS_PER_INCH = 72
CHARACTER_WIDTH = 6.5
"""In points. Margins are estimated from it, because matplotlib's layout engines would draw each figure twice."""
WIDE_WIDTH = 1100
_MAX_TICK_LABEL_LENGTH = 24

type Point = tuple[float, float]


@dataclass(frozen=True)
class LegendEntry:
    label: str
    color: str
    is_hollow: bool = False


@dataclass
class Chart:
    """One pair of axes. The page shows the title, the legend and the caption as HTML around it.

    Sizes are in points, and keyword arguments are those of matplotlib's artists. It is used inside `apply_theme`.
    """

    title: str
    x: Scale
    y: Scale
    caption: str = ""
    legend: list[LegendEntry] = field(default_factory=list)
    width: float = 360
    height: float = 250
    top_margin: float = 8
    right_margin: float = 14

    def __post_init__(self) -> None:
        self._tooltips: list[str] = []
        self.figure = Figure((self.width / POINTS_PER_INCH, self.height / POINTS_PER_INCH), POINTS_PER_INCH)
        label_length = min(_MAX_TICK_LABEL_LENGTH, max(map(len, self.y.ticks.values()), default=0))
        left = max(5, label_length) * CHARACTER_WIDTH + (24 if self.y.label else 10)
        bottom = 38 if self.x.label else 8
        width = self.width - left - self.right_margin
        height = self.height - bottom - self.top_margin
        self.axes = self.figure.add_axes(
            (left / self.width, bottom / self.height, width / self.width, height / self.height), frame_on=False
        )
        self.axes.set_xscale(self.x.mapping)
        self.axes.set_yscale(self.y.mapping)
        _set_ticks(self.axes.xaxis, self.x, max(6, int(self.width / CHARACTER_WIDTH / max(1, len(self.x.ticks)))))
        _set_ticks(self.axes.yaxis, self.y, _MAX_TICK_LABEL_LENGTH)
        self.axes.set(xlim=self.x.padded_limits, ylim=self.y.padded_limits)
        self.axes.set_xlabel(truncate_text(self.x.label + self.x.note, 45))
        self.axes.set_ylabel(truncate_text(self.y.label + self.y.note, 36), va="top")
        # Fixed positions of the labels and the title, so that matplotlib does not measure the tick labels.
        self.axes.xaxis.set_label_coords(0.5, -23 / height)
        self.axes.yaxis.set_label_coords((1 - left) / width, 0.5)
        self.axes.set_title("", y=1.0)

    @property
    def is_wide(self) -> bool:
        return self.width >= WIDE_WIDTH

    def add_markers(self, points: Sequence[Point], tooltips: Sequence[str], radius: float, **style: Any) -> None:
        if points:
            x, y = zip(*points, strict=True)
            self._set_tooltips(self.axes.scatter(x, y, (2 * radius) ** 2, zorder=3, **style), tooltips)

    def add_lines(self, lines: Sequence[Sequence[Point]], tooltips: Sequence[str], **style: Any) -> None:
        self._add_collection(LineCollection(lines, joinstyle="round", **style), tooltips)

    def add_polygons(self, polygons: Sequence[Sequence[Point]], tooltips: Sequence[str], **style: Any) -> None:
        self._add_collection(PolyCollection(polygons, **style), tooltips)

    def add_text(self, x: float, y: float, text: str, max_length: int = 60, **style: Any) -> None:
        self.axes.text(x, y, truncate_text(text, max_length), **{"ha": "center", "va": "center_baseline", **style})

    def render_svg(self) -> str:
        return render_svg(self.figure, self.title, self._tooltips)

    def _add_collection(self, collection: Collection, tooltips: Sequence[str]) -> None:
        self._set_tooltips(self.axes.add_collection(collection, autolim=False), tooltips)

    def _set_tooltips(self, collection: Collection, tooltips: Sequence[str]) -> None:
        """Give the collection's items one tooltip each, or none if `tooltips` is empty."""
        collection.set_clip_on(False)
        if tooltips:
            start = len(self._tooltips)
            self._tooltips += tooltips
            collection.set_urls([str(index) for index in range(start, len(self._tooltips))])


def make_rectangle(left: float, right: float, center_y: float, height: float) -> list[Point]:
    bottom = center_y - height / 2
    return [(left, bottom), (right, bottom), (right, bottom + height), (left, bottom + height)]


def truncate_text(text: str, max_length: int) -> str:
    """Return `text` as one printable line. A long one loses its middle, since names differ at both ends."""
    line = "".join(character if character.isprintable() else " " for character in escape_control_characters(text))
    if len(line) <= max_length:
        return line
    return f"{line[: max_length // 2]}…{line[len(line) - (max_length - 1) // 2 :]}"


def _set_ticks(axis: Axis, scale: Scale, max_label_length: int) -> None:
    axis.set_minor_locator(NullLocator())
    axis.set_ticks(list(scale.ticks), [truncate_text(text, max_label_length) for text in scale.ticks.values()])
