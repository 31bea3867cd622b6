"""The contract between the launcher and what it starts. The supervisor knows a trainer only through `Workload`.

A job imports this module and the implementations, so they need only the standard library.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from staffel.run import events
from staffel.run.directory import Attempt, Run, Submission


@dataclass(frozen=True)
class AttemptProgress:
    step: int  # The last step that the attempt finished, or else the run's last saved step.
    saved_step: int | None = None  # The newest checkpoint that it committed.
    is_rollback: bool = False  # Whether it ended in order to go back to a checkpoint, after a loss spike.


@dataclass(frozen=True)
class Ending:
    """Why the ranks ended of their own accord.

    finished: the last step is trained. stopped, yielded, paused, signalled: the ranks saved for `staffel stop`, for a
    changed submission, for the job's deadline, or after a TERM. rollback: they want to start again from a checkpoint.
    """

    kind: Literal["finished", "stopped", "rollback", "yielded", "paused", "signalled"]
    detail: str = ""


@dataclass(frozen=True)
class ReplicaLayout:
    """Which ranks work on the same samples, and so belong under one switch."""

    group_ranks: int = 1  # This many consecutive ranks form a group.
    stages: int = 1  # The ranks split into this many equal ranges, and a replica has one group in each.


class Workload(ABC):
    """One submission's trainer, as a job sees it. The methods with a body have defaults that suit a plain script."""

    def __init__(self, submission: Submission) -> None:
        self.submission = submission

    @property
    @abstractmethod
    def steps(self) -> int:
        """The step at which the run is finished."""

    @abstractmethod
    def progress(self, attempt: int | None) -> AttemptProgress:
        """Return how far this attempt got. None stands for a job that ended outside any attempt."""

    @abstractmethod
    def newest_checkpoint_step(self) -> int:
        """Return the step that a restart would resume from, or 0."""

    def last_step(self) -> int:
        """Return the step that the run finished last, in any attempt, or 0."""
        lines = self.submission.run.metric_history().recent()
        return lines[-1]["step"] if lines else 0

    def request_stop(self, attempt: Attempt, by_epoch_seconds: float) -> None:
        """Ask the ranks to have saved and exited by this time. A later call replaces the request."""
        # The ranks poll this file, as they do the run's stop file and the submission's yield file.
        attempt.set_deadline(by_epoch_seconds)

    def conclude(self, attempt: Attempt, failure_cause: str | None) -> str | None:
        """Record how the ranks ended, if they do not. Return why they should not have, if they all exited with 0."""
        return None

    def ending(self, attempt: Attempt) -> Ending | None:
        """Return why the attempt's ranks ended, or None if they failed or never said."""
        # Go by the events, not by exit statuses: a finished run may fail in its teardown, and
        # Slurm 22.05's srun exits with 0 when it could not even start the ranks.
        state = attempt.state()
        if state.has(events.Finished, events.Stopped):
            return Ending("finished" if state.has(events.Finished) else "stopped")
        if rollback := state.last(events.Rollback):
            return Ending("rollback", rollback.detail)
        if state.has(events.Yielded):
            return Ending("yielded")
        paused = state.last(events.Paused)
        return Ending("signalled" if paused.by_signal else "paused") if paused else None

    def checkpoint_mismatch(self) -> str | None:
        """Return why the newest checkpoint does not fit this submission, if it does not."""
        return None

    def take_over_branch_point(self, parent: Run, step: int) -> None:
        """Give a sweep's branch its parent's checkpoint and metrics before its first job. A repeat changes nothing."""
        return

    def keep_final_checkpoint(self) -> None:
        """Protect the last checkpoint of a run that has finished."""
        return

    def discard_unfinished_save(self, attempt: Attempt) -> None:
        """Delete what the attempt had written of a checkpoint, to make room on a full disk."""
        return

    def expected_save_seconds(self, *, measured: bool) -> float:
        """Return how long a save takes. With `measured`, the run's earlier save times may be read from disk."""
        return 0.0

    def self_test_tasks(self, attempt: Attempt) -> list[str]:
        """Return a STAFFEL_TASK value for each self-test launch that follows a finished attempt."""
        return []

    def files_to_probe(self) -> list[str]:
        """Return input files that every node must be able to read before the ranks start."""
        return []

    @property
    def stages_to_nodes(self) -> bool:
        """Whether the nodes copy the data to their own disks."""
        return False

    @property
    def saves_on_request(self) -> bool:
        return True

    @property
    def replica_layout(self) -> ReplicaLayout:
        return ReplicaLayout()

    @property
    def max_rollbacks(self) -> int:
        """How many rollbacks may come between two checkpoints."""
        return 0
