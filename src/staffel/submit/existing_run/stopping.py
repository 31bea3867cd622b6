"""Stops a run: a running job saves and ends, and those that wait leave the queue."""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass

from staffel.cluster.scheduler import slurm
from staffel.errors import NoAnswerError, StaffelError, StorageError, explained
from staffel.report.submission_status import ACTIVE_STATES, SubmissionStatus, query_status
from staffel.run import copies
from staffel.run.directory import Run, Submission
from staffel.submit.start import end_chains
from staffel.supervise.job.outcome import Outcome


@dataclass(frozen=True)
class Stop:
    before: SubmissionStatus
    unwritable: OSError | None = None  # Why the run could not be asked to save, so that its job was cancelled.


def stop_run(run: Run) -> Stop:
    """Stop the run's newest submission, also where a submit makes a newer one meanwhile."""
    while True:
        stop = request_stop(submission := run.require_submission().claimed())
        submission.run.check_claim()
        if run.last_submission() == submission:
            return stop


def request_stop(submission: Submission) -> Stop:
    before, unwritable = query_status(submission), None
    # Of a broken chain, this tells `status --check` that its owner knows.
    if before.state in (*ACTIVE_STATES, "unknown") or before.is_broken:
        unwritable = _ask_to_stop(submission)
    if unwritable and (before.state not in ACTIVE_STATES or not (submission.is_ours or os.geteuid() == 0)):
        raise StorageError(f"{explained(unwritable)} Nothing was changed. The run's state is {before.state}.")
    if before.state == "unknown":
        raise NoAnswerError(f"{before.detail} If the run has a job, that will save and stop. Check again later.")
    if before.job_id or copies.has_moved(submission):
        end_chains(submission)
    if before.side_job_id:
        with suppress(StaffelError):
            slurm.cancel(before.side_job_id)
    if unwritable:
        _cancel(submission, before)
    # Slurm soon forgets a job, and one that never ran leaves no log. A colleague's stays, and leaves once it starts.
    if before.state == "queued" and (
        not submission.is_ours or query_status(submission).state not in (*ACTIVE_STATES, "unknown")
    ):
        with suppress(OSError):
            Outcome("stopped").record(submission)
    return Stop(before, unwritable)


def _ask_to_stop(submission: Submission) -> OSError | None:
    """Create the stop file, or return why that failed. An empty file usually still fits on a full disk."""
    submission.run.check_claim()
    try:
        submission.run.stop_file.touch()
    except OSError as error:
        return error
    with suppress(OSError):
        submission.record("stop_requested")
    return None


def _cancel(submission: Submission, before: SubmissionStatus) -> None:
    """End the job without the run directory. A disk that takes no empty file would take no checkpoint either."""
    if submission.spec().on_slurm:
        for job_id in (*reversed(before.successors), *filter(None, [before.job_id])):
            slurm.cancel(job_id)
        return
    process = [event for event in submission.events() if event["event"] == "process"][-1]
    with suppress(ProcessLookupError):
        os.kill(process["pid"], signal.SIGTERM)
