"""Watches one launch of the ranks, through the agents' reports, until something has to be done."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from staffel.run.directory import Attempt
from staffel.spec.schema.trainer import Spec
from staffel.supervise.agents.node_pool import Fleet
from staffel.supervise.agents.protocol import Message
from staffel.supervise.attempt.rank_processes import Ranks
from staffel.supervise.attempt.timeouts import Patience

_TICK_SECONDS = 0.1
# A write that takes this long shows that the file system stood still, and the ranks with it.
_STALL_SECONDS = 3


@dataclass(frozen=True)
class Alarm:
    kind: Literal["ended", "failed", "silent", "hang", "slow"]
    idle_seconds: float = 0.0


class Watchdog:
    def __init__(
        self, attempt: Attempt, spec: Spec, fleet: Fleet, nodes: list[str], launch: str, start_seconds: float | None
    ) -> None:
        self.start_seconds = start_seconds
        self._attempt, self._spec, self._fleet, self._nodes, self._launch = attempt, spec, fleet, nodes, launch
        self._board = fleet.board
        self._launched = self._board.last_progress = self._board.clock.now
        self._has_started = False
        self._patience = Patience(spec, [], start_seconds)

    def watch(self, ranks: Ranks, each_round: Callable[[dict[str, Message]], bool]) -> Alarm:
        """`each_round` sees the nodes' reports, and returns whether a slow node is to be swapped."""
        next_round = 0.0
        while not ranks.have_ended():
            if self._board.has_news.is_set() or self._board.clock.now >= next_round:
                self._board.has_news.clear()
                next_round = self._board.clock.now + self._fleet.briefing.beat_seconds / 2
                reports = self.reports()
                if each_round(reports):
                    return Alarm("slow")
                if alarm := self._alarm(reports):
                    return alarm
            time.sleep(_TICK_SECONDS)
        return Alarm("ended")

    def reports(self) -> dict[str, Message]:
        statuses = ((name, self._board.nodes[name].status) for name in self._nodes)
        return {name: status for name, status in statuses if status.get("launch") == self._launch}

    def unwatched(self) -> set[str]:
        """Nodes that lost only their agent: the training, which needs every node, went on without it."""
        steps = {name: report["step"] for name, report in self.reports().items()}
        furthest = max(steps.values(), default=0)
        lag = 2 + self._fleet.briefing.beat_seconds / max(0.01, _step_seconds(self.reports()))
        return {name for name, step in steps.items() if 0 < step < furthest - lag and self._board.is_silent(name)}

    def _alarm(self, reports: dict[str, Message]) -> Alarm | None:
        if any("failures" in report or "vanished" in report for report in reports.values()):
            return Alarm("failed")
        if not self._has_started and any(report["step_seconds"] for report in reports.values()):
            self._has_started, self.start_seconds = True, self._board.clock.now - self._launched
        idle_seconds = self._board.clock.now - self._board.last_progress
        if (
            idle_seconds > self._fleet.silence_seconds
            and set(filter(self._board.is_silent, self._nodes)) - self.unwatched()
        ):
            return Alarm("silent", idle_seconds)
        if idle_seconds > self._allowed(reports) and self._is_hang(reports, idle_seconds):
            return Alarm("hang", idle_seconds)
        return None

    def _allowed(self, reports: dict[str, Message]) -> float:
        heard = [report for name, report in reports.items() if not self._board.is_silent(name)]
        phases = {phase for report in heard for phase in report["phases"]} or {"start"}
        is_frozen = any("frozen" in report for report in heard)
        seconds = self._patience.seconds(phases, _step_seconds(reports), is_frozen=is_frozen)
        return seconds + self._fleet.briefing.beat_seconds

    def _is_hang(self, reports: dict[str, Message], idle_seconds: float) -> bool:
        """Only now is the disk consulted: for the measured saves, and for whether it is what everyone waits for."""
        started = time.monotonic()
        saves = [event for event in self._attempt.submission.events() if event["event"] == "saved"]
        self._patience = Patience(self._spec, saves, self._patience.start_seconds)
        with suppress(OSError), (probe := self._attempt.path / ".probe").open("wb") as file:
            os.fsync(file.fileno())
            probe.unlink()
        if (stalled_seconds := time.monotonic() - started) > _STALL_SECONDS:
            self._attempt.warn(f"The file system stood still for {stalled_seconds:.0f} seconds or more.")
            self._board.last_progress = self._board.clock.now
            return False
        return idle_seconds > self._allowed(reports)


def _step_seconds(reports: dict[str, Message]) -> float:
    return max((report["step_seconds"] for report in reports.values()), default=0.0)
