"""Why an attempt or a job ended before the run did."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

from staffel.run.events import Failure

Cause = Literal[
    "hardware",
    "network",
    "storage",
    "memory",
    "config",
    "numerics",
    "time-limit",
    "preempted",
    "cancelled",
    "hang",
    "unknown",
]
# Whether a restart can help. "once" is for faults of either the machine or the spec: a second failure tells which.
Retry = Literal["yes", "once", "no"]


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    detail: str  # What happened and, where a person must act, what to change.
    retry: Retry = "yes"
    culprits: tuple[str, ...] = ()  # The hosts where the failure began, never those that only lost a peer.
    ranks: tuple[int, ...] = ()  # The ranks where the failure began.
    proven: bool = False  # Whether the culprits are known to be faulty, and not merely the first to fail.

    @classmethod
    def from_event(cls, failure: Failure) -> "Verdict":
        cause, retry = cast(Cause, failure.cause), cast(Retry, failure.retry)
        return cls(cause, failure.detail, retry, tuple(failure.culprits), tuple(failure.ranks), failure.proven)


def short_list(things: Sequence[object], most: int = 4) -> str:
    """Return a short list for a message, such as "n1, n2, n3, n4 and 9 more"."""
    shown = ", ".join(map(str, things[:most]))
    return f"{shown} and {len(things) - most} more" if len(things) > most else shown
