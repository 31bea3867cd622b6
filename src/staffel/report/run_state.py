"""Whether a submission has a job, and how its chain ended: from the run directory, or else from Slurm."""

import itertools
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from staffel.cluster.scheduler import slurm
from staffel.errors import NoAnswerError
from staffel.report.status.pending_reason import NOT_SHOWN
from staffel.run import copies
from staffel.run.directory import Submission
from staffel.run.journal import tail
from staffel.run.takeover import Takeover
from staffel.supervise.diagnosis.verdict import Verdict
from staffel.supervise.job import history
from staffel.supervise.job.end_reason import CANCELLED, NEVER_RAN, failure_of_script, fate
from staffel.supervise.job.job_chain import Relay
from staffel.supervise.job.outcome import Outcome
from staffel.supervise.live_change import fallback
from staffel.supervise.live_change.submit_lock import SUBMIT_SECONDS
from staffel.system import processes

ACTIVE = ("queued", "running")
_PULSE_SECONDS = 180


@dataclass(frozen=True)
class Standing:
    state: str
    cause: str | None = None
    detail: str | None = None
    job_id: str | None = None
    successors: tuple[str, ...] = ()
    side_job_id: str | None = None  # The job that is staging its data.
    waiting: tuple[slurm.Job, ...] = ()

    @property
    def is_broken(self) -> bool:
        return has_broken(self.state, self.cause, self.detail)


def has_broken(state: str, cause: str | None, detail: str | None) -> bool:
    """A stop or a `scancel` is a person's own doing. A job that vanished from the queue may not be."""
    is_meant = cause in (None, "cancelled") and detail != NEVER_RAN.detail
    return state == "failed" or (state == "stopped" and not is_meant)


def standing(submission: Submission) -> Standing:
    if "ended" not in (seen := _by_name(submission)):
        found = _of_process(submission, seen["process"]) if "process" in seen else _of_chain(submission)
        if copies.is_copy(submission) or (copies.has_moved(submission) and found.state != "running"):
            found = _left_behind(submission)
        if found.state in (*ACTIVE, "unknown"):
            return found
        # It may have ended while we asked.
        if "ended" not in (seen := _by_name(submission)):
            said = next((state for state in ("finished", "stopped") if state in seen), None)
            return Standing(said, job_id=found.job_id) if said else found
    job_id = seen["job"]["job_id"] if "job" in seen else next(iter(history.job_ids(submission.events())), None)
    return Standing(seen["ended"]["state"], seen["ended"]["cause"], seen["ended"]["detail"], job_id)


def _left_behind(submission: Submission) -> Standing:
    """Return the standing of a copy, or of a run that was moved. No job that waits will find it here."""
    identity = submission.identity()
    assert identity is not None
    if copies.is_copy(submission):
        return Standing("stopped", detail=f"It is a copy of {identity.run_dir}, and has no job of its own.")
    return Standing("stopped", "storage", f"It was moved from {identity.run_dir}, where its jobs look for it.")


def _of_process(submission: Submission, process: dict[str, Any]) -> Standing:
    if process["host"] != socket.gethostname():
        return Standing("unknown", detail=f"It was started on {process['host']}, and only that machine can tell.")
    if processes.state(process):
        return Standing("running")
    if "terminated" in (seen := _by_name(submission)):
        return _after(CANCELLED, None)
    if "attempt" not in seen and (verdict := failure_of_script(submission, tail(submission.job_log(None), 1))):
        return Standing("failed", verdict.cause, verdict.detail)
    return Standing("failed", "unknown", "The job is gone, and left no word.")


def _of_chain(submission: Submission) -> Standing:
    try:
        jobs = Relay(submission).jobs() if submission.spec().on_slurm else []
    except NoAnswerError as error:
        seen = _by_name(submission)
        return Standing("unknown", detail=str(error), job_id=seen.get("job", {}).get("job_id"))
    events, states = submission.events(), {job.id: job.state for job in jobs}
    hidden = _perhaps_hidden(submission, events, states)
    waiting = [*(job for job in jobs if job.waiting), *_presumably_waiting(submission, hidden)]
    running = [job for job in jobs if not job.ended and not job.waiting and not history.has_let_go(events, job.id)]
    if running:
        return _running(running[-1].id, waiting, events)
    if job_id := _with_a_pulse(submission, [each for each in hidden if not history.has_let_go(events, each)]):
        return _running(job_id, [job for job in waiting if job.id != job_id], events)
    ids = history.job_ids(events) or list(states)
    last = history.job_before(events, waiting[0].id) if waiting else next(reversed(ids), None)
    verdict = fate(submission, last, states.get(last)) if last else None
    if waiting and not (verdict and verdict.cause == "cancelled"):
        return _queued(waiting, None if last else _by_name(submission).get("staging"))
    if verdict and verdict.cause != "cancelled" and (job_id := _reserve(submission)):
        return Standing("queued", None, f"The change did not start, and is left out. {verdict.detail}", job_id)
    if verdict:
        return _after(verdict, last)
    if time.time() - submission.script.stat().st_mtime < SUBMIT_SECONDS:
        return Standing("unknown", detail="It was just submitted, and no job has shown up yet.")
    return Standing("failed", "unknown", "The submit ended before it had queued a job.")


def _running(job_id: str, waiting: list[slurm.Job], events: list[dict[str, Any]]) -> Standing:
    own, detail = history.of_job(events, job_id), None
    if "inherited" in own and "job" not in own:
        is_prompt = own["inherited"]["how"] != "after-job"
        detail = "A change waits for the job to save." if is_prompt else "The job's end hands the run to its new owner."
    return Standing("running", None, detail, job_id, tuple(job.id for job in waiting), None, tuple(waiting))


def _perhaps_hidden(submission: Submission, events: list[dict[str, Any]], shown: Collection[str]) -> list[str]:
    """Some sites show people only their own jobs. A site that shows one job of a colleague hides none."""
    takeover = Takeover.of(submission)

    def is_ours(job_id: str) -> bool:
        if takeover and takeover.job_id == job_id:
            with suppress(OSError):
                return submission.run.submission(takeover.job_submission).is_ours
        return submission.is_ours

    return [each for each in history.job_ids(events) if not is_ours(each)] if all(map(is_ours, shown)) else []


def _presumably_waiting(submission: Submission, hidden: list[str]) -> list[slurm.Job]:
    """The last ones, of which neither a log nor Slurm's accounts tell an end."""
    unheard_of = itertools.takewhile(lambda job_id: fate(submission, job_id, None) == NEVER_RAN, reversed(hidden))
    return [slurm.Job(job_id, "PENDING", NOT_SHOWN, None) for job_id in unheard_of][::-1]


def _with_a_pulse(submission: Submission, job_ids: list[str]) -> str | None:
    for job_id in job_ids:
        with suppress(OSError):
            if time.time() - submission.run.pulse(job_id).stat().st_mtime < _PULSE_SECONDS:
                return job_id
    return None


def _reserve(submission: Submission) -> str | None:
    with suppress(NoAnswerError):
        return fallback.reserve(submission) if fallback.is_on_trial(submission) else None
    return None


def _queued(waiting: list[slurm.Job], staging: dict[str, Any] | None) -> Standing:
    first, *later = waiting
    # Slurm gives no reason until it has first looked at a job.
    side_job = staging["side_job_id"] if staging and first.reason in ("Dependency", "None") else None
    detail = f"Job {side_job} copies its data to scratch first." if side_job else f"Slurm's reason: {first.reason}."
    return Standing("queued", None, detail, first.id, tuple(job.id for job in later), side_job, tuple(waiting))


def _after(verdict: Verdict, job_id: str | None) -> Standing:
    outcome = Outcome.of(verdict)
    return Standing(outcome.state, outcome.cause, outcome.detail, job_id)


def _by_name(submission: Submission) -> dict[str, dict[str, Any]]:
    return {event["event"]: event for event in submission.events()}
