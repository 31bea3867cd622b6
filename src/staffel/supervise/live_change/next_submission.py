"""Handles the submissions that are newer than the running job's submission."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from staffel.errors import StaffelError
from staffel.run.directory import Submission
from staffel.run.events import Queued, Released
from staffel.run.sizes import Sizes
from staffel.run.takeover import Takeover, waiting_submission
from staffel.supervise.job.job_chain import JobChain
from staffel.supervise.job.outcome import Outcome
from staffel.supervise.live_change import fallback
from staffel.supervise.live_change.submit_lock import await_submit
from staffel.workloads.registry import workload_for


@dataclass(frozen=True)
class LiveChanges:
    """Hands one job over to newer submissions, or withdraws the job's own submission if that is a failed change."""

    submission: Submission
    job_id: str | None

    def waiting(self) -> Submission | None:
        """Return the newer submission that waits to take over from this job, if there is one."""
        await_submit(self.submission.run)
        newer = waiting_submission(self.submission)
        return newer if newer and (takeover := Takeover.of(newer)) and takeover.job_id == self.job_id else None

    def fits_in_job(self, change: Submission, nodes: Sequence[str]) -> bool:
        takeover = Takeover.of(change)
        # A colleague's code must not run in this user's job.
        return bool(
            takeover and takeover.how == "in-job" and change.is_ours and len(nodes) >= Sizes.of(change).smallest
        )

    def withdraw_changes_that_cannot_start(self) -> None:
        """Withdraw the later submissions whose jobs will never train."""
        while (newer := waiting_submission(self.submission)) and not self.waiting():
            if not (reason := fallback.why_dead(newer, self.job_id)):
                return
            if not newer.is_withdrawn:
                fallback.withdraw(newer, reason)

    def release(self, change: Submission) -> None:
        print(f"Submission {change.number} takes over in a job of its own.")
        for submission in (self.submission, change):
            submission.record(Released(job_id=self.job_id))
        if self.job_id and change.is_ours:
            JobChain(change).let_next_start()
        elif self.job_id and change.state().has(Queued):
            with suppress(StaffelError):
                JobChain(self.submission).cancel_waiting()

    def has_work_after(self, change: Submission, outcome: Outcome) -> bool:
        """Return whether the change should still run after this outcome. It may be the fix for a failure."""
        if outcome.state != "finished":
            return outcome.state == "failed"
        workload = workload_for(change)
        return workload.steps > workload.newest_checkpoint_step()

    def end(self, change: Submission, outcome: Outcome) -> None:
        """Give a change that has no work left the same outcome as the run, and cancel its jobs."""
        with suppress(OSError):
            outcome.record(change)
        if self.job_id:
            with suppress(StaffelError):
                JobChain(change).cancel_waiting()
            fallback.end_overtaken(change)

    def fall_back(self, outcome: Outcome) -> bool:
        """Withdraw this job's change if it failed untrained and a job can go on without it. Return whether it did."""
        takeover = Takeover.of(self.submission)
        with suppress(StaffelError, OSError):
            if not takeover or outcome.state != "failed" or not fallback.is_untrained_change(self.submission):
                return False
            if (takeover.how, takeover.job_id) == ("in-job", self.job_id) or fallback.standby_job(self.submission):
                fallback.withdraw(self.submission, outcome.detail or "")
                return True
        return False
