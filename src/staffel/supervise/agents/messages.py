"""What the supervisor and its agents say to each other: the agents' reports, and each request with its answer."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypedDict, TypeVar

from staffel.supervise.diagnosis.verdict import Cause, Retry

Answer = TypeVar("Answer")
# The fields of a `NodeStatus` that an agent reports at once, and that the supervisor wakes for.
URGENT_FIELDS = ("failures", "vanished", "slow", "told_to_end")


class Fault(TypedDict):
    cause: Cause
    retry: Retry
    detail: str


class RankFailure(Fault):
    """A failure as the rank itself reported it."""

    rank: int
    phase: str
    time: float


class _RankProgress(TypedDict):
    launch: str  # Which launch of the job these ranks belong to.
    count: int  # Grows whenever any rank makes progress.
    step: int
    step_seconds: float  # The longest recent step, or 0.
    phases: list[str]


class NodeStatus(_RankProgress, total=False):
    """An agent's regular report. The fields below are there only if they apply."""

    failures: list[RankFailure]
    vanished: list[int]  # Ranks that ended without a report.
    frozen: list[int]  # Ranks that a signal has stopped.
    slow: str  # Why the node is slow.
    told_to_end: bool  # The agent got a TERM.
    is_clear: bool  # In the answer to `KillRanks`: whether they are gone.


class RankSnapshot(TypedDict):
    """What a rank was doing during a hang."""

    rank: int
    phase: str | None
    process_state: str | None  # The kernel's letter for it.
    stacks: str
    collective: str  # The one that it waits in, or empty.


class CheckResult(TypedDict, total=False):
    fault: Fault
    doubt: str  # Why the node had better not train, though it can.
    gigabits: float


class Request(Generic[Answer]):
    """A request travels as its `action` and its fields. The agent's method `_do_ACTION` answers it."""

    action: ClassVar[str]


@dataclass(frozen=True)
class RunChecks(Request[dict[str, CheckResult]]):
    action = "check"
    checks: dict[str, dict[str, Any]]  # Each check's arguments, by its name.
    timeout_seconds: float


@dataclass(frozen=True)
class WatchRanks(Request[int]):
    """The answer is a free port for the rendezvous."""

    action = "watch"
    launch: str
    ranks: list[int]


@dataclass(frozen=True)
class ExamineRanks(Request[list[RankSnapshot]]):
    action = "examine"
    flight_records: str  # The directory to copy them to.


@dataclass(frozen=True)
class KillRanks(Request[NodeStatus]):
    """The answer is the ranks' last status."""

    action = "clear"
    timeout_seconds: float = 0
