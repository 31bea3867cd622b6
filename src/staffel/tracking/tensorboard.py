"""Keeps TensorBoard's files equal to a run's course: one file an attempt, cut where the next one took over."""

import itertools
import math
import os
import re
from pathlib import Path
from typing import Any

from staffel.run.metrics import Stretch
from staffel.system import permissions
from staffel.system.permissions import Readers
from staffel.tracking import tensorboard_format
from staffel.tracking.metric_history import Course, Mark, identity, scalars

_FILE = re.compile(r"events\.out\.tfevents\.\d+\.attempt-\d+\.from-(\d+)")


class TensorBoardCopy:
    name = "tensorboard"
    title = "TensorBoard"

    def __init__(self, course: Course, log_directory: Path, run_name: str) -> None:
        self._course = course
        self._directory = log_directory / f"{run_name}-{identity(course.run)}"
        if permissions.belongs_to_a_colleague(self._directory):
            self._directory = permissions.per_user_directory(self._directory)
        self.lock = self._directory / ".lock"
        self._ends: dict[Path, tuple[int, int]] = {}  # Each file's last step, and its size.
        self._readers = permissions.NOBODY

    def update(self) -> None:
        permissions.make_directory(self._directory)
        run = self._course.run
        self._readers = Readers.allowed_by([it for it in (run.path, run.metrics.path) if it.exists()], self._directory)
        permissions.restrict(self._directory, self._readers)
        wanted = {self._path(stretch): stretch for stretch in self._course.stretches}
        self._empty_all_but(wanted)
        for path, stretch in wanted.items():
            if self._ends.get(path, (0, 0))[0] != stretch.last:
                self._write(path, stretch)

    def close(self) -> None:
        self._ends.clear()

    def abandon(self) -> None:
        self.close()

    def outcome(self) -> dict[str, Any]:
        return {"dir": str(self._directory), "step": self._course.last_step}

    def _empty_all_but(self, wanted: dict[Path, Stretch]) -> None:
        """A reader that runs would stop for good at a deleted file. Steps before the course were purged, and stay."""
        first_step = min((stretch.first for stretch in wanted.values()), default=math.inf)
        for path in set(self._directory.iterdir()) - wanted.keys():
            if (ours := _FILE.fullmatch(path.name)) and int(ours[1]) >= first_step and path.stat().st_size:
                os.truncate(path, 0)

    def _path(self, stretch: Stretch) -> Path:
        """Readers take the files in the order of their names."""
        order = f"{int(stretch.began_epoch_seconds):010}.attempt-{stretch.attempt:05}.from-{stretch.first:09}"
        return self._directory / f"events.out.tfevents.{order}"

    def _write(self, path: Path, stretch: Stretch) -> None:
        step, size = self._kept(path, stretch.last)
        if not size or step < stretch.last or size < path.stat().st_size:
            os.close(permissions.create(path, self._readers))
            with path.open("ab") as file:
                file.truncate(size)
                if not size:
                    file.write(tensorboard_format.opening(stretch.began_epoch_seconds, stretch.first))
                for line in self._course.lines(max(step, stretch.first - 1), stretch.last):
                    file.write(tensorboard_format.step_event(Mark.of(line).epoch_seconds, line["step"], scalars(line)))
        self._ends[path] = stretch.last, path.stat().st_size

    def _kept(self, path: Path, last_step: int) -> tuple[int, int]:
        """The step and the size up to which the file is right."""
        if not path.exists():
            return 0, 0
        if (known := self._ends.get(path)) and known[0] <= last_step and known[1] == path.stat().st_size:
            return known
        with path.open("rb") as file:
            ends = itertools.takewhile(lambda end: end[0] <= last_step, tensorboard_format.whole_events(file))
            return max(ends, default=(0, 0))
