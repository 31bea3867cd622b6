"""Finds ranks whose forward passes are persistently slow. Step times cannot show this, being equal on all ranks."""

import statistics
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from staffel.run import events
from staffel.spec.notation import format_indices
from staffel.train.telemetry.stopwatch import StepClock
from staffel.train.world import Rank

_WINDOW_SECONDS = 10
_WINDOWS_IN_A_ROW = 4
# Healthy GPUs differ by a few percent. CPU cores, which are shared, differ by far more.
_SLOWDOWN = {True: 1.08, False: 1.5}


class StragglerDetector:
    def __init__(self, rank: Rank, clock: StepClock) -> None:
        self._rank, self._clock = rank, clock
        self._seconds = 0.0
        self._window_started = time.monotonic()
        self._windows_slow: Counter[int] = Counter()
        self._reported: set[int] = set()

    def add_step(self) -> bool:
        """Count the last step's forward pass, and return whether it is time to `compare`."""
        self._seconds += self._clock.last_forward_seconds()
        return self._rank.spec.data_parallel > 1 and time.monotonic() - self._window_started > _WINDOW_SECONDS

    def compare(self) -> None:
        """Compare the ranks' times since the last call, and report any that have been slow for long. Collective."""
        all_seconds = self._rank.gather_numbers(self._seconds)
        self._seconds, self._window_started = 0.0, time.monotonic()
        if not self._rank.leader_io:
            return
        slow = slowdowns(all_seconds, self._rank.spec.parallel.pipeline, _SLOWDOWN[self._rank.spec.on_gpus])
        self._windows_slow = Counter({number: self._windows_slow[number] + 1 for number in slow})
        persistent = [number for number, windows in self._windows_slow.items() if windows >= _WINDOWS_IN_A_ROW]
        ranks = [number for number in persistent if number not in self._reported]
        if ranks:
            self._reported.update(ranks)
            self._rank.leader_io.submit(partial(self._report, ranks, max(slow[number] for number in ranks)))

    def _report(self, ranks: list[int], slowdown: float) -> None:
        places = self._rank.attempt.ranks()
        hosts = sorted({places[number]["host"] for number in ranks})
        self._rank.attempt.record(events.Slow(ranks=ranks, hosts=hosts, slowdown=round(slowdown, 2)))
        self._rank.attempt.warn(
            f"Rank {format_indices(ranks)} on {', '.join(hosts)} is persistently slow: its forward pass takes "
            f"{slowdown:.2f} times its peers'. Every rank waits for it. To avoid the node, add it to job.exclude."
        )


def slowdowns(seconds: Sequence[float], stages: int, threshold: float) -> dict[int, float]:
    """Return each rank's time over its stage's median, if above `threshold`. megatron numbers ranks stage by stage."""
    size = len(seconds) // stages
    medians = [statistics.median_low(seconds[stage * size :][:size]) for stage in range(stages)]
    ratios = {number: rank_seconds / medians[number // size] for number, rank_seconds in enumerate(seconds)}
    return {number: ratio for number, ratio in ratios.items() if ratio > threshold}
