"""Computes the loss curve and the throughput from a few metrics lines."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from staffel.run.metrics import MetricLine

CURVE_POINTS = 40
_TYPICAL_OF_STEPS = 20
_WEEK_SECONDS = 7 * 86400


@dataclass(frozen=True)
class Throughput:
    tokens_per_second: float | None = None  # Of a typical recent step.
    mfu: float | None = None
    sustained: float | None = None  # Tokens a second of the clock, with saves and validations.
    with_breaks: float | None = None  # The same over the last week, with queues and restarts. None if it had none.


def loss_curve(lines: Sequence[MetricLine]) -> list[tuple[int, float]]:
    """Cut the run into equal parts, and return the last step and the median loss of each."""
    known = [line for line in lines if line["loss"] is not None and math.isfinite(line["loss"])]
    if not known:
        return []
    first, steps = known[0]["step"], known[-1]["step"] - known[0]["step"] + 1
    parts = [
        list(part) for _, part in itertools.groupby(known, lambda line: (line["step"] - first) * CURVE_POINTS // steps)
    ]
    return [(part[-1]["step"], statistics.median(line["loss"] for line in part)) for part in parts]


def measure_throughput(recent: Sequence[MetricLine], overview: Sequence[MetricLine]) -> Throughput:
    """Return the throughput, from the last lines and from a sample of the whole run."""
    if not recent:
        return Throughput()
    last = recent[-1]
    last_attempt = [line for line in recent if line["attempt"] == last["attempt"]]
    # An attempt's first step compiles, and a traced one is slow too.
    typical = [line for line in last_attempt[1:] if not line.get("profiled")][-_TYPICAL_OF_STEPS:]
    week_ago = next((line for line in overview if line["time"] >= last["time"] - _WEEK_SECONDS), last)
    return Throughput(
        tokens_per_second=_median(typical, "tokens_per_second"),
        mfu=_median(typical, "mfu"),
        sustained=_tokens_per_second(last_attempt[0], last),
        with_breaks=_tokens_per_second(week_ago, last) if week_ago["attempt"] != last["attempt"] else None,
    )


def _tokens_per_second(first: MetricLine, last: MetricLine) -> float | None:
    tokens, seconds = last["tokens"] - first["tokens"], last["time"] - first["time"]
    return tokens / seconds if tokens > 0 and seconds > 0 else None


def _median(lines: Sequence[MetricLine], name: str) -> float | None:
    values = [line[name] for line in lines if line.get(name) is not None]
    return statistics.median(values) if values else None
