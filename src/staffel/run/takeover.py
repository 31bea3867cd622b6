"""Describes how a submission takes over from one that is still queued or running."""

from dataclasses import dataclass
from typing import Literal

from staffel.run.checkpoints import committed
from staffel.run.directory import Submission
from staffel.run.events import AttemptStarted, TookEffect


@dataclass(frozen=True)
class Takeover:
    # in-job: the existing job goes on with the new submission. next-job: that job saves and ends at once.
    # after-job: that job trains on to its end.
    how: Literal["in-job", "next-job", "after-job"]
    follows: int  # The number of the previous submission.
    job_id: str | None  # The existing job. None for a local run, and where a queued job is only replaced.
    job_submission: int  # The number of the submission whose script that job was queued with.

    @classmethod
    def of(cls, submission: Submission) -> "Takeover | None":
        return submission.load("takeover", cls) if submission.has("takeover") else None


def ask_to_yield(submission: Submission) -> None:
    """Ask each earlier submission that the job may be running by now to save and make way for this one."""
    if (takeover := Takeover.of(submission)) and takeover.how != "after-job" and not submission.is_withdrawn:
        for number in range(takeover.job_submission, submission.number):
            submission.run.submission(number).yield_file.touch()


def waiting_submission(submission: Submission) -> Submission | None:
    """Return the later submission that waits to take over from `submission`, if there is any."""
    last = submission.run.last_submission()
    return last if last and last.number > submission.number and submission in fallback_submissions(last) else None


def fallback_submissions(submission: Submission) -> list[Submission]:
    """Return the submissions that the run would fall back to if `submission` did not start, the latest first."""
    takeover = Takeover.of(submission)
    if takeover is None or submission.state().has(TookEffect):
        return []
    before = submission.run.submission(takeover.follows)
    return [before, *fallback_submissions(before)]


def has_trained(submission: Submission) -> bool:
    """Whether the submission has finished a step, by the events, the metrics or the newest checkpoint."""
    state = submission.state()
    attempts = {event.attempt for event in state.all(AttemptStarted)}
    if state.has(TookEffect):
        return True
    if any(line["attempt"] in attempts for line in submission.run.metrics.recent()):
        return True
    newest = committed.newest(submission.run)
    return bool(newest and newest.manifest.attempt and newest.manifest.submission == submission.number)
