"""WANDB_MODE=offline: one whole offline run. Its segments would overwrite each other, so it is written anew."""

import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

from staffel.run.directory import Submission
from staffel.run.files.json_files import read_json
from staffel.system import permissions
from staffel.system.atomic import write_json
from staffel.system.permissions import Readers
from staffel.tracking.metric_history import Course, identity
from staffel.tracking.wandb_online import has_failed, newest_submission
from staffel.tracking.wandb_session import Place, Session


class OfflineCopy:
    name = "wandb"
    title = "W&B"

    def __init__(self, course: Course, place: Place) -> None:
        self._course, self._place, self._id = course, place, identity(course.run)
        named = os.environ.get("WANDB_DIR")
        self._parent = (Path(named).absolute() if named else course.run.trackers) / "wandb"
        self.lock = course.run.trackers / "wandb-offline.lock"

    def update(self) -> None:
        """Writing it all at each look would cost too much."""

    def close(self) -> None:
        course, submission = self._course, newest_submission(self._course.run)
        receipt = course.run.trackers / "wandb-offline.json"
        facts = [submission.number, has_failed(submission), dataclasses.asdict(self._place), str(self._parent)]
        facts.append([dataclasses.asdict(each) for each in course.stretches])
        if (
            self._written()
            and receipt.exists()
            and read_json(receipt, way_out="Remove it: the offline run is then written anew.") == facts
        ):
            return
        receipt.unlink(missing_ok=True)
        shutil.rmtree(drafts := self._parent / f".draft-{self._id}", ignore_errors=True)
        self._write(submission, drafts)
        for path in self._written():
            shutil.rmtree(path)
        (draft,) = drafts.iterdir()
        permissions.restrict(draft, Readers.allowed_by([course.run.events.path], self._parent))
        draft.rename(self._parent / draft.name)
        drafts.rmdir()
        write_json(receipt, facts)

    def abandon(self) -> None:
        """Nothing stays open."""

    def outcome(self) -> dict[str, Any]:
        place = {"id": self._id, "url": None, "dir": next(map(str, self._written()), None)}
        return {**place, "step": self._course.last_step, "waiting_steps": 0}

    def _write(self, submission: Submission, directory: Path) -> None:
        session = Session(submission.spec(), self._place, self._id)
        try:
            for line in self._course.lines(0, self._course.last_step):
                session.log(line)
        except BaseException:
            session.close()
            raise
        session.finish(has_failed=has_failed(submission), keep_in=directory)

    def _written(self) -> list[Path]:
        return list(self._parent.glob(f"offline-run-*-{self._id}"))
