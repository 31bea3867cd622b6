"""The way that a run took to where it is: `metrics.jsonl` without the steps that were replayed or given up."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from staffel.errors import StorageError
from staffel.run import copies
from staffel.run.directory import Run
from staffel.spec.schema.trainer import Spec

Line = dict[str, Any]
Events = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class Stretch:
    """The steps of one attempt that still count."""

    attempt: int
    began_epoch_seconds: float
    first: int
    last: int
    offset: int


@dataclass(frozen=True)
class Mark:
    """When a line was written. Attempts alone do not tell: their numbers come again after a return from the archive."""

    attempt: int = 0
    epoch_seconds: float = 0.0

    @classmethod
    def of(cls, line: Line) -> "Mark":
        return cls(line.get("attempt", 0), line.get("time", 0.0))

    def later(self, other: "Mark") -> "Mark":
        return Mark(max(self.attempt, other.attempt), max(self.epoch_seconds, other.epoch_seconds))


class Course:
    """It keeps one entry an attempt, however many steps there are."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.stretches: list[Stretch] = []
        self.newest: Line = {}
        self._inode, self._offset = 0, 0
        self._bookmark: tuple[int, int, int] | None = None

    @property
    def last_step(self) -> int:
        return self.stretches[-1].last if self.stretches else 0

    def refresh(self) -> None:
        with suppress(FileNotFoundError), self.run.metrics.path.open("rb") as file:
            facts = os.fstat(file.fileno())
            if facts.st_ino != self._inode or facts.st_size < self._offset:
                self.stretches, self.newest, self._bookmark = [], {}, None
                self._inode, self._offset = facts.st_ino, 0
        for start, end, line in self.run.metrics.located(self._offset):
            self._add(line, start)
            self._offset = end

    def lines(self, after: int, until: int) -> Iterator[Line]:
        """Each step's final line, in order."""
        for stretch in self.stretches:
            if (last := min(stretch.last, until)) > after and last >= stretch.first:
                yield from self._lines_of(stretch, after, last)

    def agrees_until(self, step: int, mark: Mark) -> int:
        """How much still counts of a copy that ends at `step`, and was right at `mark`."""
        newer = (
            each.first - 1
            for each in self.stretches
            if each.attempt > mark.attempt or each.began_epoch_seconds > mark.epoch_seconds
        )
        return min(step, next(newer, step))

    def _add(self, line: Line, offset: int) -> None:
        step, mark, stretches = line["step"], Mark.of(line), self.stretches
        self.newest = line
        if stretches and stretches[-1].attempt == mark.attempt and step > stretches[-1].last:
            last = stretches[-1]
            stretches[-1] = Stretch(last.attempt, last.began_epoch_seconds, last.first, step, last.offset)
            return
        kept = [dataclasses.replace(each, last=min(each.last, step - 1)) for each in stretches if each.first < step]
        self.stretches = [*kept, Stretch(mark.attempt, mark.epoch_seconds, step, step, offset)]

    def _lines_of(self, stretch: Stretch, after: int, last: int) -> Iterator[Line]:
        """The bookmark spares a follower from reading the attempt again at each look."""
        begin, step, offset = self._bookmark or (-1, 0, 0)
        step, offset = (step, offset) if begin == stretch.offset and step <= after else (0, stretch.offset)
        for _, end, line in self.run.metrics.located(offset):
            if not step < line["step"] <= last or Mark.of(line).attempt != stretch.attempt:
                return
            step, self._bookmark = line["step"], (stretch.offset, line["step"], end)
            if step > after:
                yield line


def settled_step(stretches: Sequence[Stretch], events: Events, spec: Spec) -> int:
    """No resume goes behind this step, nor the next rollback."""
    saved: list[int] = []
    is_finished = False
    for event in events:
        kind, step, attempt = event["event"], event.get("step", 0), event.get("attempt")
        # Over a network file system, the events may be ahead of the metrics, or behind them.
        if kind in ("saved", "finished") and any(it.attempt == attempt and it.last >= step for it in stretches):
            saved.append(step)
            is_finished = is_finished or kind == "finished"
        elif kind in ("submitted", "rollback"):
            back_to, is_finished = event.get("to_step", event.get("from_step")), False
            saved = [each for each in saved if back_to is None or each <= back_to]
    reach = spec.spikes.skip_steps - 1 if spec.spikes.rollback and not is_finished else 0
    return max((step for step in saved if step <= max(saved) - reach), default=0)


def identity(run: Run) -> str:
    """Return the id by which the trackers know the run."""
    if (found := copies.run_id(run)) is None:
        raise StorageError(f"{run.events.path} has lost its beginning. `submit` brings it back from an archive.")
    return found


def scalars(line: Line) -> dict[str, float]:
    """A line's numbers, by the names of their charts."""
    by_set = {f"validation_loss/{name}": loss for name, loss in (line.get("validation_losses") or {}).items()}
    return {
        name: +value
        for name, value in (line | by_set).items()
        if isinstance(value, int | float) and name not in ("step", "time")
    }
