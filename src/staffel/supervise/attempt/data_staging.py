"""Before each attempt: mend the copies on scratch, and bring them to the nodes' own disks."""

import dataclasses
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from staffel.errors import StorageError, explained, is_lasting
from staffel.run.directory import Attempt, write_json
from staffel.spec.notation import format_bytes
from staffel.storage.copier import Copier
from staffel.storage.receipts import Item
from staffel.storage.staging import Due, Staging
from staffel.supervise.agents.protocol import Message, copy_patience_seconds
from staffel.supervise.diagnosis.verdict import Verdict, named
from staffel.supervise.job import end_reason
from staffel.supervise.job.allocation import Allocation

_LONGEST_PAUSE_SECONDS = 5
# A node needs some of these to get past lenders that hang.
_STALLS = 6


def supply(attempt: Attempt, job: Allocation) -> Verdict | None:
    """Returns why the attempt cannot start."""
    if not (staging := Staging.of(attempt.submission)):
        return None
    supplier = _Supplier(attempt, job, staging)
    try:
        return supplier.to_scratch() or (supplier.to_nodes() if job.spec.data.stage == "node" else None)
    except StorageError as error:
        return Verdict("storage", str(error), "no")
    except OSError as error:
        return Verdict("storage", explained(error), "no" if is_lasting(error) else "yes")


def _above(place: int) -> list[int]:
    """A node's lender, and those to turn to if that one fails."""
    parent = (place - 1) // 2
    return [parent, *_above(parent)] if place else []


class _Supplier:
    def __init__(self, attempt: Attempt, job: Allocation, staging: Staging) -> None:
        self._attempt, self._job, self._fleet, self._staging = attempt, job, job.fleet, staging
        self._patience_seconds = copy_patience_seconds(job.fleet.silence_seconds)

    def to_scratch(self) -> Verdict | None:
        """Each node copies a share, since the GPUs wait meanwhile."""
        due, started = self._due(), time.monotonic()
        for warning in due.warnings:
            self._job.warn_once(self._attempt, warning)
        if not due.items:
            return None
        try:
            Copier(Path(self._staging.directory), due.items).check_space()
        except StorageError as full:
            try:
                self._staging.due(on_login_node=False, ask_sources=False)
            except StorageError:
                raise full from None
            self._job.warn_once(self._attempt, f"{full} The run goes on with its earlier ones.")
            return None
        print(f"attempt {self._attempt.number}: scratch lacks {format_bytes(sum(item.size for item in due.items))}")
        nodes = self._fleet.usable()[: len(due.items)]
        listing = self._list("scratch", sorted(due.items, key=lambda item: -item.size))
        common = {"listing": listing, "shares": len(nodes), "target": self._staging.directory}
        self._ask("repair", {node: common | {"share": share} for share, node in enumerate(nodes)})
        states = self._follow(nodes)
        if not self._due().items:
            self._record("scratch", states, started)
            return None
        failed = next((state for state in states.values() if "failure" in state), {})
        detail = f"The data could not be copied to scratch. {failed.get('failure', 'The copy stood still.')}"
        return self._interruption() or Verdict("storage", detail, "no" if failed.get("is_lasting") else "yes")

    def to_nodes(self) -> Verdict | None:
        """Spares too. The nodes form a binary tree, the fullest at its root, and pass each piece on as it arrives."""
        items, started = self._staging.for_nodes(self._job.spec.container.image), time.monotonic()
        request = {"listing": self._list("nodes", items), "target": os.environ["STAFFEL_NODE_COPIES"]}
        states = self._ask("prepare", dict.fromkeys(self._fleet.usable(), request))
        tree = sorted((node for node in states if "port" in states[node]), key=lambda it: states[it]["missing_bytes"])
        lenders = [(self._fleet.address(node), states[node]["port"]) for node in tree]
        requests = {
            node: {"lenders": [lenders[above] for above in _above(place)], "scratch": self._staging.directory}
            for place, node in enumerate(tree)
        }
        self._ask("fill", requests)
        states |= self._follow(tree)
        self._record("nodes", states, started)
        if damaged := next((state for state in states.values() if "damaged" in state), None):
            Path(damaged["damaged"]).unlink(missing_ok=True)
            return Verdict("storage", f"{damaged['failure']} It is copied again.")
        if verdict := self._interruption():
            return verdict
        if lacking := [node for node, state in states.items() if "failure" in state or "has_ended" not in state]:
            reason = states[lacking[0]].get("failure", "The copy stood still.")
            self._job.warn_once(self._attempt, f"On {named(lacking)}, the ranks read from scratch instead. {reason}")
        return None

    def _due(self) -> Due:
        """The originals' file system may hang. The copies alone are then enough."""
        answer: Future[Due] = Future()

        def ask() -> None:
            try:
                answer.set_result(self._staging.due(on_login_node=False))
            except BaseException as error:
                answer.set_exception(error)

        (thread := threading.Thread(target=ask, daemon=True)).start()
        thread.join(self._patience_seconds)
        return answer.result() if answer.done() else self._staging.due(on_login_node=False, ask_sources=False)

    def _follow(self, nodes: Sequence[str]) -> dict[str, Message]:
        """Until each has ended or is gone, or none gets any further."""
        states: dict[str, Message] = {node: {} for node in nodes}
        busy, moved, pause_seconds = list(nodes), self._fleet.board.clock.now, 0.02
        while busy and not self._interruption():
            answers = self._ask("state", {node: {} for node in busy})
            if any(answer != states[node] for node, answer in answers.items()):
                moved = self._fleet.board.clock.now
            states |= answers
            busy = [node for node in busy if "has_ended" not in states[node] and not self._fleet.board.is_silent(node)]
            if self._fleet.board.clock.now - moved > _STALLS * self._patience_seconds:
                break
            time.sleep(pause_seconds := min(pause_seconds * 1.3, _LONGEST_PAUSE_SECONDS) if busy else 0)
        self._ask("end", {node: {} for node in nodes})
        return states

    def _interruption(self) -> Verdict | None:
        if self._attempt.run.stop_file.exists():
            return Verdict("cancelled", "It was asked to, while the data was being copied.", "no")
        if self._fleet.is_told_to_end():
            return end_reason.PREEMPTED
        return None if self._job.deadline.leaves(0) else end_reason.TIME_LIMIT

    def _ask(self, step: str, arguments: Mapping[str, Message]) -> dict[str, Message]:
        requests = {node: {"step": step, **each} for node, each in arguments.items()}
        return self._fleet.board.ask("copy", requests, self._patience_seconds)

    def _list(self, to: str, items: Sequence[Item]) -> str:
        """Through a file, since the list may be longer than a connection takes at once."""
        write_json(path := self._attempt.copy_listing(to), [dataclasses.asdict(item) for item in items])
        return str(path)

    def _record(self, to: str, states: Mapping[str, Message], started: float) -> None:
        copied, shared = (
            sum(each.get(name, 0) for each in states.values()) for name in ("copied_bytes", "shared_bytes")
        )
        if copied:
            read = {"shared_bytes": shared} if to == "nodes" else {}
            with suppress(OSError):
                self._attempt.record(
                    "staged", to=to, bytes=copied, **read, seconds=round(time.monotonic() - started, 3)
                )
