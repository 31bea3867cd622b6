"""Describes the work that a side job has yet to do on a checkpoint, such as its export or its evaluation."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from staffel.run.checkpoints import committed, manifest
from staffel.run.directory import Run, Submission

TRIES = 3  # For each submission, since a new submit may have fixed what was wrong.


@dataclass(frozen=True)
class PendingWork:
    kind: ClassVar[str]  # Names the hold, and the side job.

    submission: Submission
    step: int
    loss: float | None  # Tells these weights from others of that step, after a run has gone back.

    @property
    def is_held(self) -> bool:
        return committed.is_holding(self.submission.run, f"{self.kind}-{self.step}")

    def set_held(self, *, is_held: bool) -> None:
        """Protect the checkpoint from deletion and from losing its optimizer state, or release it again."""
        committed.hold(self.submission.run, f"{self.kind}-{self.step}", self.step if is_held else None)


class SavedWeights(NamedTuple):
    step: int
    loss: float | None
    is_permanent: bool
    attempt: int

    @classmethod
    def of(cls, found: manifest.Manifest) -> "SavedWeights":
        return cls(found.step, next(reversed(found.recent_losses), None), found.permanent, found.attempt)


def saved_weights(run: Run) -> list[SavedWeights]:
    """Return the run's checkpoints, oldest first, from a cache: a run may have thousands of large manifests."""
    return list(filter(None, map(_facts, reversed(committed.all_directories(run)))))


def _facts(directory: Path) -> SavedWeights | None:
    try:
        seen = (directory / manifest.NAME).stat()
    except FileNotFoundError:
        return None
    return _read_facts(directory, (seen.st_ino, seen.st_mtime_ns))


@functools.cache
def _read_facts(directory: Path, _version: tuple[int, int]) -> SavedWeights | None:
    found = manifest.Manifest.read(directory)
    return SavedWeights.of(found) if found else None
