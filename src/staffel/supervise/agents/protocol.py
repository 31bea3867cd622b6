"""The transport between the supervisor and its agents: JSON lines over TCP, and a clock that stops while they do."""

import json
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class AgentConfig:
    """An agent's whole configuration. It travels in the environment, where other users cannot read the token."""

    addresses: list[str]
    port: int
    token: str
    directory: str  # For the ranks' heartbeats, in the node's memory.
    beat_seconds: float
    silence_seconds: float


def copy_timeout_seconds(silence_seconds: float) -> float:
    """Return how long one piece of a copy, or a look at a directory, may take."""
    return max(20, 2 * silence_seconds)


class Connection:
    """A socket that carries one JSON object a line."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.unread = b""
        self._sending = threading.Lock()

    def send(self, message: Mapping[str, object]) -> None:
        with self._sending:
            self.socket.sendall(json.dumps(message).encode() + b"\n" if message else b"{}\n")

    def receive(self) -> list[Message]:
        """Return the messages that have arrived. Raise OSError if the other end is gone, and ValueError for no JSON."""
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionResetError
        *lines, self.unread = (self.unread + data).split(b"\n")
        return [json.loads(line) for line in lines]


class AwakeClock:
    """Counts the seconds in which this process ran, so that a suspended job finds nobody silent when it wakes."""

    def __init__(self, longest_tick_seconds: float = 2.0) -> None:
        self.now = 0.0
        self._longest = longest_tick_seconds
        self._last = time.monotonic()

    def tick(self) -> float:
        last, self._last = self._last, time.monotonic()
        self.now += min(self._last - last, self._longest)
        return self.now
