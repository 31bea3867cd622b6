"""Times as people say them."""

import time


def span(seconds: float) -> str:
    seconds = max(0.0, seconds)
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2)):
        if seconds >= least * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def date(epoch_seconds: float) -> str:
    """In local time."""
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(epoch_seconds))
    except (OverflowError, OSError, ValueError):
        return "never"
