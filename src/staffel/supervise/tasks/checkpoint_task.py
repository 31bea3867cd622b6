"""The life cycle that a job's background tasks share. No task may delay or end the training."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from typing import Generic, TypeVar

from staffel.cluster.scheduler.side_jobs import LOWEST_PRIORITY
from staffel.errors import StaffelError
from staffel.run.directory import Attempt, Submission
from staffel.supervise.job.outcome import Outcome

Work = TypeVar("Work")


class CheckpointTask(ABC, Generic[Work]):
    """Work that follows a run's checkpoints, in a thread of its own.

    Between `start` and `stop`, the thread polls `due`, and calls `run` for each piece of work. After `stop`
    it polls once more. An error only leads to `warn`, and a hang holds up nothing but this thread.
    """

    def __init__(self, submission: Submission) -> None:
        self._submission, self._spec = submission, submission.launch_spec()
        self._thread = threading.Thread(target=self._poll_until_stopped, name=type(self).__name__, daemon=True)
        self._is_stopping = threading.Event()
        self._has_failed = False  # Whether the last poll ended in an error.

    @property
    def poll_seconds(self) -> float:
        return 30

    @abstractmethod
    def due(self) -> Iterable[Work]:
        """Return the work that should start now."""

    @abstractmethod
    def run(self, work: Work) -> None:
        """Do one piece of work, or start a process or a side job for it."""

    @abstractmethod
    def warn(self, error: StaffelError | OSError) -> None:
        """Tell the user that `due` or `run` has failed, without repeating a warning."""

    @abstractmethod
    def finish(self) -> None:
        """Wait for what is under way, as the job exits. The ranks and the agents are gone by then."""

    def before_attempt(self, attempt: Attempt) -> None:
        """Prepare what the ranks need, before they start."""
        return

    def before_run_ends(self, outcome: Outcome) -> None:
        """Complete what must be done before the run is recorded as ended."""
        return

    def start(self) -> None:
        if not self._thread.ident:
            self._thread.start()

    def stop(self) -> None:
        self._is_stopping.set()

    def _poll_last_time(self, timeout_seconds: float) -> None:
        """Poll once more, and wait. A job that only ends the run polls too, as its predecessor may have died first."""
        if self._thread.ident or self._has_run_ended():
            self.stop()
            self.start()
            self._thread.join(timeout_seconds)

    def _has_run_ended(self) -> bool:
        with suppress(OSError):
            return self._submission.state().has_ended
        return False

    def _poll_until_stopped(self) -> None:
        while not self._is_stopping.is_set():
            self._poll()
            self._is_stopping.wait(self.poll_seconds)
        self._poll()

    def _poll(self) -> None:
        try:
            for work in self.due():
                self.run(work)
        except (StaffelError, OSError) as error:
            with suppress(OSError):
                self.warn(error)
            self._has_failed = True
        else:
            self._has_failed = False


def lower_priority() -> None:
    """Give the calling thread, and all that it starts, the lowest CPU priority. On Linux, other threads keep theirs."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, LOWEST_PRIORITY)
