"""Finds the checkpoints that a run has yet to export, and exports one. The run's events are the only record."""

import os
import subprocess
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from staffel.run.checkpoints import committed
from staffel.run.checkpoints.pending_work import PendingWork, saved_weights
from staffel.run.directory import Submission
from staffel.run.events import AfterExport, Exported, ExportStarted
from staffel.system import permissions
from staffel.system.locks import Locks
from staffel.workloads.registry import workload_for


@dataclass(frozen=True)
class PendingExport(PendingWork):
    kind = "export"

    @property
    def target(self) -> Path:
        return self.submission.run.exports / committed.checkpoint_path(self.submission.run, self.step).name


def pending_exports(submission: Submission) -> list[PendingExport]:
    """Return the checkpoints that should be exported and are not yet, oldest first."""
    state, last_step, found = submission.run.state(), workload_for(submission).steps, []
    started, exported = ({(event.step, event.loss) for event in state.all(kind)} for kind in (ExportStarted, Exported))
    for step, loss, is_permanent, _ in saved_weights(submission.run):
        due = PendingExport(submission, step, loss)
        is_wanted = is_permanent or step == last_step or (step, loss) in started or due.is_held
        if is_wanted and due not in found and (step, loss) not in exported:
            found.append(due)
    return found


def run_export(due: PendingExport, convert: Callable[[], bool]) -> bool:
    """Export and run `checkpoint.after_export`, unless another process has the export. Return False on a failure."""
    run = due.submission.run
    with closing(Locks(run.exports / ".lock")) as locks:
        if not locks.take(str(due.step)) or run.state().about_weights(Exported, due.step, due.loss):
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
