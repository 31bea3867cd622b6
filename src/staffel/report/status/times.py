"""Formats durations and dates for the terminal."""

import time


def format_span(seconds: float) -> str:
    seconds = max(0.0, seconds)
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2)):
        if seconds >= least * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_date(epoch_seconds: float) -> str:
    """Return the date and the time of day, in the local time zone."""
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(epoch_seconds))
    except (OverflowError, OSError, ValueError):
        return "never"
