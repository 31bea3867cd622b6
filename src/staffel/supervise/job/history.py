"""Reads from a run's events what one job must know of the others: failures, job ids, and the nodes to exclude."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from staffel.run.directory import Submission
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.launch import Job
from staffel.supervise.diagnosis.verdict import Verdict
from staffel.supervise.job.decide import Failure
from staffel.workloads.registry import workload_for

Event = dict[str, Any]


def record_failure(submission: Submission, verdict: Verdict, job_id: str | None, attempt: int | None) -> None:
    facts = dataclasses.asdict(workload_for(submission).progress(attempt)) | dataclasses.asdict(verdict)
    submission.record("setback", job_id=job_id, attempt=attempt, **facts)


def failures(events: Sequence[Event]) -> list[Failure]:
    return [
        Failure(verdict_in_event(event), event["step"], event["saved_step"], event["is_rollback"])
        for event in events
        if event["event"] == "setback"
    ]


def verdict_in_event(event: Event) -> Verdict:
    culprits, ranks = tuple(event["culprits"]), tuple(event["ranks"])
    return Verdict(event["cause"], event["detail"], event["retry"], culprits, ranks, event["proven"])


def job_ids(events: Sequence[Event]) -> list[str]:
    """Return the chain's jobs in their order, without those that found nothing to do."""
    left = {event["job_id"] for event in events if event["event"] == "left"}
    ids = dict.fromkeys(event["job_id"] for event in events if event["event"] in ("inherited", "queued", "job"))
    return [job_id for job_id in ids if job_id not in left]


def job_before(events: Sequence[Event], job_id: str) -> str | None:
    ids = job_ids(events)
    earlier = ids[: ids.index(job_id)] if job_id in ids else ids
    return earlier[-1] if earlier else None


def predecessor(events: Sequence[Event], job_id: str | None) -> str | None:
    """Return the job that this one takes over from. After a change that fell back, it has taken over already."""
    return job_before(events, job_id) if job_id and "job" not in last_events_by_kind(events, job_id) else None


def unjudged_attempt(events: Sequence[Event], job_id: str) -> int | None:
    """Return the job's last attempt, unless the job lived to record that attempt's failure itself."""
    own = last_events_by_kind(events, job_id)
    attempt = own.get("attempt", {}).get("attempt")
    return None if own.get("setback", {}).get("attempt") == attempt else attempt


def last_events_by_kind(events: Sequence[Event], job_id: str | None) -> dict[str, Event]:
    """Return the last event of each kind that names this job."""
    return {event["event"]: event for event in events if job_id and event.get("job_id") == job_id}


def has_launched(events: Sequence[Event], job_id: str) -> bool:
    attempts = {event["attempt"] for event in events if event["event"] == "attempt" and event["job_id"] == job_id}
    return any(event["event"] == "launched" and event["attempt"] in attempts for event in events)


def has_stopped_training(events: Sequence[Event], job_id: str) -> bool:
    """Return whether the job trains no more, whatever Slurm still calls it."""
    return bool(last_events_by_kind(events, job_id).keys() & {"handed_over", "released", "abandoned", "left"})


def excluded_nodes(events: Sequence[Event], job: Job, now: float | None = None) -> list[str]:
    """Return the nodes to exclude, the most recent first. Pass the whole run's events: a submit repairs no node."""
    since = (time.time() if now is None else now) - parse_seconds(job.exclude_for)
    recent = [event for event in reversed(events) if event["event"] == "excluded" and event["time"] > since]
    return list(dict.fromkeys(host for event in recent for host in event["hosts"]))[: job.max_excluded]
