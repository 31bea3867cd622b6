"""Stops a run: the running job saves and exits, and the pending jobs are cancelled."""

import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from staffel.cluster.scheduler import slurm
from staffel.cluster.scheduler.interface import scheduler_for
from staffel.errors import NoAnswerError, StaffelError, StorageError, explained
from staffel.report.submission_status import ACTIVE_STATES, SubmissionStatus, query_status
from staffel.run import copies, events, sharing
from staffel.run.directory import Run, Submission
from staffel.run.sweep import Sweep
from staffel.submit.start import end_chains
from staffel.supervise.job.outcome import Outcome
from staffel.supervise.sweep import turns


@dataclass(frozen=True)
class StopResult:
    """The state in which a stop found the run."""

    before: SubmissionStatus
    unwritable: OSError | None = None  # Why the run could not be asked to save, so that its job was cancelled.

    @property
    def warning(self) -> str | None:
        if self.unwritable and self.before.state == "running":
            return f"{explained(self.unwritable)} So the job was cancelled, and may not have saved its last steps."
        return None


def stop_run(run: Run) -> StopResult:
    """Stop the run's newest submission, and repeat that if a concurrent submit has added a newer one."""
    # The owner can still cancel the jobs if the run's directory is not writable.
    is_unwritable_own = run.require_submission().is_ours and not os.access(run.path, os.W_OK)
    with nullcontext() if is_unwritable_own else sharing.writing_to(run):
        while True:
            stop = request_stop(submission := run.require_submission().claimed())
            submission.run.check_claim()
            if run.last_submission() == submission:
                break
    if stop.before.state == "queued" and stop.before.job_id:
        # The run had a place under its sweep's cap, and has no running job that would pass it on.
        with suppress(StaffelError, OSError):
            if (sweep := Sweep.containing(run)) and not sweep.stop_file.exists():
                turns.queue_due(sweep)
    return stop


def request_stop(submission: Submission) -> StopResult:
    """Ask the running job to save and end, and cancel the jobs that wait."""
    before, unwritable = query_status(submission), None
    # If the chain is broken, the stop file tells `status --check` that the owner knows of it.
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
        # A disk that takes no empty file would take no checkpoint either.
        last_first = [*reversed(before.successors), *filter(None, [before.job_id])]
        scheduler_for(submission.launch_spec()).cancel(submission, last_first)
    # Record the stop, since Slurm soon forgets a job, and a job that never ran leaves no log.
    # A colleague's job cannot be cancelled. It stays in the queue, and exits as soon as it starts.
    if before.state == "queued" and (
        not submission.is_ours or query_status(submission).state not in (*ACTIVE_STATES, "unknown")
    ):
        with suppress(OSError):
            Outcome("stopped").record(submission)
    return StopResult(before, unwritable)


def _ask_to_stop(submission: Submission) -> OSError | None:
    """Create the stop file, or return why that failed. An empty file usually still fits on a full disk."""
    submission.run.check_claim()
    try:
        submission.run.stop_file.touch()
    except OSError as error:
        return error
    with suppress(OSError):
        submission.record(events.StopRequested())
    return None
