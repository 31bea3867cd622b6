"""What a run's events remember from job to job: its setbacks, its jobs, and the nodes to keep out."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from staffel.run.directory import Submission
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.launch import Job
from staffel.supervise.diagnosis.verdict import Verdict
from staffel.supervise.job.decide import Setback

Event = dict[str, Any]


def record_setback(submission: Submission, verdict: Verdict, job_id: str | None, attempt: int | None) -> None:
    events = submission.run.events.read()
    own = [event for event in events if attempt and event.get("attempt") == attempt]
    steps = [line["step"] for line in submission.run.metrics.recent() if line["attempt"] == attempt]
    saved = [event["step"] for event in events if event["event"] == "saved"]
    submission.record(
        "setback",
        job_id=job_id,
        attempt=attempt,
        step=(steps or saved or [0])[-1],
        saved_step=max((event["step"] for event in own if event["event"] == "saved"), default=None),
        is_rollback=any(event["event"] == "rollback" for event in own),
        **dataclasses.asdict(verdict),
    )


def setbacks(events: Sequence[Event]) -> list[Setback]:
    return [
        Setback(verdict_of(event), event["step"], event["saved_step"], event["is_rollback"])
        for event in events
        if event["event"] == "setback"
    ]


def verdict_of(event: Event) -> Verdict:
    culprits, ranks = tuple(event["culprits"]), tuple(event["ranks"])
    return Verdict(event["cause"], event["detail"], event["retry"], culprits, ranks, event["proven"])


def job_ids(events: Sequence[Event]) -> list[str]:
    """In the relay's order, without those that found nothing to do."""
    left = {event["job_id"] for event in events if event["event"] == "left"}
    ids = dict.fromkeys(event["job_id"] for event in events if event["event"] in ("inherited", "queued", "job"))
    return [job_id for job_id in ids if job_id not in left]


def job_before(events: Sequence[Event], job_id: str) -> str | None:
    ids = job_ids(events)
    earlier = ids[: ids.index(job_id)] if job_id in ids else ids
    return earlier[-1] if earlier else None


def of_job(events: Sequence[Event], job_id: str | None) -> dict[str, Event]:
    """The last event of each kind that names this job."""
    return {event["event"]: event for event in events if job_id and event.get("job_id") == job_id}


def has_launched(events: Sequence[Event], job_id: str) -> bool:
    attempts = {event["attempt"] for event in events if event["event"] == "attempt" and event["job_id"] == job_id}
    return any(event["event"] == "launched" and event["attempt"] in attempts for event in events)


def has_let_go(events: Sequence[Event], job_id: str) -> bool:
    """Whether the job trains no more, whatever Slurm still calls it."""
    return bool(of_job(events, job_id).keys() & {"handed_over", "released", "abandoned", "left"})


def excluded_nodes(events: Sequence[Event], job: Job, now: float | None = None) -> list[str]:
    """The most recent first. `events` are the whole run's, since a node stays broken through a new submit."""
    since = (time.time() if now is None else now) - parse_seconds(job.exclude_for)
    recent = [event for event in reversed(events) if event["event"] == "excluded" and event["time"] > since]
    return list(dict.fromkeys(host for event in recent for host in event["hosts"]))[: job.max_excluded]
