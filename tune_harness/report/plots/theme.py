"""The colors and the matplotlib style of the charts."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
from matplotlib.colors import LinearSegmentedColormap

INK = "#1c2430"
MUTED = "#5d6878"
GRID = "#e4e7ec"
BACKGROUND = "#ffffff"
BLUE = "#3069d1"
ORANGE = "#e07000"
RED = "#cf2e4a"
GREEN = "#12866b"
PURPLE = "#8a4fc7"

PALETTE = {
    "ink": (INK, "#e6e9ee"),
    "muted": (MUTED, "#9aa5b5"),
    "grid": (GRID, "#2e3743"),
    "card": (BACKGROUND, "#1c222b"),
    "blue": (BLUE, "#6c9cf5"),
    "orange": (ORANGE, "#ffa040"),
    "red": (RED, "#f2708a"),
    "green": (GREEN, "#45c4a4"),
    "purple": (PURPLE, "#b88ae8"),
}
"""The page's CSS variables, with their light and dark values. Charts are drawn in the light ones."""
CSS_VARIABLES = {light: f"var(--{name})" for name, (light, _) in PALETTE.items()}
GRADIENT = LinearSegmentedColormap.from_list("report", ["#97d8b8", "#4fb5cf", "#2c44c4"])

_STYLE = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.labelcolor": INK,
    "font.size": 10.5,
    "grid.color": GRID,
    "grid.linewidth": 1.0,
    "svg.fonttype": "none",
    "text.color": INK,
    "text.parse_math": False,
    "xtick.bottom": False,
    "xtick.labelcolor": MUTED,
    "xtick.major.pad": 1.0,
    "ytick.labelcolor": MUTED,
    "ytick.left": False,
    "ytick.major.pad": 1.0,
}


@contextmanager
def apply_theme() -> Iterator[None]:
    """Replace the caller's matplotlib settings while charts are drawn and rendered. `$` is then plain text."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the page's text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield
