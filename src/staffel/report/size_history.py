"""Finds on how many nodes a run has trained over time. The spec says only how many it may have."""

from dataclasses import dataclass

from staffel.run import events
from staffel.run.state import RunState


@dataclass(frozen=True)
class SizePeriod:
    """Attempts in a row that were launched on the same number of nodes. It lasts until the next period."""

    nodes: int
    time: float  # Of the first launch.
    attempt: int  # The first one.
    step: int | None  # The step that the training went on from. None if no attempt got so far.


def launched_nodes(state: RunState, attempt: int) -> int | None:
    """Return the number of nodes on which an attempt has started its ranks, or None if it has not."""
    launch = state.of_attempt(attempt).last(events.Launched)
    return len(launch.nodes) if launch else None


def fewest_nodes(min_nodes: int | None, state: RunState) -> int | None:
    """Return `job.min_nodes`, or more if the submission of this state has run out of memory on so few."""
    return min_nodes and max([min_nodes, *(event.fewest_nodes for event in state.all(events.SizeRuledOut))])


def size_periods(state: RunState) -> list[SizePeriod]:
    periods: list[list[events.Launched]] = []
    for launch in state.all(events.Launched):
        if not periods or len(periods[-1][0].nodes) != len(launch.nodes):
            periods.append([])
        periods[-1].append(launch)
    return [_period(launches, state) for launches in periods]


def _period(launches: list[events.Launched], state: RunState) -> SizePeriod:
    first, starts = launches[0], (state.of_attempt(launch.attempt).last(events.TrainingBegan) for launch in launches)
    return SizePeriod(len(first.nodes), first.time, first.attempt, next((at.step for at in starts if at), None))
