"""Keeps the run's archive up to date, beside the training. Its troubles are warnings, and never end a run."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from staffel.data.archive import Archive, Pace
from staffel.data.copier import Report
from staffel.errors import StaffelError, explained
from staffel.run.directory import Submission
from staffel.spec.notation import parse_seconds
from staffel.supervise.deadline import Deadline

_LOOK_SECONDS = 5
_RETRY_SECONDS = 300
_LOWEST_PRIORITY = 19


class Archiver:
    def __init__(self, submission: Submission, archive: Archive) -> None:
        self._submission, self._archive, self._spec = submission, archive, submission.spec()
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="archiver", daemon=True)
        self._moved = time.monotonic()
        self._done_bytes = 0
        self._has_failed = False

    def start(self) -> None:
        self._thread.start()

    def finish(self, deadline: Deadline) -> None:
        """The run's last checkpoint has no successor to copy it. The job waits for as long as the copy moves."""
        self._is_ending.set()
        self._moved, patience_seconds = time.monotonic(), parse_seconds(self._spec.job.start_timeout) / 3
        while self._thread.is_alive() and time.monotonic() - self._moved < patience_seconds and deadline.leaves(0):
            self._thread.join(1)
        if self._thread.is_alive():
            self._submission.warn("The job could not wait for the archive's last copy. `staffel sync` finishes it.")

    def note_end(self) -> None:
        """So that the archive also says how the run ended."""
        if self._thread.ident and not self._thread.is_alive() and not self._has_failed:
            self._update()

    def _keep(self) -> None:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        pace = Pace(self._archive, self._submission.run, parse_seconds(self._spec.checkpoint.archive_every))
        while not self._is_ending.is_set():
            self._try(pace.update_if_due)
            self._is_ending.wait(_RETRY_SECONDS if self._has_failed else _LOOK_SECONDS)
        self._update()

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
