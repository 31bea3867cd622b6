"""Records and applies rollbacks. A single event commits a rollback, so a kill cannot leave it half done."""

from staffel.run.checkpoints import committed
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.directory import Attempt, Run
from staffel.run.events import Rollback, SetAside


def record(attempt: Attempt, step: int, reason: str, first_sample: int, end_sample: int) -> None:
    """Record a rollback that skips these samples, except any before the oldest resumable checkpoint."""
    kept = committed.resumable(attempt.run)
    first_sample = max(first_sample, _samples(kept[-1]) if kept else 0)
    to_step = next((checkpoint.step for checkpoint in kept if _samples(checkpoint) <= first_sample), 0)
    message = f"{reason} The run goes back to step {to_step}, and skips samples {first_sample} to {end_sample - 1}."
    attempt.record(Rollback(step=step, to_step=to_step, skipped=[first_sample, end_sample], detail=message))
    attempt.warn(message)


def skipped_ranges(run: Run) -> list[list[int]]:
    return [rollback.skipped for rollback in run.state().all(Rollback)]


def is_rolled_back(checkpoint: Checkpoint, ranges: list[list[int]]) -> bool:
    """Whether the checkpoint was trained on samples in one of the run's `skipped_ranges`."""
    return any(
        span[0] < _samples(checkpoint) and span not in checkpoint.manifest.position["skipped"] for span in ranges
    )


def set_aside_rolled_back(attempt: Attempt) -> None:
    """Set aside the checkpoints that were trained on samples which a rollback has skipped since."""
    ranges = skipped_ranges(attempt.run)
    for checkpoint in committed.resumable(attempt.run) if ranges else ():
        if is_rolled_back(checkpoint, ranges):
            attempt.check_lease()
            moved_to = committed.set_aside(attempt.run, checkpoint.path)
            attempt.record(SetAside(checkpoint=checkpoint.path.name, moved_to=str(moved_to)))


def _samples(checkpoint: Checkpoint) -> int:
    return checkpoint.manifest.position["samples"]
