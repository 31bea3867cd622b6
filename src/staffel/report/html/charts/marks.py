"""What the charts share: colours, escaped text, rounded numbers, error bars and logarithmic axes."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

Trace = dict[str, Any]
Chart = dict[str, Any]
COLOURS = ("#2563c9", "#e8710a", "#1a9c74", "#c93a7a", "#7c54c4", "#0e9bb5", "#9a7b12", "#d6404e", "#5f6b7c", "#6aa32a")
INK, PALE = "#22272e", "#c3cad5"


def as_text(text: str) -> str:
    """Escape text for plotly, which reads tags and entities in every name and hover."""
    return html.escape(text, quote=False)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def error_bars(values: Sequence[float], lows: Sequence[float], highs: Sequence[float], shade: str) -> Trace:
    """Return plotly's error bars for the values, each from its lower to its upper bound."""
    return {
        "array": rounded(high - value for value, high in zip(values, highs, strict=True)),
        "arrayminus": rounded(value - low for value, low in zip(values, lows, strict=True)),
        **{"symmetric": False, "color": shade, "thickness": 1.2, "width": 3},
    }


def axis_title(text: str) -> dict[str, Any]:
    return {"text": as_text(text), "standoff": 6, "font": {"size": 11}}


def log_range(low: float, high: float) -> list[float]:
    """Return a logarithmic axis' range, with a margin at both ends."""
    ends = math.log10(low), math.log10(high)
    margin = 0.06 * (ends[1] - ends[0]) or 0.3
    return [ends[0] - margin, ends[1] + margin]
