"""Tells a tracker which of a run's steps are final, and how much of its copy of them is still right."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from staffel.errors import StorageError
from staffel.run import copies, events
from staffel.run.directory import Run
from staffel.run.metrics import MetricHistory, Stretch
from staffel.run.state import RunState
from staffel.spec.schema.trainer import Spec

Line = dict[str, Any]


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


class Course(MetricHistory):
    """A run's metric history, as a tracker follows it."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.metrics)
        self.run = run

    def agrees_until(self, step: int, mark: Mark) -> int:
        """Return the last step that is still right in a copy which ends at `step`, and was right at `mark`."""
        newer = (
            each.first - 1
            for each in self.stretches
            if each.attempt > mark.attempt or each.began_epoch_seconds > mark.epoch_seconds
        )
        return min(step, next(newer, step))


def settled_step(stretches: Sequence[Stretch], state: RunState, spec: Spec) -> int:
    """Return the step that neither a resume nor the next rollback goes behind."""
    saved: list[int] = []
    is_finished = False
    for event in state.events:
        if isinstance(event, events.Saved | events.Finished):
            # Over a network file system, the events may be ahead of the metrics, or behind them.
            if any(stretch.attempt == event.attempt and stretch.last >= event.step for stretch in stretches):
                saved.append(event.step)
                is_finished = is_finished or isinstance(event, events.Finished)
        elif isinstance(event, events.Submitted | events.Rollback):
            back_to, is_finished = event.to_step if isinstance(event, events.Rollback) else event.from_step, False
            saved = [step for step in saved if back_to is None or step <= back_to]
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
