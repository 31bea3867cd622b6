"""Whether a submission has a job, and how its chain ended: from the run directory, or else from Slurm."""

import socket
import time
from dataclasses import dataclass
from typing import Any

from staffel.cluster import slurm
from staffel.errors import NoAnswerError
from staffel.run import processes
from staffel.run.directory import Submission
from staffel.run.journal import tail
from staffel.supervise import history
from staffel.supervise.fate import CANCELLED, fate
from staffel.supervise.outcome import Outcome
from staffel.supervise.relay import Relay
from staffel.supervise.verdict import Verdict

ACTIVE = ("queued", "running")
# How long after a submit its job may still turn up, if sbatch never gave an id.
_LIMBO_SECONDS = 300


@dataclass(frozen=True)
class Standing:
    state: str
    cause: str | None = None
    detail: str | None = None
    job_id: str | None = None
    successors: tuple[str, ...] = ()
    side_job_id: str | None = None  # The job that is staging its data.


def standing(submission: Submission) -> Standing:
    if "ended" not in (seen := _by_name(submission)):
        found = _of_process(submission, seen["process"]) if "process" in seen else _of_chain(submission)
        if found.state in (*ACTIVE, "unknown"):
            return found
        # It may have ended while we asked.
        if "ended" not in (seen := _by_name(submission)):
            said = next((state for state in ("finished", "stopped") if state in seen), None)
            return Standing(said, job_id=found.job_id) if said else found
    job_id = seen["job"]["job_id"] if "job" in seen else next(iter(history.job_ids(submission.events())), None)
    return Standing(seen["ended"]["state"], seen["ended"]["cause"], seen["ended"]["detail"], job_id)


def _of_process(submission: Submission, process: dict[str, Any]) -> Standing:
    if process["host"] != socket.gethostname():
        return Standing("unknown", detail=f"It was started on {process['host']}, and only that machine can tell.")
    if processes.state(process):
        return Standing("running")
    if "terminated" in (seen := _by_name(submission)):
        return _after(CANCELLED, None)
    if "attempt" not in seen and (log := tail(submission.job_log(None), 1)):
        return Standing("failed", "config", f"The job ended before it started the ranks. Its log ends: {log[-1]}")
    return Standing("failed", "unknown", "The job is gone, and left no word.")


def _of_chain(submission: Submission) -> Standing:
    try:
        jobs = Relay(submission).jobs() if submission.spec().on_slurm else []
    except NoAnswerError as error:
        seen = _by_name(submission)
        return Standing("unknown", detail=str(error), job_id=seen.get("job", {}).get("job_id"))
    events, states = submission.events(), {job.id: job.state for job in jobs}
    waiting = [job for job in jobs if job.waiting]
    running = [job for job in jobs if not job.ended and not job.waiting and not history.has_let_go(events, job.id)]
    if running:
        return Standing("running", job_id=running[-1].id, successors=tuple(job.id for job in waiting))
    ids = history.job_ids(events) or list(states)
    last = history.job_before(events, waiting[0].id) if waiting else next(reversed(ids), None)
    verdict = fate(submission, last, states.get(last)) if last else None
    if waiting and not (verdict and verdict.cause == "cancelled"):
        return _queued(waiting, None if last else _by_name(submission).get("staging"))
    if verdict:
        return _after(verdict, last)
    if time.time() - submission.script.stat().st_mtime < _LIMBO_SECONDS:
        return Standing("unknown", detail="It was just submitted, and no job has shown up yet.")
    return Standing("failed", "unknown", "The submit ended before it had queued a job.")


def _queued(waiting: list[slurm.Job], staging: dict[str, Any] | None) -> Standing:
    first, *later = waiting
    # Slurm gives no reason until it has first looked at a job.
    side_job = staging["side_job_id"] if staging and first.reason in ("Dependency", "None") else None
    detail = f"Job {side_job} copies its data to scratch first." if side_job else f"Slurm's reason: {first.reason}."
    return Standing("queued", None, detail, first.id, tuple(job.id for job in later), side_job)


def _after(verdict: Verdict, job_id: str | None) -> Standing:
    outcome = Outcome.of(verdict)
    return Standing(outcome.state, outcome.cause, outcome.detail, job_id)


def _by_name(submission: Submission) -> dict[str, dict[str, Any]]:
    return {event["event"]: event for event in submission.events()}
