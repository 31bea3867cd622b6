"""Records the state of a run that a proposal builds on. A submit succeeds only if the run is still in that state."""

from dataclasses import dataclass

from staffel.errors import InputError
from staffel.run.checkpoints import committed
from staffel.run.directory import Run, Submission
from staffel.run.identity import Identity


class JobMovedOnError(InputError):
    """A job has started, saved or ended since the proposal was made. Proposing it again may succeed."""


@dataclass(frozen=True)
class RunSnapshot:
    """A run's state, recorded before the proposal reads anything else, so that any later change is noticed."""

    exists: bool
    next_submission: Submission
    last: Submission | None
    last_identity: Identity | None
    is_stopping: bool
    job_logs: frozenset[str]
    has_ended: bool
    last_attempt: int
    checkpoint_names: frozenset[str]

    @classmethod
    def take(cls, run: Run) -> "RunSnapshot":
        next_submission, last = run.next_submission(), run.last_submission()
        return cls(
            exists=run.exists(),
            next_submission=next_submission,
            last=last,
            last_identity=last.identity() if last else None,
            is_stopping=run.stop_file.exists(),
            # Slurm creates a job's log before it starts the script.
            job_logs=frozenset(path.name for path in run.job_log("*").parent.glob("*.log") if "." not in path.stem),
            has_ended=bool(last and last.state().has_ended),
            last_attempt=run.last_attempt(),
            checkpoint_names=frozenset(path.name for path in committed.all_directories(run)),
        )

    @classmethod
    def empty(cls, run: Run) -> "RunSnapshot":
        """Return the state of a run that does not exist yet."""
        return cls(False, run.submission(1), None, None, False, frozenset(), False, 0, frozenset())

    def check_no_other_command(self, now: "RunSnapshot") -> None:
        """Refuse if a person has submitted, stopped, moved or deleted the run since, or a change has fallen back."""
        path = self.next_submission.run.path
        if (now.next_submission, now.last, now.last_identity) != (self.next_submission, self.last, self.last_identity):
            raise InputError(
                f"{path} has been submitted, moved or deleted since this submit looked at it. Nothing was changed. "
                "See `staffel status`, and submit again."
            )
        if now.is_stopping and not self.is_stopping:
            raise InputError(f"{path} has been told to stop since this submit looked at it. Nothing was changed.")

    def check_still_holds(self, *, was_running: bool) -> None:
        """Raise InputError if the run has changed. New attempts and checkpoints are allowed if it `was_running`."""
        now = RunSnapshot.take(self.next_submission.run)
        self.check_no_other_command(now)
        has_trained = (now.last_attempt, now.checkpoint_names) != (self.last_attempt, self.checkpoint_names)
        if (now.job_logs, now.has_ended) != (self.job_logs, self.has_ended) or (has_trained and not was_running):
            raise JobMovedOnError(
                f"A job of {now.next_submission.run.path} has started, saved or ended since this submit looked at it. "
                "Nothing was changed. Submit again."
            )
