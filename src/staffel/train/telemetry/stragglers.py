"""Finds ranks whose forward passes are persistently slow. Step times cannot show them: every rank has the same."""

import statistics
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from staffel.run import events
from staffel.spec.notation import format_indices
from staffel.train.world import RankContext

_WINDOW_SECONDS = 10
_WINDOWS_IN_A_ROW = 4
# Healthy GPUs differ by a few percent. CPU cores, which are shared, differ by far more.
_SLOWDOWN = {True: 1.08, False: 1.5}


class StragglerDetector:
    def __init__(self, context: RankContext) -> None:
        self._attempt, self._spec, self._world, self._files = (
            context.attempt,
            context.spec,
            context.world,
            context.files,
        )
        self._seconds = 0.0
        self._window_started = time.monotonic()
        self._windows_slow: Counter[int] = Counter()
        self._reported: set[int] = set()

    def add(self, forward_seconds: float) -> None:
        self._seconds += forward_seconds

    def is_due(self) -> bool:
        return self._spec.data_parallel > 1 and time.monotonic() - self._window_started > _WINDOW_SECONDS

    def compare(self) -> None:
        """Compare the ranks' times since the last call, and report any that have been slow for long. Collective."""
        all_seconds = self._world.gather_numbers(self._seconds)
        self._seconds, self._window_started = 0.0, time.monotonic()
        if not self._files:
            return
        slow = slowdowns(all_seconds, self._spec.parallel.pipeline, _SLOWDOWN[self._spec.on_gpus])
        self._windows_slow = Counter({rank: self._windows_slow[rank] + 1 for rank in slow})
        ranks = [rank for rank in slow if self._windows_slow[rank] >= _WINDOWS_IN_A_ROW and rank not in self._reported]
        if ranks:
            self._reported.update(ranks)
            self._files.submit(partial(self._report, ranks, max(slow[rank] for rank in ranks)))

    def _report(self, ranks: list[int], slowdown: float) -> None:
        places = self._attempt.ranks()
        hosts = sorted({places[rank]["host"] for rank in ranks})
        self._attempt.record(events.Slow(ranks=ranks, hosts=hosts, slowdown=round(slowdown, 2)))
        self._attempt.warn(
            f"Rank {format_indices(ranks)} on {', '.join(hosts)} is persistently slow: its forward pass takes "
            f"{slowdown:.2f} times its peers'. Every rank waits for it. To avoid the node, add it to job.exclude."
        )


def slowdowns(seconds: Sequence[float], stages: int, threshold: float) -> dict[int, float]:
    """Return the slowdowns above `threshold`, against each stage's median. megatron numbers ranks stage by stage."""
    size = len(seconds) // stages
    medians = [statistics.median_low(seconds[stage * size :][:size]) for stage in range(stages)]
    ratios = {rank: rank_seconds / medians[rank // size] for rank, rank_seconds in enumerate(seconds)}
    return {rank: ratio for rank, ratio in ratios.items() if ratio > threshold}
