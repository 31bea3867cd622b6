"""Where a run stands."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from staffel.errors import StorageError
from staffel.report.damage import refusal_of_remains
from staffel.report.run_state import ACTIVE, Standing, standing
from staffel.report.status import training_progress
from staffel.report.status.pending_reason import Wait, wait_of
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.committed import Checkpoint, Choice
from staffel.run.checkpoints.manifest import NAME
from staffel.run.directory import Attempt, Run, Submission
from staffel.run.journal import parsed_once
from staffel.run.takeover import Takeover, overtaken_by
from staffel.spec import batch_ramp
from staffel.supervise.job import history
from staffel.supervise.job.history import Event
from staffel.supervise.job.outcome import Outcome

_SETBACK_FIELDS = ("time", "job_id", "attempt", "step", "cause", "detail", "culprits", "ranks")


@dataclass(frozen=True)
class Notice:
    """Warnings that differ only in their numbers."""

    message: str  # The last of them.
    count: int
    time: float | None


@dataclass(frozen=True)
class Status:
    """Times are in seconds since the epoch."""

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
    phase: str | None = None  # Of a running job: starting, training or stopping.
    tokens: int = 0
    total_tokens: int = 0
    last_step_time: float | None = None
    loss_curve: list[tuple[int, float]] = field(default_factory=list)
    validation_step: int | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    seconds_left: float | None = None  # Of training, at the last pace.
    finish_time: float | None = None  # If it trains without a break, from now or from its job's expected start.
    finish_time_with_breaks: float | None = None  # If it loses as much to queues and restarts as in its last week.
    checkpoint_time: float | None = None
    waiting: list[Wait] = field(default_factory=list)
    last_failure: dict[str, Any] | None = None  # Of any submission.
    notices: list[Notice] = field(default_factory=list)  # The newest last.
    submission: int = 0
    submitted_by: str | None = None
    submitted_time: float | None = None
    checkpoint_fault: str | None = None  # Why none loads, of a run that had one.
    wandb_url: str | None = None


def status_of(run: Run) -> Status:
    submission = run.last_submission()
    if submission is None:
        if refusal := refusal_of_remains(run):
            raise refusal
        return Status(run.path.name, str(run.path), "unknown", detail="It was never submitted.")
    with parsed_once():
        return _status(run, submission, standing(submission))


def present_events(submission: Submission) -> list[Event]:
    """Until a take-over has started ranks of its own, those of the submissions that it waits for count too."""
    own = submission.events()
    if any(event["event"] == "attempt" for event in own) or not (earlier := overtaken_by(submission)):
        return own
    numbers = {each.number for each in (submission, *earlier)}
    return [event for event in submission.run.events.read() if event.get("submission") in numbers]


def _status(run: Run, submission: Submission, now: Standing) -> Status:
    spec, events, whole = submission.spec(), submission.events(), run.events.read()
    # While a change waits to be taken up, the ranks that train are an earlier submission's.
    attempt = run.last_attempt()
    is_current = attempt in {event.get("attempt") for event in events} or _is_under_way(run, attempt, now)
    choice, fault = _choice(run)
    checkpoint, faults = choice.checkpoint, [fault] if fault else choice.complaints()
    checkpoint_step = checkpoint.step if checkpoint else None
    archived = committed.archived_steps(whole, archive) if (archive := committed.archive_path(spec)) else ()
    submitted = next((event for event in events if event["event"] == "submitted"), {})
    present = present_events(submission)
    warnings = [event for event in present if event["event"] == "warning"]
    waiting = [wait_of(job) for job in now.waiting]
    return Status(
        name=spec.name,
        run_dir=str(run.path),
        state=now.state,
        cause=now.cause,
        detail=now.detail,
        job_id=now.job_id,
        steps=spec.train.steps,
        attempt=attempt,
        checkpoint_step=checkpoint_step,
        checkpoint_time=_saved_at(checkpoint, whole) if checkpoint else None,
        ranks=Attempt(submission, attempt).ranks() if is_current else [],
        warnings=[event["message"] for event in warnings] + faults,
        notices=_notices(warnings) + [Notice(fault, 1, None) for fault in faults],
        successors=list(now.successors),
        waiting=waiting,
        excluded=history.excluded_nodes(whole, spec.job),
        last_setback=_last_setback(present),
        last_failure=_last_failure(whole),
        archive_step=next((each for each in archived if each <= (checkpoint_step or each)), None),
        submission=submission.number,
        submitted_by=submitted.get("user"),
        submitted_time=submitted.get("time"),
        checkpoint_fault=fault,
        wandb_url=next((event["url"] for event in reversed(whole) if event["event"] == "uploading"), None),
        **_progress(submission, now, checkpoint, waiting),
    )


def _progress(
    submission: Submission, now: Standing, checkpoint: Checkpoint | None, waiting: Sequence[Wait]
) -> dict[str, Any]:
    run, spec = submission.run, submission.spec()
    recent = run.metrics.recent()
    newest = recent[-1] if recent else {}
    is_under_way = bool(recent) and _is_under_way(run, newest["attempt"], now)
    # Until this submission has trained, the steps after its checkpoint are ones that it will do again.
    counts = recent and (is_under_way or any(it.get("attempt") == newest["attempt"] for it in submission.events()))
    reached = newest if counts else vars(checkpoint.manifest) if checkpoint else {"step": 0, "tokens": 0}
    step, tokens = reached["step"], reached["tokens"]
    lines, overview = training_progress.lines_up_to(run, recent, step), training_progress.overview(run, recent, step)
    validation = training_progress.last_validation(run, step) if step and spec.validation.every_steps else {}
    pace, start = training_progress.pace_of(recent, overview), _training_from(now, waiting)
    tokens_left = batch_ramp.samples_in(spec, tokens, spec.train.steps - step) * spec.model.seq

    def finish(rate: float | None) -> float | None:
        return start + tokens_left / rate if start and rate and tokens_left else None

    phase = "stopping" if run.stop_file.exists() else "training" if is_under_way else "starting"
    return {
        "phase": phase if now.state == "running" else None,
        "step": step,
        "tokens": tokens,
        "total_tokens": tokens + tokens_left,
        "last_step_time": newest.get("time"),
        "loss": lines[-1]["loss"] if lines else None,
        "loss_curve": training_progress.loss_curve(overview),
        "validation_loss": validation.get("validation_loss"),
        "validation_step": validation.get("step"),
        "tokens_per_second": pace.tokens_per_second,
        "mfu": pace.mfu,
        "seconds_left": tokens_left / pace.sustained if pace.sustained and tokens_left else None,
        "finish_time": finish(pace.sustained),
        "finish_time_with_breaks": finish(pace.with_breaks),
    }


def _training_from(now: Standing, waiting: Sequence[Wait]) -> float | None:
    if now.state == "running":
        return time.time()
    start = waiting[0].expected_start if now.state in ACTIVE and waiting else None
    return start and max(start, time.time())


def _is_under_way(run: Run, attempt: int, now: Standing) -> bool:
    """Whether it is the running job's last, and has met no setback."""

    def is_turn(event: Event) -> bool:
        if event["event"] == "process":
            return not Takeover.of(run.submission(event["submission"]))
        return event["event"] in ("attempt", "setback", "yielded")

    last: Event = next(filter(is_turn, reversed(run.events.read())), {})
    wanted = {"event": "attempt", "attempt": attempt, "job_id": now.job_id}
    return now.state == "running" and wanted.items() <= last.items()


def _choice(run: Run) -> tuple[Choice, str | None]:
    """What a resume would start from, as far as sizes tell, or why it could not."""
    try:
        return committed.choose(run), None
    except StorageError as error:
        return Choice(None, {}), str(error)


def _saved_at(checkpoint: Checkpoint, events: Sequence[Event]) -> float | None:
    """A branch's first checkpoint was saved by another run."""
    saves = (it["time"] for it in reversed(events) if it["event"] == "saved" and it["step"] == checkpoint.step)
    try:
        return next(saves, None) or (checkpoint.path / NAME).stat().st_mtime
    except FileNotFoundError:
        return None


def _notices(warnings: Sequence[Event]) -> list[Notice]:
    alike: dict[str, list[Event]] = {}
    for warning in warnings:
        alike.setdefault(re.sub(r"\d[\d,.]*", "0", warning["message"]), []).append(warning)
    ordered = sorted(alike.values(), key=lambda each: each[-1]["time"])
    return [Notice(each[-1]["message"], len(each), each[-1]["time"]) for each in ordered]


def _last_setback(events: Sequence[Event]) -> dict[str, Any] | None:
    setbacks = (each for each in reversed(events) if each["event"] == "setback")
    return next(({name: each[name] for name in _SETBACK_FIELDS} for each in setbacks), None)


def _last_failure(events: Sequence[Event]) -> dict[str, Any] | None:
    """A time limit or a preemption is none. Of an end that only repeats its setback, the setback says more."""
    failures = (each for each in reversed(events) if _is_failure(each))
    last, before = next(failures, None), next(failures, None)
    if last and before and last["event"] == "ended" and before["event"] == "setback":
        is_repeated = before["submission"] == last["submission"] and before["detail"] in (last["detail"] or "")
        last = before if is_repeated else last
    return last and {name: last.get(name) for name in (*_SETBACK_FIELDS, "submission")}


def _is_failure(event: Event) -> bool:
    if event["event"] == "setback":
        return Outcome.of(history.verdict_of(event)).state == "failed"
    return event["event"] == "ended" and event["state"] == "failed"
