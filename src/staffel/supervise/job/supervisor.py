"""One job: take over from the one before, run attempts, and end the run or hand it on."""

import os
import signal
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from types import FrameType

from staffel.errors import LASTING_ERRNOS, RunGoneError, StaffelError
from staffel.run.checkpoints import committed
from staffel.run.directory import Attempt, Submission
from staffel.storage.archive import Archive
from staffel.supervise.agents.node_pool import USABLE_NODES, allocated_nodes, this_node
from staffel.supervise.attempt.stages import run_attempt
from staffel.supervise.diagnosis.verdict import Verdict
from staffel.supervise.job import history
from staffel.supervise.job.allocation import Allocation
from staffel.supervise.job.claim_watch import is_file_system_there, loss_of
from staffel.supervise.job.deadline import Deadline
from staffel.supervise.job.decide import Decision, GiveUp, HandOver, Restart, Situation, Stop, decide
from staffel.supervise.job.end_reason import PROLOG_FAILED, YIELDED, why_ending
from staffel.supervise.job.job_chain import Relay, cancel_successors
from staffel.supervise.job.outcome import Outcome, notify
from staffel.supervise.job.slurm_poller import Keeper
from staffel.supervise.live_change.nested_script import host
from staffel.supervise.live_change.next_submission import Succession
from staffel.supervise.live_change.submit_lock import await_submit
from staffel.supervise.tasks.archiver import Archiver
from staffel.supervise.tasks.exporter import Exporter
from staffel.supervise.tasks.uploads import Tracker

_BALLAST_BYTES = 1 << 18
_PAUSE_TICK_SECONDS = 0.2


class _Terminated(BaseException):
    pass


def supervise(submission: Submission, command: list[str], inherited: Mapping[str, str]) -> int:
    """Returns the job's exit status. `inherited` is the environment that the job started with."""
    try:
        submission.run.check_claim()
        return _supervise(_Job(submission, command, inherited), submission)
    except Exception:
        # Once the directory is gone, whatever touches it first fails in its own way.
        if not (loss := loss_of(submission.run)):
            raise
    print(f"{loss} This job leaves.")
    if "SLURM_JOB_ID" in os.environ and is_file_system_there(submission.run):
        cancel_successors(submission.run, os.environ["SLURM_JOB_ID"])
    return 1


def _supervise(job: "_Job", submission: Submission) -> int:
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        return job.close(_run(job, submission))
    except _Terminated:
        return job.terminated()


def _run(job: "_Job", submission: Submission) -> int:
    try:
        return job.run()
    except RunGoneError:
        raise
    except StaffelError as error:
        return job.end(Outcome("failed", error.cause, str(error)))
    except OSError as error:
        # Any other may be this node's alone, and is left to the successor.
        if error.errno not in LASTING_ERRNOS:
            raise
        detail = f"{error.filename or submission.run.path} cannot be written: {error.strerror}."
        return job.end(Outcome("failed", "storage", f"{detail} Check the quota, and submit again."))


class _Job:
    def __init__(self, submission: Submission, command: list[str], inherited: Mapping[str, str]) -> None:
        self._submission, self._run, self._spec, self._command = submission, submission.run, submission.spec(), command
        self._id = os.environ["SLURM_JOB_ID"] if self._spec.on_slurm else None
        self._deadline = Deadline(self._spec)
        self._keeper = Keeper(submission, Relay(submission, inherited), self._id, self._deadline) if self._id else None
        archive = Archive.of(self._spec)
        self._archiver = Archiver(submission, archive, self._deadline) if archive else None
        self._errands = (Tracker(submission, command), Exporter(submission, command))
        self._succession, self._inherited = Succession(submission, self._id), inherited
        self._allocation: Allocation | None = None
        self._guest: Submission | None = None
        self._is_ending = False

    def run(self) -> int:
        if (status := self._take_over()) is not None:
            return status
        if not self._run.ballast.exists():
            self._run.ballast.write_bytes(os.urandom(_BALLAST_BYTES))
        if self._keeper:
            self._keeper.start()
        if self._archiver:
            self._archiver.start()
        for errand in self._errands:
            errand.start()
        job = self._allocation = Allocation(self._submission, self._command, self._deadline, self._keeper)
        with closing(job.fleet), closing(job.claim_watch):
            while (status := self._next_attempt(job)) is None:
                pass
            return status

    def close(self, status: int) -> int:
        """The agents are gone by now, so a later submission finds the nodes as a new job would."""
        for errand in self._errands:
            errand.finish()
        if not self._guest:
            return status
        return host(self._submission, self._guest, self._id, {**self._inherited, USABLE_NODES: ",".join(self._nodes())})

    def terminated(self) -> int:
        """Handle a TERM to the supervisor. A scancel ends the run, and any other end is left to the successor."""
        print("The job was told to end.")
        self._submission.record("terminated", job_id=self._id)
        verdict = self._why_ending()
        if verdict and verdict.cause == "cancelled":
            self.end(Outcome.of(verdict))
        return 128 + signal.SIGTERM

    def end(self, outcome: Outcome) -> int:
        """No job of this submission's follows this one."""
        if (heir := self._succession.heir()) and self._succession.outlives(heir, outcome):
            return self._make_way(heir)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self._keeper:
            self._keeper.stop()
        if self._succession.falls_back(outcome):
            return outcome.exit_status
        if outcome.state == "finished":
            # A run that was shortened to its checkpoint did not know that this was its last.
            with suppress(OSError):
                if last := committed.newest(self._run):
                    committed.make_permanent(last, stays_whole=False)
        # After a scancel, Slurm leaves no time for it.
        if self._archiver and outcome.cause != "cancelled":
            self._archiver.finish()
        with suppress(OSError):
            self._run.ballast.unlink(missing_ok=True)
            print(" ".join(filter(None, (f"The run has {outcome.state}.", outcome.detail))))
            outcome.record(self._submission)
        if heir:
            self._succession.end_heir(heir, outcome)
        if self._keeper:
            self._keeper.end_chain()
        with suppress(OSError):
            notify(self._submission, outcome)
        if self._archiver:
            self._archiver.note_end()
        return outcome.exit_status

    def _take_over(self) -> int | None:
        """The exit status, if this job has nothing to do."""
        # A submit takes a new log for a job that has started. One that has already looked is waited for.
        with suppress(OSError):
            self._submission.job_log(self._id).touch()
        await_submit(self._run)
        self._succession.withdraw_dead_changes()
        if heir := self._succession.heir():
            return self._make_way(heir)
        events = self._submission.events()
        seen = {event["event"] for event in events}
        if "ended" in seen or self._run.last_submission() != self._submission:
            return self._leave("The run has ended, or was submitted anew.", ends_chain=True)
        # After a change that fell back, this job is here for the second time.
        before = (
            history.job_before(events, self._id) if self._id and "job" not in history.of_job(events, self._id) else None
        )
        verdict = self._keeper.fate_of_predecessor(before) if self._keeper and before else None
        if before and verdict is None:
            return self._leave(f"Job {before} has the run.")
        if self._id:
            self._submission.record("job", job_id=self._id, host=this_node(), nodes=os.environ["SLURM_JOB_NODELIST"])
        if "finished" in seen or self._run.stop_file.exists():
            return self.end(Outcome("finished" if "finished" in seen else "stopped"))
        if verdict and not (own := history.of_job(events, before)).keys() & {"handed_over", "released"}:
            print(f"Job {before}: {verdict.detail}")
            attempt = own.get("attempt", {}).get("attempt")
            is_judged = own.get("setback", {}).get("attempt") == attempt
            history.record_setback(self._submission, verdict, before, None if is_judged else attempt)
            if self._keeper and verdict.proven:
                self._keeper.exclude(verdict.culprits, verdict.detail)
            return self._final(verdict, self._decide(None))
        return self.end(Outcome.of(verdict)) if verdict and verdict.cause == "cancelled" else None

    def _next_attempt(self, job: Allocation) -> int | None:
        attempt = self._run.begin_attempt(self._submission)
        attempt.record("attempt", job_id=self._id)
        if self._archiver:
            self._archiver.restore(attempt)
        result = run_attempt(attempt, job)
        self._run.check_claim()
        if self._run.last_attempt() > attempt.number:
            return self._leave(f"Attempt {self._run.last_attempt()} has taken over the run.")
        if isinstance(result, Outcome):
            return self.end(result)
        # psslurm signals only the steps, so an attempt's failure may be all that the supervisor sees of the job's end.
        ending = self._why_ending()
        if ending and ending.cause != result.cause:
            result = ending
        if result == YIELDED:
            return self._yield()
        self._make_room(attempt, result)
        print(f"attempt {attempt.number}: {result.cause}: {result.detail}")
        history.record_setback(self._submission, result, self._id, attempt.number)
        decision = self._decide(job)
        job.put_aside(decision.faulty, result.detail)
        is_due = isinstance(decision, HandOver) or (
            isinstance(decision, Restart) and self._submission.yield_file.exists()
        )
        if is_due and (heir := self._succession.heir()):
            return self._make_way(heir)
        if isinstance(decision, Restart):
            return self._pause(job, decision.pause_seconds)
        return self._hand_over(result) if isinstance(decision, HandOver) else self._final(result, decision)

    def _why_ending(self) -> Verdict | None:
        """Ask whether Slurm is ending this job, and why. If it is, the job has no time left for a restart."""
        verdict = why_ending(self._submission, self._id) if self._id else None
        self._is_ending |= verdict is not None
        if verdict == PROLOG_FAILED:
            # The node may be back in service by the time that the successor asks.
            self._submission.record("prolog_failed", job_id=self._id)
        return verdict

    def _yield(self) -> int | None:
        if heir := self._succession.heir():
            return self._make_way(heir)
        if self._run.last_submission() != self._submission:
            return self._leave("The run was submitted anew.")
        self._submission.yield_file.unlink(missing_ok=True)
        return None

    def _make_way(self, heir: Submission) -> int:
        if self._keeper:
            self._keeper.stop()
        if self._archiver:
            self._archiver.stop()
        if self._succession.can_host(heir, self._nodes()) and self._has_time():
            self._guest = heir
        else:
            self._succession.release(heir)
            if self._keeper:
                self._keeper.leave(ends_chain=False)
        return 0

    def _nodes(self) -> list[str]:
        return self._allocation.fleet.usable() if self._allocation else allocated_nodes(self._spec)

    def _has_time(self) -> bool:
        """Whether the job has time left to start the ranks once more."""
        start_seconds = (self._allocation.start_seconds or 0) if self._allocation else 0
        return not self._is_ending and self._deadline.leaves(2 * start_seconds)

    def _decide(self, job: Allocation | None) -> Decision:
        spec = self._spec
        now = Situation(
            nodes=tuple(job.fleet.usable()) if job else (),
            needed_nodes=spec.job.nodes,
            retries=spec.job.retries,
            max_rollbacks=spec.spikes.max_rollbacks,
            on_slurm=spec.on_slurm,
            has_time=self._has_time(),
            stop_asked=self._run.stop_file.exists(),
            pause_seconds=job.fleet.silence_seconds / 4 if job else 0,
        )
        return decide(history.setbacks(self._submission.events()), now)

    def _final(self, verdict: Verdict, decision: Decision) -> int | None:
        if isinstance(decision, GiveUp):
            return self.end(Outcome("failed", verdict.cause, f"{decision.reason} {verdict.detail}".strip()))
        if isinstance(decision, Stop):
            asked = f"It was asked to, and could not save first: {verdict.detail}"
            return self.end(Outcome.of(verdict) if verdict.cause == "cancelled" else Outcome("stopped", None, asked))
        return None

    def _pause(self, job: Allocation, seconds: float) -> int | None:
        """Wait before the next attempt. Returns the exit status if the run was stopped or cancelled meanwhile."""
        until = time.monotonic() + seconds
        while time.monotonic() < until and not job.fleet.is_told_to_end():
            time.sleep(_PAUSE_TICK_SECONDS)
        if self._keeper:
            self._keeper.await_controller()
        ending = self._why_ending()
        if ending and ending.cause == "cancelled":
            return self.end(Outcome.of(ending))
        return self.end(Outcome("stopped")) if self._run.stop_file.exists() else None

    def _hand_over(self, verdict: Verdict) -> int:
        if not self._keeper:
            return self.end(Outcome.of(verdict))
        if missing := self._keeper.successor_missing(verdict):
            return self.end(Outcome.of(missing))
        print("The successor takes over.")
        self._submission.record("handed_over", job_id=self._id)
        self._keeper.pass_on(verdict)
        return Outcome.of(verdict).exit_status

    def _leave(self, why: str, *, ends_chain: bool = False) -> int:
        print(f"{why} This job leaves.")
        self._submission.record("left", job_id=self._id)
        if self._keeper:
            self._keeper.leave(ends_chain=ends_chain)
        return 0

    def _make_room(self, attempt: Attempt, verdict: Verdict) -> None:
        if verdict.cause == "storage":
            committed.delete([committed.draft_path(attempt, 0).parent])
            self._run.ballast.unlink(missing_ok=True)


def _raise_terminated(_signal: int, _frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Terminated
