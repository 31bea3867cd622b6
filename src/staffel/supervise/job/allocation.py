"""What a job's attempts share: its nodes, its time, and what it has learnt about them."""

import itertools
from collections.abc import Sequence

from staffel.run.directory import Attempt, Submission
from staffel.supervise.agents.node_pool import Fleet, allocated_nodes
from staffel.supervise.job import history
from staffel.supervise.job.claim_watch import ClaimWatch
from staffel.supervise.job.deadline import Deadline
from staffel.supervise.job.slurm_poller import Keeper


class Allocation:
    def __init__(self, submission: Submission, command: list[str], deadline: Deadline, keeper: Keeper | None) -> None:
        self.spec = submission.spec()
        self.command = command
        self.deadline = deadline
        self.fleet = Fleet(submission, self.spec, allocated_nodes(self.spec))
        self.claim_watch = ClaimWatch(submission.run)
        self.launches = itertools.count()
        self.start_seconds: float | None = None  # From the last launch to the end of its first step.
        self._keeper = keeper
        self._doubted: set[str] = set()
        self._warned: set[str] = set()
        # Slurm gives a job an excluded node if it has too few others.
        self.fleet.avoid(history.excluded_nodes(submission.run.events.read(), self.spec.job))

    def put_aside(self, nodes: Sequence[str], reason: str) -> None:
        """No more training on these nodes, in this job or the next ones."""
        self.fleet.bench(nodes)
        self.exclude(nodes, reason)

    def exclude(self, nodes: Sequence[str], reason: str) -> None:
        if self._keeper and nodes:
            self._keeper.exclude(nodes, reason)

    def warn_once(self, attempt: Attempt, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            attempt.warn(message)

    def note_doubt(self, attempt: Attempt, node: str, detail: str) -> None:
        """Such a node trains where no other is left, since that still beats waiting in the queue."""
        if node not in self._doubted:
            self._doubted.add(node)
            attempt.warn(f"Node {node} {detail}.")
            self.fleet.avoid([node])
            self.exclude([node], detail)
