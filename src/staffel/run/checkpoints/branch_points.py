"""Tells when a run of a sweep can branch from the run whose first steps it shares."""

from staffel.run import events
from staffel.run.checkpoints import committed, rollbacks
from staffel.run.directory import Run
from staffel.run.state import RunState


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
