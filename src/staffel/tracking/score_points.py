"""Turns a run's scores into the points of the trackers' charts."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass

from staffel.run.directory import Run
from staffel.run.scores import Score, read_scores, scores_path

PREFIX = "scores/"


@dataclass(frozen=True)
class Point:
    chart: str
    step: int
    value: float
    epoch_seconds: float | None

    @classmethod
    def of(cls, score: Score) -> "Point":
        """Return a score's point. Scores that cannot be compared, and those of averages, have charts of their own."""
        average = f", mean of {len(score.average)} checkpoints" if score.average else ""
        return cls(f"{PREFIX}{score.measure.label}{average}", score.step, float(score.value), score.time)

    @property
    def digest(self) -> str:
        """A short name for what the point shows. An evaluation that is repeated with the same result keeps it."""
        return hashlib.sha256(repr((self.chart, self.step, self.value)).encode()).hexdigest()[:16]


class ScorePoints:
    """Gives the points that count, by step. It reads the scores again only if they or the run's events have changed."""

    def __init__(self, run: Run) -> None:
        self._run, self._points, self._version = run, list[Point](), list[tuple[int, int]]()

    def current(self) -> list[Point]:
        version = []
        for path in (scores_path(self._run), self._run.events.path):
            with suppress(FileNotFoundError):
                version.append(((seen := path.stat()).st_size, seen.st_mtime_ns))
        if version != self._version:
            # A chart has one point at a step, also if two averages of equally many checkpoints end there.
            points = {(point.chart, point.step): point for point in map(Point.of, read_scores(self._run).entries)}
            self._points, self._version = list(points.values()), version
        return self._points
