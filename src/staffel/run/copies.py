"""Tells a run that was moved, which keeps its id, from a copy of a run, which gets an id of its own."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from staffel.errors import StorageError
from staffel.run import registry
from staffel.run.directory import Run, Submission
from staffel.run.identity import Identity, digest


def run_id(run: Run) -> str | None:
    """Return the run's id, or None if it has no submission.

    A copy's id follows from the original's and its own path, so it has one before its first submit stores that.
    """
    if (own := run.identity()) is None:
        return None
    candidate = own.run_id
    while next(_other_holders(run, own, candidate), None):
        candidate = digest(f"{candidate} {run.path}")
    return candidate


def find_original(run: Run) -> Path | None:
    """Return the directory of the run that this one is a copy of, while they still share an id."""
    return next(_other_holders(run, own, own.run_id), None) if (own := run.identity()) else None


def has_moved(submission: Submission) -> bool:
    """Whether the submission was made at another path, so that its jobs do not find this directory."""
    identity = submission.identity()
    return identity is not None and not _is_same_place(identity.run_dir, submission.run)


def is_copy(submission: Submission) -> bool:
    """Whether the submission also still lies where it was made. Its jobs then belong to that directory."""
    if (own := submission.identity()) is None or _is_same_place(own.run_dir, submission.run):
        return False
    try:
        return Run(Path(own.run_dir)).submission(submission.number).identity() == own
    except (OSError, StorageError):
        return True


def _other_holders(run: Run, own: Identity, wanted_id: str) -> Iterator[Path]:
    """Yield the other directories that have this id. Of two that were both submitted with it, the later keeps it."""
    was_submitted_here = wanted_id == own.run_id and _is_same_place(own.run_dir, run)
    for place in dict.fromkeys([own.run_dir, *registry.run_dirs_with_id(wanted_id)]):
        if _is_same_place(place, run):
            continue
        with suppress(OSError, StorageError):
            found = (other := Run(Path(place))).identity()
            if not found or found.run_id != wanted_id or not _is_same_place(found.run_dir, other):
                continue
            if not was_submitted_here or found.epoch_seconds > own.epoch_seconds:
                yield other.path


def _is_same_place(path: str, run: Run) -> bool:
    with suppress(OSError):
        return path == str(run.path) or run.path.samefile(path)
    return False
