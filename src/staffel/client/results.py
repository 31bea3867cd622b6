"""What `Run`'s methods return, and the errors that only they raise."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from staffel.errors import StaffelError
from staffel.report.status.run_status import Status

if TYPE_CHECKING:
    from staffel.client.run import Run


@dataclass(frozen=True)
class DryRun:
    """What a submit would do. Placeholders stand in for the secrets."""

    run_dir: str
    spec: dict[str, Any]
    script: str
    pinning: list[dict[str, Any]]
    sizes: list[dict[str, Any]]  # The node counts on which the run may train.
    sizes_left_out: list[dict[str, Any]]
    warnings: list[str]
    summary: list[str]  # The lines that `submit` shows before the job queues.


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint in the run directory."""

    step: int
    path: Path
    permanent: bool
    has_optimizer: bool  # Without its optimizer state, a checkpoint can be exported but not resumed.


class _WaitError(StaffelError):
    def __init__(self, message: str, run: "Run", status: Status) -> None:
        # With all arguments in `args`, the error can be pickled, as a process pool does.
        super().__init__(message, run, status)
        self.run, self.status = run, status

    def __str__(self) -> str:
        return str(self.args[0])


class RunFailedError(_WaitError):
    """The awaited `run` has failed, or was cancelled or cut off. `status` has the cause."""


class WaitTimeoutError(_WaitError):
    """The awaited `run` has not ended in time, and goes on. `status` says how far it is."""
