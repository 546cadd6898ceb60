"""Parsing and formatting durations: 45s, 90m, 1h30m, 2d."""

import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?)\s*(s|m|h|d)(?:ec|in|r)?\s*"


def parse_duration(value: str | float) -> float:
    """Convert a duration to seconds. A number without a unit is in seconds.

    Raises:
        ValueError: `value` is malformed or not positive.
    """
    text = str(value).strip().lower()
    if text[-1:].isdigit() and not re.search("[a-z]", text):
        text += "s"
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_PART, text))
    if not re.fullmatch(f"(?:{_PART})+", text) or seconds <= 0:
        raise ValueError("must be a length of time above zero, such as 45s, 90m or 1h30m")
    return seconds


def format_duration(seconds: float) -> str:
    """Format `seconds` with its two largest units, as in 1h05m."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02d}m"
    return f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"
