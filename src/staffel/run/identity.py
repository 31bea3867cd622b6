"""Defines the ids that distinguish two runs at the same path, and two submissions with the same number."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from staffel.run.events import Submitted
from staffel.run.files.json_files import known_fields
from staffel.run.state import RunState

# A job and all its processes get their `Claim` in this variable.
CLAIM_VARIABLE = "STAFFEL_SUBMISSION"


@dataclass(frozen=True)
class Identity:
    """A submission's `identity.json`. The `submitted` event repeats the content, in case that file is lost."""

    run_id: str  # It names the run's W&B run and TensorBoard directory.
    submission_id: str
    run_dir: str  # Where the run lay when it was submitted, and so where the submission's jobs look for it.
    epoch_seconds: float
    earlier_jobs: list[str] = field(default_factory=list)  # Slurm jobs of a deleted run at the same path.

    @classmethod
    def from_events(cls, state: RunState, number: int) -> "Identity | None":
        """Return the identity that the events give the submission of this number, if they still have it."""
        submits = [event for event in state.all(Submitted) if event.script]
        own = next((event for event in submits if event.submission == number), None)
        if own is None:
            return None
        if own.identity:
            return cls(**known_fields(cls, own.identity))
        # The first release stored no identity, and named its trackers by a digest of the run's first event.
        run_id, submission_id = (digest(f"{event.time} {event.script}") for event in (submits[0], own))
        return cls(run_id, submission_id, str(Path(str(own.script)).parent.parent.parent), own.time)


@dataclass(frozen=True)
class Claim:
    """The submission that a process expects in a run directory. If it is absent, the directory is another run's."""

    number: int
    submission_id: str

    @classmethod
    def of_this_job(cls) -> "Claim | None":
        """Return the claim in the environment, or None in a job that a user has queued with sbatch."""
        number, _, submission_id = os.environ.get(CLAIM_VARIABLE, "").partition(":")
        return cls(int(number), submission_id) if submission_id else None

    @property
    def variables(self) -> dict[str, str]:
        return {CLAIM_VARIABLE: f"{self.number}:{self.submission_id}"}


def new_id() -> str:
    return os.urandom(6).hex()


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
