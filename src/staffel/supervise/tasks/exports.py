"""Finds the checkpoints that a run has yet to export, and exports one. The run's events are the only record."""

import functools
import os
import subprocess
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from staffel.run.checkpoints import committed, manifest
from staffel.run.directory import Submission
from staffel.run.events import AfterExport, Exported, ExportStarted
from staffel.system import permissions
from staffel.system.locks import Locks
from staffel.workloads.registry import workload_for


@dataclass(frozen=True)
class PendingExport:
    submission: Submission
    step: int
    loss: float | None  # Tells these weights from others of that step, after a run has gone back.

    @property
    def target(self) -> Path:
        return self.submission.run.exports / committed.checkpoint_path(self.submission.run, self.step).name

    @property
    def is_held(self) -> bool:
        return committed.is_holding(self.submission.run, f"export-{self.step}")

    def set_held(self, *, is_held: bool) -> None:
        """Protect this export's checkpoint from deletion and from losing its optimizer state, or release it again."""
        committed.hold(self.submission.run, f"export-{self.step}", self.step if is_held else None)


def pending_exports(submission: Submission) -> list[PendingExport]:
    """Return the checkpoints that should be exported and are not yet, oldest first."""
    state, last_step, found = submission.run.state(), workload_for(submission).steps, []
    started, exported = ({(event.step, event.loss) for event in state.all(kind)} for kind in (ExportStarted, Exported))
    for step, loss, is_permanent in filter(None, map(_facts, reversed(committed.all_directories(submission.run)))):
        due = PendingExport(submission, step, loss)
        is_wanted = is_permanent or step == last_step or (step, loss) in started or due.is_held
        if is_wanted and due not in found and (step, loss) not in exported:
            found.append(due)
    return found


def _facts(directory: Path) -> tuple[int, float | None, bool] | None:
    """Return a checkpoint's step, loss and permanence, from a cache: a run may have thousands of large manifests."""
    try:
        seen = (directory / manifest.NAME).stat()
    except FileNotFoundError:
        return None
    return _read_facts(directory, (seen.st_ino, seen.st_mtime_ns))


@functools.cache
def _read_facts(directory: Path, _version: tuple[int, int]) -> tuple[int, float | None, bool] | None:
    found = manifest.Manifest.read(directory)
    return (found.step, next(reversed(found.recent_losses), None), found.permanent) if found else None


def run_export(due: PendingExport, convert: Callable[[], bool]) -> bool:
    """Export and run `checkpoint.after_export`, unless another process has the export. Return False on a failure."""
    run = due.submission.run
    with closing(Locks(run.exports / ".lock")) as locks:
        if not locks.take(str(due.step)) or run.state().exports(Exported, due.step, due.loss):
            return True
        if not convert():
            return False
        due.submission.record(Exported(step=due.step, loss=due.loss, path=str(due.target)))
        due.set_held(is_held=False)
    if not (command := due.submission.launch_spec().checkpoint.after_export):
        return True
    facts = {"STAFFEL_EXPORT": str(due.target), "STAFFEL_STEP": str(due.step), "STAFFEL_RUN": str(run.path)}
    # The command's output goes to stderr, so that it cannot get into what `--json` prints.
    status = subprocess.call(
        ["bash", "-c", command], env=os.environ | facts, cwd=run.path, stdout=2, umask=permissions.own_umask()
    )
    due.submission.record(AfterExport(step=due.step, loss=due.loss, status=status))
    if status:
        due.submission.warn(f"checkpoint.after_export ended with status {status} for step {due.step}.")
    return not status
