"""The base class of the trackers, which keep a copy of a run's metrics and scores, one process at a time."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from staffel.errors import StaffelError, StorageError, explained
from staffel.run import copies
from staffel.run.directory import Run
from staffel.run.events import Launched
from staffel.run.files.journal import Record
from staffel.system.locks import Locks
from staffel.tracking.score_points import ScorePoints

_POLL_SECONDS = 5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 30, 900


class Tracker(ABC):
    """One destination of a run's metrics.

    Its lock is released after a failure, so that a login node can take over from a job without network access.
    """

    name: str  # Its key in `staffel sync --json`.
    title: str
    lock_file: Path  # One for each destination.

    def __init__(self, run: Run) -> None:
        if (run_id := copies.run_id(run)) is None:
            raise StorageError(f"{run.events.path} has lost its beginning. `submit` brings it back from an archive.")
        self._run, self._run_id, self._history = run, run_id, run.metric_history()
        self._scores = ScorePoints(run)
        self.is_failing = False
        self.is_busy = False  # Whether another process has the lock.
        self._locks: Locks | None = None
        self._next_poll, self._retry_seconds = -math.inf, _FIRST_RETRY_SECONDS

    @abstractmethod
    def _update(self, *, is_last: bool) -> None:
        """Update the copy from `_history` and `_scores`. With `is_last`, return only once all of it has arrived."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Return where the copy is and how far it goes, for `staffel sync --json`."""

    def poll(self, warn: Callable[[str], None]) -> None:
        """Update the copy if that is due. Warn once for each outage, and retry at growing intervals."""
        if time.monotonic() < self._next_poll:
            return
        try:
            self._update_with_lock(is_last=False)
        except StaffelError as error:
            if not self.is_failing:
                warn(str(error))
            self._next_poll, self.is_failing = time.monotonic() + self._retry_seconds, True
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        else:
            self._next_poll, self.is_failing = time.monotonic() + _POLL_SECONDS, False
            self._retry_seconds = _FIRST_RETRY_SECONDS

    def finish(self) -> bool:
        """Update the copy for the last time. Return False if another process has the lock."""
        self._update_with_lock(is_last=True)
        self.release()
        return not self.is_busy

    def release(self) -> None:
        """Give up the lock. A subclass first drops whatever is valid only while it has the lock."""
        if self._locks:
            self._locks.close()
        self._locks = None

    def _lines(self, after: int, until: int) -> Iterator[Record]:
        """Yield the lines that count in this range of steps. A run that may be resized also gets `nodes` in each."""
        nodes: dict[int, int] | None = None
        for line in self._history.lines(after, until):
            nodes = self._nodes_by_attempt() if nodes is None else nodes
            yield {"nodes": nodes[line["attempt"]], **line} if line["attempt"] in nodes else line

    def _nodes_by_attempt(self) -> dict[int, int]:
        submission = self._run.last_submission()
        if not submission or not submission.launch_spec().job.min_nodes:
            return {}
        return {launch.attempt: len(launch.nodes) for launch in self._run.state().all(Launched)}

    def _update_with_lock(self, *, is_last: bool) -> None:
        self._run.check_claim()
        try:
            self._locks = self._locks or Locks(self.lock_file)
            self.is_busy = not self._locks.take()
            if not self.is_busy:
                self._history.refresh()
                self._update(is_last=is_last)
        except BaseException as error:
            self.release()
            if isinstance(error, StaffelError | OSError):
                raise StaffelError(f"{self.title} is not up to date. {explained(error)}") from None
            raise


def scalars(line: Record) -> dict[str, float]:
    """Return the numbers of a metrics line, by the names of their charts. A boolean becomes 0 or 1."""
    losses = line.get("validation_losses")
    by_dataset = {f"validation_loss/{name}": loss for name, loss in losses.items()} if isinstance(losses, dict) else {}
    return {
        name: +value
        for name, value in (line | by_dataset).items()
        if isinstance(value, int | float) and name not in ("step", "time")
    }
