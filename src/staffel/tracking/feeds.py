"""Decides where a run's metrics go, and keeps those copies up to date, one process at a time."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from staffel.cluster import wandb_access
from staffel.errors import StaffelError, explained
from staffel.run.directory import Submission
from staffel.spec.schema.trainer import Spec
from staffel.system.locks import Locks
from staffel.tracking.metric_history import Course
from staffel.tracking.tensorboard import TensorBoardCopy
from staffel.tracking.wandb_offline import OfflineCopy
from staffel.tracking.wandb_online import WandbCopy, uploads
from staffel.tracking.wandb_session import Place

_DEFAULT_PROJECT = "staffel"
_LOOK_SECONDS = 5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 30, 900


class Copy(Protocol):
    name: str
    title: str
    lock: Path  # One for each destination.

    def update(self) -> None: ...
    def close(self) -> None: ...
    def abandon(self) -> None: ...
    def outcome(self) -> dict[str, Any]: ...


class Feed:
    """The lock is given up after a failure, so that a job without a connection leaves the work to a login node."""

    def __init__(self, course: Course, copy: Copy) -> None:
        self.copy, self._course = copy, course
        self.is_failing = self.is_busy = False
        self._locks: Locks | None = None
        self._next_look, self._retry_seconds = -math.inf, _FIRST_RETRY_SECONDS

    def look(self, warn: Callable[[str], None]) -> None:
        """For a follower's loop. It warns once for each outage."""
        if time.monotonic() < self._next_look:
            return
        try:
            self._work(self.copy.update)
        except StaffelError as error:
            if not self.is_failing:
                warn(str(error))
            self._next_look, self.is_failing = time.monotonic() + self._retry_seconds, True
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        else:
            self._next_look, self.is_failing = time.monotonic() + _LOOK_SECONDS, False
            self._retry_seconds = _FIRST_RETRY_SECONDS

    def finish(self) -> bool:
        """False if another process is at it."""
        is_done = self._work(self.copy.update, self.copy.close)
        self._let_go()
        return is_done

    def _work(self, *tasks: Callable[[], None]) -> bool:
        self._course.run.check_claim()
        try:
            self._locks = self._locks or Locks(self.copy.lock)
            self.is_busy = not self._locks.take()
            if self.is_busy:
                return False
            self._course.refresh()
            for task in tasks:
                task()
        except BaseException as error:
            self.copy.abandon()
            self._let_go()
            if isinstance(error, StaffelError | OSError):
                raise StaffelError(f"{self.copy.title} is not up to date. {explained(error)}") from None
            raise
        return True

    def _let_go(self) -> None:
        if self._locks:
            self._locks.close()
        self._locks = None


def is_wandb_disabled(spec: Spec) -> bool:
    return "disabled" in (os.environ.get("WANDB_MODE"), wandb_access.setting(spec, "WANDB_MODE"))


def wandb_place(submission: Submission, project: str | None = None, entity: str | None = None) -> Place | None:
    """An earlier upload beats the shell's variables, which may be a colleague's, or meant for other work."""
    spec, mode = submission.spec(), os.environ.get("WANDB_MODE")
    server, is_offline = wandb_access.server(spec), wandb_access.is_offline(mode)
    known = uploads(submission.run, server)
    project = project or spec.wandb.project or (known[0].project if known else None)
    project = project or wandb_access.setting(spec, "WANDB_PROJECT")
    # Nothing goes to the public server unasked.
    project = project or (_DEFAULT_PROJECT if is_offline or wandb_access.setting(spec, "WANDB_BASE_URL") else None)
    if not project or is_wandb_disabled(spec):
        return None
    entity = entity or spec.wandb.entity or next((upload.entity for upload in known if upload.project == project), None)
    return Place(None if is_offline else server, entity or wandb_access.setting(spec, "WANDB_ENTITY"), project)


def wandb_feed(submission: Submission, place: Place, warn: Callable[[str], None], *, live: bool = False) -> Feed:
    course = Course(submission.run)
    if not place.server:
        return Feed(course, OfflineCopy(course, place))
    return Feed(course, WandbCopy(course, place, warn, live=live or submission.spec().wandb.live))


def tensorboard_feed(submission: Submission, directory: str) -> Feed:
    course = Course(submission.run)
    return Feed(course, TensorBoardCopy(course, Path(directory).absolute(), submission.spec().name))
