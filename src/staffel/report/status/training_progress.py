"""How the training goes, from as little of metrics.jsonl as it takes."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from staffel.run.directory import Run

Line = dict[str, Any]
CURVE_POINTS = 40
_SAMPLED_PLACES = 2 * CURVE_POINTS
_SEARCHED_BYTES = 1 << 24  # Some 40,000 steps.
_TYPICAL_OF_STEPS = 20
_PAST_SECONDS = 7 * 86400


@dataclass(frozen=True)
class Pace:
    tokens_per_second: float | None = None  # Of a typical recent step.
    mfu: float | None = None
    sustained: float | None = None  # Tokens a second of the clock, with saves and validations.
    with_breaks: float | None = None  # The same over the last week, with queues and restarts. None if it had none.


def lines_up_to(run: Run, recent: Sequence[Line], step: int) -> list[Line]:
    """The last ones that count. After going far back, only that step's."""
    if not step or (lines := [line for line in recent if line["step"] <= step]):
        return lines if step else []
    return list(itertools.islice(run.metrics.backwards(f'"step": {step},', _SEARCHED_BYTES), 1))


def last_validation(run: Run, step: int) -> Line:
    return next((it for it in run.metrics.backwards('"validation_loss"', _SEARCHED_BYTES) if it["step"] <= step), {})


def overview(run: Run, recent: Sequence[Line], step: int) -> list[Line]:
    """Lines from all over the run, by rising step. Of steps that were repeated, the later count."""
    kept: list[Line] = []
    for line in reversed([*run.metrics.samples(_SAMPLED_PLACES), *recent[-1:]]):
        if line["step"] < (kept[-1]["step"] if kept else step + 1):
            kept.append(line)
    return kept[::-1]


def loss_curve(lines: Sequence[Line]) -> list[tuple[int, float]]:
    """The last step and the median loss of each equal stretch of the run."""
    known = [line for line in lines if line["loss"] is not None and math.isfinite(line["loss"])]
    if not known:
        return []
    first, span = known[0]["step"], known[-1]["step"] - known[0]["step"] + 1
    stretches = [list(it) for _, it in itertools.groupby(known, lambda it: (it["step"] - first) * CURVE_POINTS // span)]
    return [(each[-1]["step"], statistics.median(line["loss"] for line in each)) for each in stretches]


def pace_of(recent: Sequence[Line], whole: Sequence[Line]) -> Pace:
    if not recent:
        return Pace()
    last = recent[-1]
    own = [line for line in recent if line["attempt"] == last["attempt"]]
    # An attempt's first step compiles, and a traced one is slow too.
    typical = [line for line in own[1:] if not line.get("profiled")][-_TYPICAL_OF_STEPS:]
    past = next((line for line in whole if line["time"] >= last["time"] - _PAST_SECONDS), last)
    with_breaks = _rate(past, last) if past["attempt"] != last["attempt"] else None
    return Pace(_median(typical, "tokens_per_second"), _median(typical, "mfu"), _rate(own[0], last), with_breaks)


def _rate(first: Line, last: Line) -> float | None:
    tokens, seconds = last["tokens"] - first["tokens"], last["time"] - first["time"]
    return tokens / seconds if tokens > 0 and seconds > 0 else None


def _median(lines: Sequence[Line], name: str) -> float | None:
    values = [line[name] for line in lines if line.get(name) is not None]
    return statistics.median(values) if values else None
