"""Which checkpoints a run owes an export, and the work for one of them. The run's events are the only record."""

import os
import subprocess
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.data.locks import Locks
from staffel.run import checkpoints
from staffel.run.checkpoints import Checkpoint
from staffel.run.directory import Submission


@dataclass(frozen=True)
class Due:
    submission: Submission
    step: int
    loss: float | None  # Tells these weights from others of that step, after a run has gone back.

    @classmethod
    def of(cls, submission: Submission, checkpoint: Checkpoint) -> "Due":
        return cls(submission, checkpoint.step, next(reversed(checkpoint.manifest.recent_losses), None))

    @property
    def target(self) -> Path:
        return self.submission.run.exports / checkpoints.path_of(self.submission.run, self.step).name

    def among(self, events: Sequence[dict[str, Any]], name: str) -> list[dict[str, Any]]:
        return [it for it in events if it["event"] == name and (it["step"], it["loss"]) == (self.step, self.loss)]

    def record(self, event: str, **fields: Any) -> None:
        self.submission.record(event, step=self.step, loss=self.loss, **fields)

    def hold(self, *, is_held: bool) -> None:
        """The last checkpoint is not permanent, and a lengthened run would prune it."""
        checkpoints.hold(self.submission.run, f"export-{self.step}", self.step if is_held else None)


def outstanding(submission: Submission) -> list[Due]:
    """Oldest first."""
    events, last_step = submission.run.events.read(), submission.spec().train.steps
    found = {
        due: None
        for checkpoint in reversed(checkpoints.with_weights(submission.run))
        if not (due := Due.of(submission, checkpoint)).among(events, "exported")
        and (checkpoint.manifest.permanent or checkpoint.step == last_step or due.among(events, "export_started"))
    }
    return list(found)


def carry_out(due: Due, convert: Callable[[], bool]) -> bool:
    """Exports, and runs `checkpoint.after_export`, unless another process does or did. False if either fails."""
    run = due.submission.run
    with closing(Locks(run.exports / ".lock")) as locks:
        if not locks.take(str(due.step)) or due.among(run.events.read(), "exported"):
            return True
        if not convert():
            return False
        due.record("exported", path=str(due.target))
        due.hold(is_held=False)
    if not (command := due.submission.spec().checkpoint.after_export):
        return True
    facts = {"STAFFEL_EXPORT": str(due.target), "STAFFEL_STEP": str(due.step), "STAFFEL_RUN": str(run.path)}
    # Its output must not get into what `--json` prints.
    status = subprocess.call(["bash", "-c", command], env=os.environ | facts, cwd=run.path, stdout=2)
    due.record("after_export", status=status)
    if status:
        due.submission.warn(f"checkpoint.after_export ended with status {status} for step {due.step}.")
    return not status
