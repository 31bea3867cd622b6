"""Where a run stands."""

from dataclasses import dataclass, field
from typing import Any

from staffel.errors import StorageError
from staffel.report.standing import standing
from staffel.run import checkpoints
from staffel.run.directory import Attempt, Run
from staffel.supervise import history


@dataclass(frozen=True)
class Status:
    name: str
    run_dir: str
    state: str
    cause: str | None = None
    detail: str | None = None
    job_id: str | None = None
    step: int = 0
    steps: int = 0
    attempt: int = 0
    checkpoint_step: int | None = None
    loss: float | None = None
    validation_loss: float | None = None
    ranks: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    last_setback: dict[str, Any] | None = None
    archive_step: int | None = None


def status_of(run: Run) -> Status:
    submission = run.last_submission()
    if submission is None:
        return Status(run.path.name, str(run.path), "unknown", detail="It was never submitted.")
    now, spec, events = standing(submission), submission.spec(), submission.events()
    attempt, own_attempts = run.last_attempt(), {event.get("attempt") for event in events}
    checkpoint_step, faults = _checkpoint(run)
    metrics, whole = run.metrics.recent(), run.events.read()
    # Until this submission has trained, the steps after its checkpoint are ones that it will do again.
    step = metrics[-1]["step"] if metrics and metrics[-1]["attempt"] in own_attempts else checkpoint_step or 0
    metrics = [line for line in metrics if line["step"] <= step]
    archived = [each for each in checkpoints.archived_steps(whole) if each <= (checkpoint_step or each)]
    return Status(
        name=spec.name,
        run_dir=str(run.path),
        state=now.state,
        cause=now.cause,
        detail=now.detail,
        job_id=now.job_id,
        step=step,
        steps=spec.train.steps,
        attempt=attempt,
        checkpoint_step=checkpoint_step,
        loss=_last(metrics, "loss"),
        validation_loss=_last(metrics, "validation_loss"),
        ranks=Attempt(submission, attempt).ranks() if attempt in own_attempts else [],
        warnings=[event["message"] for event in events if event["event"] == "warning"] + faults,
        successors=list(now.successors),
        excluded=history.excluded_nodes(whole, spec.job),
        last_setback=_last_setback(events),
        archive_step=max(archived, default=None) if spec.checkpoint.archive else None,
    )


def _checkpoint(run: Run) -> tuple[int | None, list[str]]:
    """The step that a resume would start from, as far as sizes tell, and what is wrong with later ones."""
    try:
        choice = checkpoints.choose(run)
    except StorageError as error:
        return None, [str(error)]
    return choice.checkpoint.step if choice.checkpoint else None, choice.complaints()


def _last_setback(events: list[dict[str, Any]]) -> dict[str, Any] | None:
    names = ("time", "job_id", "attempt", "step", "cause", "detail", "culprits", "ranks")
    return next(({name: each[name] for name in names} for each in reversed(events) if each["event"] == "setback"), None)


def _last(records: list[dict[str, Any]], name: str) -> Any:
    return next((record[name] for record in reversed(records) if name in record), None)
