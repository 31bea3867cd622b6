"""The supervisor's end of the agents' connections. Its thread touches no file, so a stalled disk cannot stop it."""

import hmac
import itertools
import math
import selectors
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from staffel.cluster.open_files import raise_open_file_limit, require_sockets
from staffel.supervise.agents.protocol import (
    URGENT_FIELDS,
    Answer,
    AwakeClock,
    Connection,
    Message,
    NodeStatus,
    Request,
)

# Reading many agents' messages in one go costs far less than waking for each.
_PAUSE_SECONDS = 0.05
_LONGEST_GREETING = 1024


@dataclass
class Node:
    """What the supervisor knows of one node's agent."""

    connection: Connection | None = None
    heard_at: float | None = None  # None until the agent has connected.
    status: NodeStatus | None = None
    answers: dict[int, Any] = field(default_factory=dict)
    is_dismissed: bool = False
    switch: str | None = None


class AgentServer:
    def __init__(self, names: Sequence[str], token: str, silence_seconds: float, interface: str) -> None:
        raise_open_file_limit()
        require_sockets(len(names), "the supervisor", "node")
        self.nodes = {name: Node() for name in names}
        self.clock = AwakeClock()
        self.last_progress = 0.0
        self.stuck_from = math.inf  # The supervisor counts as stuck after this. Each heartbeat postpones it.
        self.has_news = threading.Event()  # Set when a node reports anything but progress.
        self._token, self._silence_seconds = token.encode(), silence_seconds
        self._requests = itertools.count()
        self._is_open = True
        self._listener = socket.create_server((interface, 0), backlog=4096)
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="agent-server", daemon=True)
        self._thread.start()

    def is_silent(self, name: str) -> bool:
        heard_at = self.nodes[name].heard_at
        return heard_at is not None and self.clock.now - heard_at > self._silence_seconds

    def request(self, requests: Mapping[str, Request[Answer]], timeout_seconds: float) -> dict[str, Answer]:
        """Send each node its request, and return the answers by node. Disconnected or silent nodes are missing."""
        number, started = next(self._requests), self.clock.now
        connections = {name: connection for name in requests if (connection := self.nodes[name].connection)}
        for name, connection in connections.items():
            with suppress(OSError):
                connection.send({"request": number, "do": requests[name].action, "with": vars(requests[name])})
        awaited = list(connections)
        while awaited and self.clock.now - started < timeout_seconds:
            time.sleep(_PAUSE_SECONDS / 2)
            awaited = [name for name in awaited if self._may_answer(name, number, connections[name])]
        answered = [name for name in connections if number in self.nodes[name].answers]
        return {name: self.nodes[name].answers.pop(number) for name in answered}

    def dismiss(self, name: str) -> None:
        """Tell an agent to exit, at once or when it connects."""
        node = self.nodes[name]
        node.is_dismissed = True
        if connection := node.connection:
            with suppress(OSError):
                connection.send({"dismissed": True})

    def close(self) -> None:
        self._is_open = False
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()

    def _may_answer(self, name: str, number: int, connection: Connection) -> bool:
        node = self.nodes[name]
        return number not in node.answers and node.connection is connection and not self.is_silent(name)

    def _serve(self) -> None:
        while self._is_open:
            time.sleep(_PAUSE_SECONDS)
            self.clock.tick()
            for key, _ in self._selector.select(0):
                if key.data:
                    self._read(*key.data)
                else:
                    self._accept()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                accepted, _ = self._listener.accept()
                accepted.setblocking(False)
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._selector.register(accepted, selectors.EVENT_READ, (Connection(accepted), None))

    def _read(self, connection: Connection, node: Node | None) -> None:
        try:
            for message in connection.receive():
                if node:
                    self._receive(connection, node, message)
                else:
                    node = self._greet(connection, message)
            if not node and len(connection.unread) > _LONGEST_GREETING:
                raise ValueError
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            self._selector.unregister(connection.socket)
            connection.socket.close()
            if node and node.connection is connection:
                node.connection = None

    def _greet(self, connection: Connection, greeting: Message) -> Node:
        """Check a new connection's token, and return the node that it belongs to."""
        if not hmac.compare_digest(str(greeting["token"]).encode(), self._token):
            raise ValueError
        node = self.nodes[greeting["node"]]
        node.connection, node.heard_at, node.switch = connection, self.clock.now, greeting.get("switch")
        self._selector.modify(connection.socket, selectors.EVENT_READ, (connection, node))
        connection.send({"dismissed": True} if node.is_dismissed else {})
        return node

    def _receive(self, connection: Connection, node: Node, message: Message) -> None:
        node.heard_at = self.clock.now
        if "answer" in message:
            node.answers[message["request"]] = message["answer"]
            return
        if not node.status or message["count"] != node.status["count"]:
            self.last_progress = node.heard_at
        node.status = cast(NodeStatus, message)
        if not message.keys().isdisjoint(URGENT_FIELDS):
            self.has_news.set()
        # If the supervisor's own mount hangs, it can fix nothing. It stops replying, so that an agent ends the job.
        if self.clock.now < max(self.stuck_from, self.last_progress + self._silence_seconds):
            connection.send({})
