"""Tells a loss spike from noise. It looks only at what a checkpoint holds, so a resumed run judges alike."""

import itertools
import statistics
from collections.abc import Sequence

_FEWEST_LOSSES = 10
# Median absolute deviations. For normal noise, that is six standard deviations.
_NOISE_WIDTHS = 9


def spike(loss: float, recent_losses: Sequence[float], factor: float) -> str | None:
    if len(recent_losses) < _FEWEST_LOSSES:
        return None
    median = statistics.median(recent_losses)
    # From step to step, so that a loss which is still falling fast does not pass for noise.
    noise = statistics.median(abs(a - b) for a, b in itertools.pairwise(recent_losses)) / 2**0.5
    if loss <= max(median * factor, median + _NOISE_WIDTHS * noise):
        return None
    return f"The loss jumped to {loss:.4g} from a recent median of {median:.4g}."
