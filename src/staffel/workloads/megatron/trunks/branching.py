"""Tells when a branch can start, and prepares its start. A job calls this, so it reads no trainer's spec."""

import subprocess
import sys
from pathlib import Path

import staffel
from staffel.errors import StorageError
from staffel.run import events
from staffel.run.checkpoints import committed, rollbacks
from staffel.run.directory import Run, Submission
from staffel.run.state import RunState

_PROGRAM = "staffel.workloads.megatron.trunks.parent_checkpoint"


def has_finished(run: Run) -> bool:
    """Whether the run's last submission has no step left. Slurm is not asked."""
    last = run.last_submission()
    state = last.state() if last else RunState()
    return state.has(events.Finished) or any(end.state == "finished" for end in state.all(events.Ended))


def is_ready(parent: Run, step: int) -> bool:
    """Whether a branch can start: its parent has saved the step, or never will, being past it, finished or gone."""
    if not parent.exists() or has_finished(parent):
        return True
    skipped = rollbacks.skipped_ranges(parent)
    later = (path for path in committed.all_directories(parent) if (committed.parse_step(path) or 0) >= step)
    return any(not rollbacks.is_rolled_back(found, skipped) for found in committed.own_checkpoints(parent, later))


def take_over(branch: Submission, parent: Run, step: int) -> None:
    """Give a branch its parent's checkpoint and metrics before its first job. A second call changes nothing."""
    command = [sys.executable, "-B", "-S", "-m", _PROGRAM, str(branch.path.absolute()), str(parent.path.absolute())]
    code = Path(staffel.__file__).parents[1]
    done = subprocess.run([*command, str(step)], cwd=code, capture_output=True, text=True, errors="replace")
    if done.returncode:
        reason = "".join(done.stderr.strip().splitlines()[-1:]) or f"The copy ended with status {done.returncode}."
        raise StorageError(f"{branch.run.path.name} could not take over step {step:,} of {parent.path.name}. {reason}")
