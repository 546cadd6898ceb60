"""Adapting matplotlib's SVG for inlining: tooltips, the page's light and dark colors, and a smaller size."""

import io
import re
import zlib
from collections.abc import Sequence
from xml.etree import ElementTree

from matplotlib.figure import Figure

from tune_harness.report.plots.theme import CSS_VARIABLES

_XLINK_HREF = "{http://www.w3.org/1999/xlink}href"
_EXCESS_DIGITS = re.compile(r"(?<=\.\d\d)\d+")


def render_svg(figure: Figure, label: str, tooltips: Sequence[str]) -> str:
    """Return the figure as an `<svg>` element in which all text is escaped.

    Args:
        figure: Each URL of one of its artists is an index into `tooltips`.
        label: The accessible name of the image.
        tooltips: Plain text.
    """
    content = io.StringIO()
    figure.savefig(
        content, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    root = ElementTree.fromstring(content.getvalue())
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": label}
    class_names: dict[str, str] = {}
    for element in list(root.iter()):
        element.tag = element.tag.partition("}")[2]
        element.tail = None
        if element.tag != "text":
            element.text = None
        if element.tag == "g":
            element.attrib.pop("id", None)
        if (target := element.attrib.pop(_XLINK_HREF, None)) and element.tag == "a":
            element.tag = "g"
            element.attrib.clear()
            ElementTree.SubElement(element, "title").text = tooltips[int(target)]
        elif target:
            element.set("href", target)
        if style := element.attrib.pop("style", None):
            # The rules of all inline SVGs share one scope, so a class is named by its content.
            element.set("class", class_names.setdefault(style, f"s{zlib.crc32(style.encode()):x}"))
        for name in element.attrib.keys() & {"d", "x", "y"}:
            element.set(name, " ".join(_EXCESS_DIGITS.sub("", element.attrib[name]).split()))
    rules = "".join(f".{name}{{{style}}}" for style, name in class_names.items())
    rules = re.sub(r"#[0-9a-f]{6}", lambda color: CSS_VARIABLES.get(color[0], color[0]), rules)
    ElementTree.SubElement(root, "style").text = rules
    return ElementTree.tostring(root, encoding="unicode")
