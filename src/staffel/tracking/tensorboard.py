"""Writes a run's metrics for TensorBoard: one event file for each attempt, cut where the next attempt took over.

The scores lie in a directory of their own, since TensorBoard does not go back to a file once it has read a newer one.
"""

import itertools
import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from staffel.run.directory import Submission
from staffel.run.metrics import Stretch
from staffel.system import permissions
from staffel.system.permissions import Readers
from staffel.tracking import tensorboard_format
from staffel.tracking.score_points import Point
from staffel.tracking.tracker import Tracker, scalars

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d+\.attempt-\d+\.from-(?P<first_step>\d+)")
_SCORES_FILE = "events.out.tfevents.{:010}.scores"


class TensorBoardTracker(Tracker):
    name, title = "tensorboard", "TensorBoard"

    def __init__(self, submission: Submission, log_directory: str) -> None:
        super().__init__(submission.run)
        self._directory = Path(log_directory).absolute() / f"{submission.launch_spec().name}-{self._run_id}"
        if permissions.belongs_to_a_colleague(self._directory):
            self._directory = permissions.per_user_directory(self._directory)
        self.lock_file = self._directory / ".lock"
        self._file_ends: dict[Path, tuple[int, int]] = {}  # Each file's last step, and its size in bytes.
        self._written_points: list[Point] | None = None

    def summary(self) -> dict[str, Any]:
        return {"dir": str(self._directory), "step": self._history.last_step}

    def release(self) -> None:
        self._file_ends.clear()
        self._written_points = None
        super().release()

    def _update(self, *, is_last: bool) -> None:
        permissions.make_directory(self._directory)
        sources = [path for path in (self._run.path, self._run.metrics.path) if path.exists()]
        readers = Readers.allowed_by(sources, self._directory)
        permissions.restrict(self._directory, readers)
        files = {self._event_file(stretch): stretch for stretch in self._history.stretches}
        self._empty_all_but(files)
        for path, stretch in files.items():
            if self._file_ends.get(path, (0, 0))[0] != stretch.last:
                self._write(path, stretch, readers)
        if (points := self._scores.current()) != self._written_points:
            self._write_scores(points, readers)
            self._written_points = points

    def _write_scores(self, points: list[Point], readers: Readers) -> None:
        """Add to the scores' file, or else start a new one. TensorBoard drops points that come before a lower step."""
        directory = self._directory / "scores"
        if not points and not directory.exists():
            return
        permissions.make_directory(directory, readers)
        began_epoch_seconds = self._history.stretches[0].began_epoch_seconds if self._history.stretches else 0.0
        content = tensorboard_format.file_header(began_epoch_seconds, 0) + b"".join(
            tensorboard_format.step_event(
                point.epoch_seconds or began_epoch_seconds, point.step, {point.chart: point.value}
            )
            for point in points
        )
        paths = sorted(directory.glob("events.out.tfevents.[0-9]*.scores"))
        if not paths or not content.startswith(paths[-1].read_bytes()):
            number = int(paths[-1].name.split(".")[3]) + 1 if paths else 1
            paths.append(directory / _SCORES_FILE.format(number))
            os.close(permissions.create(paths[-1], readers))
        with paths[-1].open("ab") as file:
            file.write(content[file.tell() :])
        for path in paths[:-1]:
            if path.stat().st_size:
                os.truncate(path, 0)

    def _event_file(self, stretch: Stretch) -> Path:
        # TensorBoard reads the files in the order of their names.
        order = f"{int(stretch.began_epoch_seconds):010}.attempt-{stretch.attempt:05}.from-{stretch.first:09}"
        return self._directory / f"events.out.tfevents.{order}"

    def _empty_all_but(self, files: Collection[Path]) -> None:
        """Empty the files of abandoned steps. They are not deleted, since a running TensorBoard would stop reading."""
        # Steps before `first_step` were purged from metrics.jsonl, and their files stay.
        first_step = min((stretch.first for stretch in self._history.stretches), default=math.inf)
        for path in set(self._directory.iterdir()).difference(files):
            match = _EVENT_FILE.fullmatch(path.name)
            if match and int(match["first_step"]) >= first_step and path.stat().st_size:
                os.truncate(path, 0)

    def _write(self, path: Path, stretch: Stretch, readers: Readers) -> None:
        step, size = self._valid_end(path, stretch.last)
        if not size or step < stretch.last or size < path.stat().st_size:
            os.close(permissions.create(path, readers))
            with path.open("ab") as file:
                file.truncate(size)
                if not size:
                    file.write(tensorboard_format.file_header(stretch.began_epoch_seconds, stretch.first))
                for line in self._lines(max(step, stretch.first - 1), stretch.last):
                    file.write(tensorboard_format.step_event(line.get("time", 0.0), line["step"], scalars(line)))
        self._file_ends[path] = stretch.last, path.stat().st_size

    def _valid_end(self, path: Path, last_step: int) -> tuple[int, int]:
        """Return the step and the size in bytes up to which the file can be kept."""
        if not path.exists():
            return 0, 0
        known = self._file_ends.get(path)
        if known and known[0] <= last_step and known[1] == path.stat().st_size:
            return known
        with path.open("rb") as file:
            ends = itertools.takewhile(lambda end: end[0] <= last_step, tensorboard_format.step_event_ends(file))
            return max(ends, default=(0, 0))
