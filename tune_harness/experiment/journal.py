"""The journal's lines: one JSON object each, with a checksum."""

import json
import zlib
from collections.abc import Iterable
from typing import Any

from tune_harness.errors import HarnessError

_PREFIX = b'{"crc":"%08x",'
_PREFIX_LENGTH = len(_PREFIX % 0)


def encode_events(events: Iterable[dict[str, Any]]) -> bytes:
    """Return the journal lines of events in their stored form."""
    bodies = (json.dumps(event, separators=(",", ":"), allow_nan=False).encode()[1:] for event in events)
    return b"".join(_PREFIX % zlib.crc32(body) + body + b"\n" for body in bodies)


def decode_events(content: bytes, location: str, skipped_line_count: int = 0) -> tuple[list[dict[str, Any]], int]:
    """Decode journal lines.

    Args:
        content: The journal, or its end from the start of a line.
        location: The experiment, for the error message.
        skipped_line_count: The number of lines before `content`, for the error message.

    Returns:
        The events in their stored form, and the number of bytes that they fill. The rest is a partial record.

    Raises:
        HarnessError: A corrupt line is followed by a valid one.
    """
    *lines, _partial_line = content.split(b"\n")
    is_valid = [line.startswith(_PREFIX % zlib.crc32(line[_PREFIX_LENGTH:])) for line in lines]
    valid_count = is_valid.index(False) if False in is_valid else len(lines)
    if any(is_valid[valid_count:]):
        line_count = skipped_line_count + valid_count
        raise HarnessError(
            f"{location}: line {line_count + 1} of the journal is damaged, and later lines depend on it. Restore the "
            f"journal from a backup, or keep only its first {line_count} lines to continue from there."
        )
    bodies = (b"{" + line[_PREFIX_LENGTH:] for line in lines[:valid_count])
    return json.loads(b"[" + b",".join(bodies) + b"]"), sum(len(line) + 1 for line in lines[:valid_count])
