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

    A copy's id is derived from the original's id and the copy's path, so it is known before a submit stores it.
    """
    if (own := run.identity()) is None:
        return None
    candidate = own.run_id
    while next(_other_holders(run, own, candidate), None):
        candidate = digest(f"{candidate} {run.path}")
    return candidate


def find_original(run: Run) -> Path | None:
    """Return the directory of the run that this run was copied from, as long as both still store the same id."""
    return next(_other_holders(run, own, own.run_id), None) if (own := run.identity()) else None


def has_moved(submission: Submission) -> bool:
    """Whether the submission was made at another path, so that its jobs do not find this directory."""
    identity = submission.identity()
    return identity is not None and not _is_same_place(identity.run_dir, submission.run)


def is_copy(submission: Submission) -> bool:
    """Whether the submission is a copy whose original still exists. Its jobs then belong to the original."""
    if (own := submission.identity()) is None or _is_same_place(own.run_dir, submission.run):
        return False
    try:
        return Run(Path(own.run_dir)).submission(submission.number).identity() == own
    except (OSError, StorageError):
        return True


def _other_holders(run: Run, own: Identity, wanted_id: str) -> Iterator[Path]:
    """Yield the other directories that own this run id. If two were submitted with it, the later submit owns it."""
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
