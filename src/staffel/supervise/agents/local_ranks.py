"""An agent's view of the ranks on its node, through their heartbeat files."""

import os
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from staffel.run.heartbeat import STACKS_SIGNAL, HeartbeatFiles
from staffel.supervise.agents.messages import NodeStatus, RankFailure, RankSnapshot
from staffel.system import processes

_ANSWER_SECONDS = 3


class LocalRanks:
    def __init__(self, directory: Path, ranks: Sequence[int]) -> None:
        self.launch = directory.name
        self._directory = directory
        self._posts = [HeartbeatFiles(directory, rank) for rank in ranks]

    def status(self) -> NodeStatus:
        """Return the node's report. While the ranks are well, its size does not depend on how many they are."""
        # A rank reports its failure and then ends, so the reports are read after its end is seen.
        letters = {post.rank: processes.state(state["process"]) for post, state in self._states()}
        states = {post.rank: state for post, state in self._states() if post.rank in letters}
        phases = {state["phase"] for state in states.values()}
        status = NodeStatus(
            launch=self.launch,
            count=sum(state["count"] for state in states.values()),
            step=max((state["step"] for state in states.values()), default=0),
            step_seconds=max((state["step_seconds"] for state in states.values()), default=0),
            phases=sorted(phases | {"start"} if len(states) < len(self._posts) else phases),
        )
        for rank, state in states.items():
            if "failure" in state:
                failure = cast(RankFailure, {"rank": rank, "phase": state["phase"], **state["failure"]})
                status.setdefault("failures", []).append(failure)
            elif not letters[rank] and state["phase"] != "done":
                status.setdefault("vanished", []).append(rank)
            if letters[rank] == "T":
                status.setdefault("frozen", []).append(rank)
            if "slow" in state:
                status.setdefault("slow", state["slow"])
        return status

    def examine(self, flight_records: Path) -> list[RankSnapshot]:
        """Return each rank's stacks and the collective that it waits in, and copy its flight record to the run."""
        letters = {post: processes.state(state["process"]) for post, state in self._states()}
        self._signal(STACKS_SIGNAL)
        rung = [post for post in self._posts if _ring(post.path("bell"))]
        _await(lambda: all(_text(post.path("pending")) for post in rung), _ANSWER_SECONDS)
        _await(lambda: all(_text(post.path("stacks")) for post in letters), _ANSWER_SECONDS)
        time.sleep(0.1)
        for post in rung:
            with suppress(OSError):
                flight_records.mkdir(exist_ok=True)
                shutil.copyfile(post.path("flight"), flight_records / f"rank_{post.rank}")
        return [
            {
                "rank": post.rank,
                "phase": (post.read() or {}).get("phase"),
                "process_state": letters.get(post),
                "stacks": _text(post.path("stacks")),
                "collective": _text(post.path("pending")).strip(),
            }
            for post in self._posts
        ]

    def kill(self, timeout_seconds: float) -> bool:
        """Kill the ranks. Return whether they are gone: one that is stuck in the kernel still holds its GPU."""
        known = [state["process"] for _, state in self._states()]
        self._signal(signal.SIGKILL)
        are_gone = _await(lambda: not any(map(processes.state, known)), timeout_seconds)
        shutil.rmtree(self._directory, ignore_errors=True)
        return are_gone

    def _states(self) -> list[tuple[HeartbeatFiles, dict[str, Any]]]:
        return [(post, state) for post in self._posts if (state := post.read())]

    def _signal(self, number: int) -> None:
        for _, state in self._states():
            if processes.state(state["process"]):
                with suppress(ProcessLookupError):
                    os.kill(state["process"]["pid"], number)


def _ring(bell: Path) -> bool:
    """Ask a rank for its flight record, through the pipe that it waits on. Return whether it listens."""
    try:
        os.close(os.open(bell, os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _await(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
