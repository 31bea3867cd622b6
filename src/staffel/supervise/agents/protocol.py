"""What the supervisor and its agents share: lines of JSON over TCP, and a clock that stops while they do."""

import json
import socket
import threading
import time
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
# What an agent reports at once, and the supervisor wakes for.
URGENT = ("failures", "vanished", "slow", "told_to_end")


@dataclass(frozen=True)
class Briefing:
    """All that an agent knows. It travels in the environment, where other users cannot read the token."""

    addresses: list[str]
    port: int
    token: str
    directory: str  # For the beacons, in the node's memory.
    beat_seconds: float
    silence_seconds: float


def copy_patience_seconds(silence_seconds: float) -> float:
    """How long one piece of a copy, or a look at a directory, may take."""
    return max(20, 2 * silence_seconds)


class Line:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.unread = b""
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        with self._sending:
            self.connection.sendall(json.dumps(message).encode() + b"\n" if message else b"{}\n")

    def receive(self) -> list[Message]:
        """Raises OSError once the other end is gone, and ValueError for what is not ours."""
        if not (data := self.connection.recv(1 << 16)):
            raise ConnectionResetError
        *lines, self.unread = (self.unread + data).split(b"\n")
        return [json.loads(line) for line in lines]


class AwakeClock:
    """Seconds in which this process ran. A job that Slurm suspended must not find everyone silent when it wakes."""

    def __init__(self, longest_tick_seconds: float = 2.0) -> None:
        self.now = 0.0
        self._longest = longest_tick_seconds
        self._last = time.monotonic()

    def tick(self) -> float:
        last, self._last = self._last, time.monotonic()
        self.now += min(self._last - last, self._longest)
        return self.now
