"""Chooses the token count at which runs are compared, and gives each run's loss there."""

import bisect
import math
from collections.abc import Sequence

from staffel.report.comparison.result import Point

# Runs of one length with different batch sizes end a part of a step apart. They count as level within this share.
_LEVEL_SHARE = 0.01


def common_tokens(curves: Sequence[Sequence[Point]]) -> int:
    """Return the highest token count among those at which the most curves have a loss."""
    ends = {curve[-1].tokens for curve in curves}
    counts = {tokens: sum(_reaches(curve, tokens) for curve in curves) for tokens in ends}
    return max(ends, key=lambda tokens: (counts[tokens], tokens))


def points_around(curve: Sequence[Point], tokens: int) -> Sequence[Point]:
    """Return the validation at this token count, or else the two around it, or none if the curve does not span it."""
    after = bisect.bisect_left(curve, tokens, key=lambda point: point.tokens)
    neighbours = curve[max(0, after - 1) : after + 1]
    nearest = min(neighbours, key=lambda point: abs(point.tokens - tokens))
    return [nearest] if _is_level(nearest, tokens) else neighbours if len(neighbours) == 2 else []


def interpolate(points: Sequence[Point], tokens: int) -> Point:
    """Return the only point, or the losses between two, linear in the logarithm of the tokens."""
    if len(points) == 1:
        return points[0]
    early, late = points
    share = math.log(tokens / early.tokens) / math.log(late.tokens / early.tokens)

    def between(first: float, second: float) -> float:
        return first + share * (second - first)

    losses = {name: between(loss, late.validation_losses[name]) for name, loss in early.validation_losses.items()}
    bits = None if early.bits_per_byte is None else between(early.value, late.value)
    return Point(tokens, None, between(early.validation_loss, late.validation_loss), losses, bits)


def _reaches(curve: Sequence[Point], tokens: int) -> bool:
    first, last = curve[0], curve[-1]
    return first.tokens <= tokens <= last.tokens or _is_level(first, tokens) or _is_level(last, tokens)


def _is_level(point: Point, tokens: int) -> bool:
    step_tokens = point.tokens / (point.step or 1)
    return abs(point.tokens - tokens) < min(step_tokens, _LEVEL_SHARE * tokens)
