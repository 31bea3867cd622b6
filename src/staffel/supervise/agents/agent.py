"""One a node, for the whole job. It reports on the node's ranks, and does what the supervisor asks."""

import os
import select
import shutil
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from staffel.supervise.agents.local_ranks import LocalRanks
from staffel.supervise.agents.node_checks import run_checks
from staffel.supervise.agents.node_copies import NodeCopies
from staffel.supervise.agents.protocol import URGENT, AwakeClock, Briefing, Line, Message, copy_patience_seconds

_TICK_SECONDS = 0.2


class Agent:
    def __init__(self, briefing: Briefing, node: str) -> None:
        self.is_told_to_end = False
        self._briefing, self._node = briefing, node
        self._ranks = LocalRanks(Path(briefing.directory, "none"), [])
        self._copies = NodeCopies(briefing.token, copy_patience_seconds(briefing.silence_seconds))
        self._port_holder = socket.socket()
        self._line: Line | None = None
        self._clock = AwakeClock()
        self._heard = self._spoke = 0.0
        self._said: Message = {}

    def serve(self, should_leave: Callable[[float], bool] = lambda _: False) -> None:
        """Until it is dismissed. `should_leave` is asked with the seconds for which the supervisor has been silent."""
        Path(self._briefing.directory).mkdir(mode=0o700, exist_ok=True)
        try:
            while self._exchange() and not should_leave(self._clock.tick() - self._heard):
                if self.is_told_to_end and self._line is None:
                    return
        finally:
            self._ranks.clear(0)
            self._port_holder.close()
            self._copies.leave()
            shutil.rmtree(self._briefing.directory, ignore_errors=True)

    def _exchange(self) -> bool:
        try:
            line = self._line = self._line or self._connect()
            self._report(line)
            messages = line.receive() if select.select([line.connection], [], [], _TICK_SECONDS)[0] else []
        except (OSError, ValueError):
            if self._line:
                self._line.connection.close()
            self._line, self._said = None, {}
            time.sleep(_TICK_SECONDS)
            return True
        for message in messages:
            self._heard = self._clock.now
            if "do" in message:
                # In a thread, so that a check which hangs does not look like a dead node.
                threading.Thread(target=self._answer, args=(line, message), daemon=True).start()
        return not any("dismissed" in message for message in messages)

    def _connect(self) -> Line:
        for address in self._briefing.addresses:
            with suppress(OSError):
                line = Line(socket.create_connection((address, self._briefing.port), timeout=1.5))
                line.connection.settimeout(self._briefing.silence_seconds)
                line.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                switch = os.environ.get("SLURM_TOPOLOGY_ADDR", "").rpartition(".")[0]
                line.send({"token": self._briefing.token, "node": self._node, "switch": switch})
                return line
        raise ConnectionError

    def _report(self, line: Line) -> None:
        status = self._ranks.summary() | ({"told_to_end": True} if self.is_told_to_end else {})
        is_news = any(status.get(name) != self._said.get(name) for name in URGENT)
        if is_news or self._clock.now - self._spoke >= self._briefing.beat_seconds:
            line.send(status)
            self._said, self._spoke = status, self._clock.now

    def _answer(self, line: Line, request: Message) -> None:
        answer = getattr(self, f"_do_{request['do']}")(**request["with"])
        with suppress(OSError):
            line.send({"request": request["request"], "answer": answer})

    def _do_check(self, checks: dict[str, dict[str, Any]], patience_seconds: float) -> Any:
        return run_checks(checks, patience_seconds)

    def _do_copy(self, step: str, **arguments: Any) -> Any:
        return getattr(self._copies, step)(**arguments)

    def _do_watch(self, launch: str, ranks: list[int]) -> int:
        """Returns a free port. While we keep it bound the kernel gives it to nobody else, yet rank 0 can listen."""
        self._ranks = LocalRanks(Path(self._briefing.directory, launch), ranks)
        self._port_holder.close()
        self._port_holder = socket.socket()
        self._port_holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_holder.bind(("", 0))
        return int(self._port_holder.getsockname()[1])

    def _do_examine(self, flight_records: str) -> Any:
        return self._ranks.examine(Path(flight_records))

    def _do_clear(self, patience_seconds: float = 0) -> Message:
        """Returns what the ranks last said."""
        ranks, self._ranks = self._ranks, LocalRanks(Path(self._briefing.directory, "none"), [])
        return {**ranks.summary(), "is_clear": ranks.clear(patience_seconds)}
