"""Reads the state of Slurm's nodes, jobs and reservations, other people's included."""

import math
import re
from dataclasses import dataclass
from datetime import datetime

from staffel.cluster.scheduler import slurm
from staffel.errors import NoAnswerError
from staffel.spec.notation import expand_hosts, parse_seconds

# A job that waits for any other reason, such as a dependency, a hold or a limit, does not take nodes that come free.
_WAITS_FOR_NODES = ("Resources", "Priority", "None", "Nodes required", "ReqNodeNotAvail")
_RESERVATION = re.compile(r"StartTime=(\S+) EndTime=(\S+) .*?\bNodes=([^\s(]\S*)")


@dataclass(frozen=True)
class Node:
    name: str
    state: str
    partitions: frozenset[str]
    features: frozenset[str] = frozenset()

    @property
    def is_planned(self) -> bool:
        """Whether the node is idle, and the backfill scheduler keeps it for a waiting job."""
        return self.state in ("planned", "idle-")

    @property
    def is_idle(self) -> bool:
        return self.state == "idle" or self.is_planned


@dataclass(frozen=True)
class QueuedJob:
    """A job that waits or runs."""

    id: str
    partitions: frozenset[str]
    nodes: int
    seconds_left: float  # For a waiting job, its time limit.
    priority: int = 0
    reason: str = "None"
    hosts: frozenset[str] = frozenset()  # Empty while it waits.
    constraint: str = ""

    @property
    def waits_for_nodes(self) -> bool:
        return not self.hosts and self.reason.startswith(_WAITS_FOR_NODES)


@dataclass(frozen=True)
class Reservation:
    hosts: frozenset[str]
    starts_in_seconds: float


def nodes() -> list[Node]:
    # sinfo lists a node once for each of its partitions.
    partitions: dict[str, set[str]] = {}
    facts = {}
    for name, partition, state, features in _rows(4, "sinfo", "-h", "-a", "-N", "-o", "%N|%R|%T|%f"):
        partitions.setdefault(name, set()).add(partition)
        facts[name] = state, frozenset(features.split(","))
    return [Node(name, state, frozenset(partitions[name]), features) for name, (state, features) in facts.items()]


def jobs() -> list[QueuedJob]:
    """Return the jobs of all users, or with `PrivateData=jobs` only our own."""
    found = []
    # A constraint may hold a |, so it comes last.
    rows = _rows(8, "squeue", "-h", "-a", "--array", "-t", "PENDING,RUNNING", "-o", "%i|%P|%D|%L|%Q|%r|%N|%f")
    for job_id, partitions, count, left, priority, reason, hosts, constraint in rows:
        try:
            where, held = frozenset(partitions.split(",")), frozenset(expand_hosts(hosts) if hosts else ())
            found.append(QueuedJob(job_id, where, int(count), _seconds(left), int(priority), reason, held, constraint))
        except ValueError:
            raise NoAnswerError(f"squeue's line for job {job_id} cannot be read.") from None
    return found


def reservations(now_epoch_seconds: float) -> list[Reservation]:
    """Return the reservations that have not ended, such as a maintenance."""
    found = []
    for start, end, hosts in _RESERVATION.findall(slurm.AnswerCache().answer("scontrol", "-o", "show", "reservation")):
        try:
            if datetime.fromisoformat(end).timestamp() > now_epoch_seconds:
                seconds = datetime.fromisoformat(start).timestamp() - now_epoch_seconds
                found.append(Reservation(frozenset(expand_hosts(hosts)), seconds))
        except ValueError:
            raise NoAnswerError(f"scontrol's line for the reservation of {hosts} cannot be read.") from None
    return found


def _rows(columns: int, *command: str) -> list[list[str]]:
    rows = (line.split("|", columns - 1) for line in slurm.AnswerCache().answer(*command).splitlines())
    return [row for row in rows if len(row) == columns]


def _seconds(text: str) -> float:
    # squeue says INVALID for a job that is past its limit, and `parse_seconds` would read "0:00" as unlimited.
    if text in ("0:00", "INVALID"):
        return 0.0
    return parse_seconds(text) if text[:1].isdigit() else math.inf
