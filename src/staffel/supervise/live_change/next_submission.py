"""What a job does about a submission that has come after its own."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from staffel.errors import StaffelError
from staffel.run.checkpoints import committed
from staffel.run.directory import Submission
from staffel.run.takeover import Takeover, newer_than
from staffel.supervise.job.job_chain import Relay
from staffel.supervise.job.outcome import Outcome
from staffel.supervise.live_change import fallback
from staffel.supervise.live_change.submit_lock import await_submit


@dataclass(frozen=True)
class Succession:
    submission: Submission
    job_id: str | None

    def heir(self) -> Submission | None:
        """The later submission that counts on this very job."""
        await_submit(self.submission.run)
        newer = newer_than(self.submission)
        return newer if newer and (takeover := Takeover.of(newer)) and takeover.job_id == self.job_id else None

    def can_host(self, heir: Submission, nodes: Sequence[str]) -> bool:
        takeover = Takeover.of(heir)
        # Nobody's code runs under another's name.
        return bool(takeover and takeover.how == "in-job" and heir.is_ours and len(nodes) >= heir.spec().job.nodes)

    def withdraw_dead_changes(self) -> None:
        while (newer := newer_than(self.submission)) and not self.heir():
            if not (reason := fallback.why_dead(newer, self.job_id)):
                return
            if not newer.is_withdrawn:
                fallback.withdraw(newer, reason)

    def release(self, heir: Submission) -> None:
        print(f"Submission {heir.number} takes over in a job of its own.")
        for each in (self.submission, heir):
            each.record("released", job_id=self.job_id)
        if self.job_id and heir.is_ours:
            Relay(heir).let_next_start()
        elif self.job_id and any(event["event"] == "queued" for event in heir.events()):
            with suppress(StaffelError):
                Relay(self.submission).end()

    def outlives(self, heir: Submission, outcome: Outcome) -> bool:
        """Whether the heir has work to do after this end. It may be the very mend for a failure."""
        newest = committed.newest(heir.run)
        is_longer = heir.spec().train.steps > (newest.step if newest else 0)
        return outcome.state == "failed" or (outcome.state == "finished" and is_longer)

    def end_heir(self, heir: Submission, outcome: Outcome) -> None:
        with suppress(OSError):
            outcome.record(heir)
        if self.job_id:
            with suppress(StaffelError):
                Relay(heir).end()
            fallback.end_overtaken(heir)

    def falls_back(self, outcome: Outcome) -> bool:
        """Withdraws a change that has failed at its start, if something is there to go on without it."""
        takeover = Takeover.of(self.submission)
        with suppress(StaffelError, OSError):
            if not takeover or outcome.state != "failed" or not fallback.is_on_trial(self.submission):
                return False
            if (takeover.how, takeover.job_id) == ("in-job", self.job_id) or fallback.reserve(self.submission):
                fallback.withdraw(self.submission, outcome.detail or "")
                return True
        return False
