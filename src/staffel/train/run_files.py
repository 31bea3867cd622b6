"""Reads and writes the run directory for rank 0 in a thread, so that no GPU waits for the shared file system."""

import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

from staffel.run.checkpoints.save_requests import SaveRequest, open_requests
from staffel.run.directory import Attempt

_POLL_SECONDS = 0.5
# If the file system stalls for this many steps, the training waits for it, and the watchdog sees a hang.
_MOST_WAITING_TASKS = 100


class Instructions(NamedTuple):
    """What users and the supervisor have asked of the ranks through the run directory."""

    stop: bool
    yields: bool  # A changed submission waits to take over.
    deadline_epoch_seconds: float
    saves: list[SaveRequest]

    @classmethod
    def read(cls, attempt: Attempt) -> "Instructions":
        run = attempt.run
        return cls(run.stop_file.exists(), attempt.yield_file.exists(), attempt.deadline(), open_requests(run))


class RunFiles:
    """Runs tasks in the order given, so a checkpoint is never committed before the metrics of its steps are written.

    The thread rereads the instructions after each task, and twice a second. After an error it runs nothing more, and
    the training thread gets that error from its next call of `instructions` or `wait`.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._instructions = Instructions.read(attempt)
        self._tasks: queue.Queue[tuple[Callable[[], object], threading.Event]] = queue.Queue(_MOST_WAITING_TASKS)
        self._error: BaseException | None = None
        threading.Thread(target=self._serve, name="run-files", daemon=True).start()

    def submit(self, task: Callable[[], object]) -> threading.Event:
        """Queue a task, and return an event that is set once it has run and the instructions have been read again."""
        self._tasks.put((task, done := threading.Event()))
        return done

    def instructions(self) -> Instructions:
        """Return the instructions as they were last read."""
        if self._error:
            raise self._error
        return self._instructions

    def wait(self, seconds: float | None = None) -> None:
        """Wait for all queued tasks, for at most `seconds`. Raise the error of a task that has failed."""
        self.submit(lambda: None).wait(seconds)
        if self._error:
            raise self._error

    def _serve(self) -> None:
        while True:
            try:
                task, done = self._tasks.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                task, done = lambda: None, threading.Event()
            try:
                if not self._error:
                    task()
                    self._instructions = Instructions.read(self._attempt)
            except BaseException as error:
                self._error = error
            done.set()
