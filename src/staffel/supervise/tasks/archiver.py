"""A job's dealings with the archive. They run in threads, since its troubles and hangs must never end a run."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from staffel.errors import StaffelError, explained
from staffel.run.checkpoints import committed
from staffel.run.directory import Attempt, Submission
from staffel.spec.notation import parse_seconds
from staffel.storage.archive import Archive, Pace
from staffel.storage.copier import Report
from staffel.supervise.job.deadline import Deadline
from staffel.supervise.tasks.background import step_back

_LOOK_SECONDS = 5
_RETRY_SECONDS = 300
_LAST_WORDS_SECONDS = 30


class Archiver:
    def __init__(self, submission: Submission, archive: Archive, deadline: Deadline) -> None:
        self._submission, self._archive, self._deadline, self._spec = submission, archive, deadline, submission.spec()
        self._is_ending = threading.Event()
        self._keeper: threading.Thread | None = None
        self._moved = time.monotonic()
        self._done_bytes = 0
        self._has_failed = False

    def start(self) -> None:
        self._keeper = self._keeper or self._in_background(self._keep)

    def restore(self, attempt: Attempt) -> None:
        """Where the run has lost a checkpoint that it had archived."""
        own = max(committed.whole_steps(attempt.run), default=0)
        if next(committed.archived_steps(attempt.run.events.read(), self._archive.path), 0) > own:
            self._await(self._in_background(partial(self._restore, attempt)))

    def stop(self) -> None:
        """A copy that is under way goes on, for as long as this process lives."""
        self._is_ending.set()

    def finish(self) -> None:
        """The run's last checkpoint has no successor to copy it."""
        self._is_ending.set()
        self.start()
        if self._keeper and not self._await(self._keeper):
            self._submission.warn("The job could not wait for the archive's last copy. `staffel sync` finishes it.")

    def note_end(self) -> None:
        """So that the archive also says how the run ended."""
        if self._keeper and not self._keeper.is_alive() and not self._has_failed:
            self._in_background(self._update).join(_LAST_WORDS_SECONDS)

    def _in_background(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            if not self._spec.site.hides(self._archive.path):
                work()

        (thread := threading.Thread(target=run, name="archiver", daemon=True)).start()
        return thread

    def _await(self, thread: threading.Thread) -> bool:
        """For as long as the copy moves. Its checksums are taken in silence, so the patience is wide."""
        self._moved, patience_seconds = time.monotonic(), parse_seconds(self._spec.job.start_timeout) / 3
        while thread.is_alive() and time.monotonic() - self._moved < patience_seconds and self._deadline.leaves(0):
            thread.join(1)
        return not thread.is_alive()

    def _keep(self) -> None:
        step_back()
        pace = Pace(self._archive, self._submission.run, parse_seconds(self._spec.checkpoint.archive_every))
        while not self._is_ending.is_set():
            self._try(pace.update_if_due)
            self._is_ending.wait(_RETRY_SECONDS if self._has_failed else _LOOK_SECONDS)
        self._update()

    def _restore(self, attempt: Attempt) -> None:
        def report(done_bytes: int, total_bytes: int) -> None:
            if any(event["event"] == "launched" for event in attempt.events()):
                raise StaffelError("It took too long, and the ranks have started without it.")
            self._note_progress(done_bytes, total_bytes)

        try:
            if step := self._archive.restore(attempt.run, None, report, attempt.warn):
                attempt.warn(f"Step {step:,} was lost or damaged, and was brought back from the archive.")
        except (StaffelError, OSError) as error:
            attempt.warn(f"A lost checkpoint could not be brought back from the archive. {explained(error)}")

    def _update(self) -> None:
        self._try(partial(self._archive.update, self._submission.run))

    def _try(self, update: Callable[[Report], object]) -> None:
        try:
            update(self._note_progress)
        except (StaffelError, OSError) as error:
            if not self._has_failed:
                with suppress(OSError):
                    self._submission.warn(f"The archive is not up to date. {explained(error)}")
            self._has_failed = True
        else:
            self._has_failed = False

    def _note_progress(self, done_bytes: int, _total_bytes: int) -> None:
        if done_bytes != self._done_bytes:
            self._done_bytes, self._moved = done_bytes, time.monotonic()
