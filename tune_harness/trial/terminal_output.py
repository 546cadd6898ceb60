"""Splitting a program's output into plain lines and redraws of a line, as a terminal would display them."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

_CURSOR_UP = "\x1b[A"
_SEGMENT_END = re.compile(r"(\r\n|\r|\n|\x1b\[A)")
_FORMATTING = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
_TQDM_STATISTICS = re.compile(r"\[\d[\d:]{4,9}[<,](?:[^\[\]]|\[[^\[\]]*\])*+\]")
_MAX_SEGMENT_LENGTH = 2**16
_TAIL_LINE_COUNT = 40
_TAIL_LINE_LENGTH = 500


@dataclass(frozen=True)
class Segment:
    """The text between two line endings or cursor movements, without colors."""

    text: str
    is_redraw: bool
    """Whether it overwrites its line, or is overwritten."""
    ends_line: bool = False


class OutputSplitter:
    """Splits output that arrives in arbitrary chunks. Its memory is bounded: only the end of a long line is kept."""

    def __init__(self) -> None:
        self._buffer = ""
        self._is_overwriting = False
        self._lines: deque[str] = deque(maxlen=_TAIL_LINE_COUNT)
        self._current_line = ""

    @property
    def tail(self) -> str:
        """The last lines of the output, with only the last redraw of each."""
        last_line = _FORMATTING.sub("", self._buffer).rstrip("\r") or self._current_line
        return "\n".join([*self._lines, last_line[-_TAIL_LINE_LENGTH:]]).strip("\n")

    def split_chunk(self, chunk: str) -> list[Segment]:
        """Return the segments that `chunk` completes. A redraw may be returned twice in a row."""
        text = self._buffer + chunk
        suffix = "\r" if text.endswith("\r") else ""  # The rest of a Windows line ending may follow.
        *parts, remainder = _SEGMENT_END.split(text.removesuffix(suffix))
        self._buffer = remainder[-_MAX_SEGMENT_LENGTH - len(_CURSOR_UP) :] + suffix
        segments: list[Segment] = []
        for raw_text, ending in zip(parts[::2], parts[1::2], strict=True):
            segments += self._split_segment(_FORMATTING.sub("", raw_text[-_MAX_SEGMENT_LENGTH:]), ending)
        # tqdm terminates a redraw only with the next one, which may be an epoch later.
        if self._is_overwriting and (bar := _find_tqdm_bar(_FORMATTING.sub("", remainder[-_MAX_SEGMENT_LENGTH:]))):
            segments.append(Segment(bar, is_redraw=True))
        return segments

    def _split_segment(self, text: str, ending: str) -> Iterator[Segment]:
        ends_line = ending.endswith("\n")
        if ends_line and self._is_overwriting and (bar := _find_tqdm_bar(text)):
            # What a program prints while its bar is displayed follows the bar on the same line.
            yield Segment(bar, is_redraw=True)
            yield Segment(text.removeprefix(bar), is_redraw=False, ends_line=True)
        else:
            yield Segment(text, self._is_overwriting or not ends_line, ends_line)
        self._is_overwriting = ending == "\r" and not text.isspace()  # Spaces erase a bar before a plain line.
        self._current_line = text[-_TAIL_LINE_LENGTH:] or self._current_line
        if ends_line:
            self._lines.append(self._current_line)
            self._current_line = ""
        elif ending == _CURSOR_UP and self._lines:
            self._current_line = self._lines.pop()


def _find_tqdm_bar(text: str) -> str | None:
    """Return `text` up to the end of tqdm's `[elapsed<remaining, rate, postfix]`, or None if it has none."""
    match = _TQDM_STATISTICS.search(text)
    return text[: match.end()] if match else None
