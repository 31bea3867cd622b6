"""Decides what follows an attempt that did not finish the run. Nothing here has an effect or reads a clock."""

from collections.abc import Sequence
from dataclasses import dataclass

from staffel.supervise.diagnosis.verdict import Verdict

# Between two checkpoints, `job.retries` times this many failures of any kind are allowed.
FAILURES_PER_RETRY = 5
_PAUSES_PER_RETRY = 3
_MOST_PAUSE_SECONDS = 300
# A failure with one of these causes and no culprit node is an outage, which needs time to pass.
_SHARED = ("network", "storage")


@dataclass(frozen=True)
class PastFailure:
    verdict: Verdict
    step: int  # The last step that was finished.
    saved_step: int | None = None  # The newest checkpoint that this attempt committed.
    is_rollback: bool = False


@dataclass(frozen=True)
class Situation:
    nodes: tuple[str, ...]  # The job's nodes that can still be used, spares included.
    needed_nodes: int  # To go on at the present size.
    retries: int
    max_rollbacks: int
    has_queue: bool = True  # Whether another job, on other nodes, can take over.
    has_time: bool = True  # Whether another start fits into the job.
    stop_asked: bool = False
    pause_seconds: float = 0.0
    fewest_nodes: int | None = None  # To go on at all, if that takes fewer.


@dataclass(frozen=True)
class Restart:
    faulty: tuple[str, ...] = ()
    pause_seconds: float = 0.0


@dataclass(frozen=True)
class HandOver:
    faulty: tuple[str, ...] = ()


@dataclass(frozen=True)
class GiveUp:
    reason: str
    faulty: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stop:
    faulty: tuple[str, ...] = ()


Decision = Restart | HandOver | GiveUp | Stop


def decide(history: Sequence[PastFailure], now: Situation) -> Decision:
    """Return what to do about the last failure in `history`, which holds those of all the submission's jobs."""
    verdict, failures = history[-1].verdict, failures_since_progress(history)
    proven = verdict.culprits if verdict.proven and now.has_queue else ()
    if now.stop_asked or verdict.cause == "cancelled":
        return Stop(proven)
    if not failures or failures[-1] is not history[-1]:
        # The last failure was not counted: a preemption, or a time limit after progress, uses no retry.
        return HandOver()
    tries, allowed, reason = min(_limits(failures, now), key=lambda limit: limit[1] - limit[0])
    if tries > allowed:
        return GiveUp(reason, proven)
    faulty = proven or _suspects(failures, now, is_last_try=tries == allowed)
    must_wait = verdict.cause in _SHARED and not faulty
    is_out_of_time = verdict.cause == "time-limit" or not now.has_time
    # An outage that outlasts all pauses may affect only this allocation, so another job should try.
    has_waited_enough = must_wait and len(failures) > _PAUSES_PER_RETRY * now.retries
    lacks_nodes = _nodes_left(now, faulty) < (now.fewest_nodes or now.needed_nodes)
    if now.has_queue and (is_out_of_time or has_waited_enough or lacks_nodes):
        return HandOver(faulty)
    return Restart(faulty, min(now.pause_seconds * 2 ** (len(failures) - 1), _MOST_PAUSE_SECONDS) if must_wait else 0)


def failures_since_progress(history: Sequence[PastFailure]) -> list[PastFailure]:
    """Return the failures since the last new checkpoint. Preemptions and time limits after progress do not count."""
    failures: list[PastFailure] = []
    furthest = 0
    for failure in history:
        if has_progressed := (failure.saved_step or 0) > furthest:
            furthest, failures = failure.saved_step or 0, []
        if failure.verdict.cause != "preempted" and not (failure.verdict.cause == "time-limit" and has_progressed):
            failures.append(failure)
    return failures


def _limits(failures: Sequence[PastFailure], now: Situation) -> list[tuple[int, int, str]]:
    """Return each limit that the last failure counts against: its count, its maximum and its message."""
    last, count = failures[-1], len(failures)
    if last.is_rollback:
        rollbacks = sum(failure.is_rollback for failure in failures)
        return [(rollbacks, now.max_rollbacks, f"{rollbacks} rollbacks led to no new checkpoint.")]
    if last.verdict.retry == "no" or not now.retries:
        return [(1, 0, "")]  # No retry is allowed: a count of 1 exceeds a maximum of 0.
    limits = [(count, FAILURES_PER_RETRY * now.retries, f"{count} attempts in a row led to no new checkpoint.")]
    unexplained = [failure for failure in failures if not _is_explained(failure, now)]
    if unexplained and unexplained[-1] is last:
        repeats = sum(failure.step == last.step for failure in unexplained)
        limits.append((repeats, now.retries, f"{repeats} attempts failed after step {last.step}."))
        if last.verdict.retry == "once":
            alike = sum(
                (failure.verdict.cause, failure.verdict.retry) == (last.verdict.cause, "once")
                for failure in unexplained
            )
            limits.append((alike, 1, "A restart did not help."))
    return limits


def _is_explained(failure: PastFailure, now: Situation) -> bool:
    """Return whether a failure says nothing about its step: a rollback, a node that was replaced, or an outage."""
    verdict = failure.verdict
    is_outage = verdict.cause in _SHARED and verdict.retry == "yes" and not verdict.culprits
    return failure.is_rollback or (now.has_queue and (verdict.proven or is_outage))


def _suspects(failures: Sequence[PastFailure], now: Situation, *, is_last_try: bool) -> tuple[str, ...]:
    """Return the hosts to replace without proof: culprits that failed before, or whose fault allows one retry.

    Without spares, replacing them means a smaller size or a wait in the queue, so that waits for the last try.
    """
    verdict = failures[-1].verdict
    before = {host for failure in failures[:-1] for host in failure.verdict.culprits}
    suspects = tuple(host for host in verdict.culprits if host in before or verdict.retry == "once")
    return suspects if now.has_queue and (is_last_try or _nodes_left(now, suspects) >= now.needed_nodes) else ()


def _nodes_left(now: Situation, faulty: Sequence[str]) -> int:
    return len(set(now.nodes) - set(faulty))
