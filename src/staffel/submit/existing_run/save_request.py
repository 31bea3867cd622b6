"""Asks a run for a checkpoint, or makes one of its checkpoints permanent."""

from contextlib import suppress

from staffel.errors import InputError
from staffel.report.submission_status import ACTIVE_STATES, query_status
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.save_requests import SaveRequest
from staffel.run.directory import Submission
from staffel.submit.existing_run.live_change import current_step
from staffel.submit.frozen_code import user_name


def save(submission: Submission, step: int | None, *, keep: bool) -> SaveRequest | int:
    """The request that was filed, or the step whose checkpoint is there already."""
    run, state = submission.run, query_status(submission).state
    run.check_claim()
    if step is None and state in ("running", "unknown"):
        return _file(submission, SaveRequest(0, keep))
    found = next((each for each in committed.with_weights(run) if step in (None, each.step)), None)
    if found and (fault := found.size_damage()):
        raise InputError(f"The checkpoint of step {found.step} is damaged: {fault}.")
    if found:
        if keep and not committed.make_permanent(found, stays_whole=True):
            return save(submission, found.step, keep=keep)
        if keep:
            _note(submission, "marked", step=found.step)
        return found.step
    if step is None:
        raise InputError(f"The run is not running, and has no checkpoint. It is {state}.")
    _check_ahead(submission, step, is_active=state in ACTIVE_STATES)
    return _file(submission, SaveRequest(step, keep))


def _check_ahead(submission: Submission, step: int, *, is_active: bool) -> None:
    steps = [each.step for each in committed.with_weights(submission.run)]
    done = max([*steps, current_step(submission) if is_active else 0])
    if step <= done:
        nearest = sorted(sorted(steps, key=lambda each: abs(each - step))[:6])
        listing = ", ".join(map(str, nearest)) or "none"
        raise InputError(f"Step {step} has passed, and has no checkpoint. The nearest that have: {listing}.")
    if step > (last := submission.spec().train.steps):
        raise InputError(f"The run ends at step {last}, before step {step}.")


def _file(submission: Submission, request: SaveRequest) -> SaveRequest:
    request.create(submission.run)
    _note(submission, "save_requested", step=request.step or None, keep=request.keep)
    return request


def _note(submission: Submission, event: str, **fields: object) -> None:
    """The work is done by now, so a full disk must not make it look failed."""
    with suppress(OSError):
        submission.record(event, **fields, user=user_name())
