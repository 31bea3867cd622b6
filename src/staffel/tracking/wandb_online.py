"""Keeps one W&B run equal to a run's course. The server says how far it is, so a kill at any moment loses nothing."""

import dataclasses
import itertools
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from staffel.cluster.wandb_access import canonical_server
from staffel.errors import StorageError
from staffel.run.directory import Run, Submission
from staffel.run.events import Ended, Uploading
from staffel.run.files.json_files import read_json
from staffel.spec.schema.trainer import Spec
from staffel.system.atomic import write_json
from staffel.tracking.metric_history import Course, Mark, identity, settled_step
from staffel.tracking.wandb_session import Place, Session, WandbError

# The client holds in memory what the server has not taken yet. Only a session's end waits for that.
_SESSION_STEPS = 20_000
_REWIND_TRIES, _REWIND_PAUSE_SECONDS = 3, 5
_PASSING = re.compile(r"terminal state|deadline|timed?.?out|giving up|cancel|connection|EOF|error (5\d\d|40[18]|429)")


def uploads(run: Run, server: str | None = None) -> list[Uploading]:
    """Where the run was uploaded to, newest first. They are events, so that the archive has them too."""
    found = reversed(run.state().all(Uploading))
    return [upload for upload in found if not server or canonical_server(upload.server) == canonical_server(server)]


def newest_submission(run: Run) -> Submission:
    """A follower outlives changes to the spec."""
    return run.last_submission() or run.submission(1)


def has_failed(submission: Submission) -> bool:
    return any(ended.state == "failed" for ended in submission.state().all(Ended))


class WandbCopy:
    name = "wandb"
    title = "W&B"

    def __init__(self, course: Course, place: Place, warn: Callable[[str], None], *, live: bool) -> None:
        self._course, self._place, self._live = course, place, live
        self._run, self._identity = course.run, identity(course.run)
        self._session: Session | None = None
        self._copy_number, self._session_steps, self._step = 1, 0, 0
        self._mark = Mark()
        self._url: str | None = None
        self._warn = warn
        # Without the entity, since one that is left out has a name only once the server has answered.
        destination = zlib.crc32(f"{canonical_server(place.server)}/{place.project}".encode())
        self.lock = self._run.trackers / f"wandb-{destination:08x}.lock"
        self._marks_file = self.lock.with_suffix(".json")

    def update(self) -> None:
        course = self._course
        until = course.last_step if self._live else settled_step(course.stretches, self._run.state(), self._spec)
        session = self._agreeing_session()
        while session.last_step < until:
            self._note_mark()
            before = session.last_step
            for line in itertools.islice(course.lines(before, until), _SESSION_STEPS - self._session_steps):
                session.log(line)
                self._session_steps += 1
            if self._session_steps < _SESSION_STEPS:
                break
            self.close()
            if (session := self._agreeing_session()).last_step <= before:
                raise WandbError(f"The server took the steps after {before:,}, and does not show them yet.")
        if course.newest:
            session.show(course.newest)
        session.check()
        self._step = session.last_step

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.finish(has_failed=has_failed(newest_submission(self._run)))

    def abandon(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()

    def outcome(self) -> dict[str, Any]:
        waiting = max(0, self._course.last_step - self._step)
        return {"id": self._id, "url": self._url, "dir": None, "step": self._step, "waiting_steps": waiting}

    @property
    def _spec(self) -> Spec:
        return newest_submission(self._run).spec()

    @property
    def _id(self) -> str:
        return self._identity if self._copy_number == 1 else f"{self._identity}-{self._copy_number}"

    def _agreeing_session(self) -> Session:
        """Its history holds no step that the run has since given up."""
        session = self._session or self._resume()
        while (step := self._course.agrees_until(session.last_step, self._mark)) < session.last_step:
            self.close()
            session = self._rewound(step) or self._replacement(step)
        return session

    def _resume(self) -> Session:
        known = [upload for upload in uploads(self._run, self._place.server) if upload.project == self._place.project]
        if last := next((upload for upload in known if self._place.entity in (None, upload.entity)), None):
            # Whoever takes the run over has another default entity.
            self._place, self._copy_number = dataclasses.replace(self._place, entity=last.entity), last.copy
        return self._open()

    def _open(self, rewind_to: int | None = None) -> Session:
        self._session = session = Session(self._spec, self._place, self._id, rewind_to)
        self._place, self._url = dataclasses.replace(self._place, entity=session.entity), session.url
        # After a kill, the server's summary may be behind its history.
        self._mark, self._session_steps = session.mark.later(Mark(**self._marks().get(self._url, {}))), 0
        if self._url not in [upload.url for upload in uploads(self._run)[:1]]:
            self._run.record(Uploading(**dataclasses.asdict(self._place), copy=self._copy_number, url=session.url))
        return session

    def _rewound(self, step: int) -> Session | None:
        """None if the server does not rewind runs."""
        for tries_left in reversed(range(_REWIND_TRIES)):
            try:
                return self._open(rewind_to=step)
            except WandbError as error:
                # The server takes a moment to see that a session has ended.
                if tries_left and "terminal state" in str(error):
                    time.sleep(_REWIND_PAUSE_SECONDS)
                elif "failed to rewind" in str(error) and not _PASSING.search(str(error)):
                    break
                else:
                    raise
        return None

    def _replacement(self, step: int) -> Session:
        old = self._open()
        old.tag("superseded")
        self.close()
        self._copy_number += 1
        session = self._open()
        self._warn(
            f"The run went back to step {step:,}, and the server does not rewind runs. So {session.url} takes the "
            f"place of {old.url}, which is tagged `superseded`."
        )
        return session

    def _marks(self) -> dict[str | None, dict[str, Any]]:
        with suppress(FileNotFoundError, StorageError):
            return read_json(self._marks_file, dict)
        return {}

    def _note_mark(self) -> None:
        """Before the steps go out. All that the server has agrees with the course as it is now."""
        self._mark = self._mark.later(Mark.of(self._course.newest))
        write_json(self._marks_file, self._marks() | {self._url: dataclasses.asdict(self._mark)})
