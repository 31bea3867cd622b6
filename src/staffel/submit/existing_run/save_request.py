"""Asks a run for a checkpoint, or makes one of its checkpoints permanent."""

from contextlib import suppress

from staffel.errors import InputError
from staffel.report.submission_status import ACTIVE_STATES, query_status
from staffel.run import events
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.save_requests import SaveRequest
from staffel.run.directory import Submission
from staffel.submit.existing_run.live_change import current_step
from staffel.submit.frozen_code import user_name
from staffel.workloads.registry import workload_for


def save(submission: Submission, step: int | None, *, keep: bool) -> SaveRequest | int:
    """Return the step if its checkpoint exists, made permanent with `keep`. Otherwise file and return a request."""
    run, state = submission.run, query_status(submission).state
    run.check_claim()
    if step is None and state in ("running", "unknown"):
        return _file_request(submission, SaveRequest(0, keep))
    found = next((checkpoint for checkpoint in committed.with_weights(run) if step in (None, checkpoint.step)), None)
    if found:
        if fault := found.size_damage():
            raise InputError(f"The checkpoint of step {found.step} is damaged: {fault}.")
        if keep and not committed.make_permanent(found, keeps_optimizer=True):
            return save(submission, found.step, keep=keep)
        if keep:
            _try_to_record(submission, events.MarkedPermanent(step=found.step, user=user_name()))
        return found.step
    if step is None:
        raise InputError(f"The run is not running, and has no checkpoint. It is {state}.")
    _check_step_lies_ahead(submission, step, is_active=state in ACTIVE_STATES)
    return _file_request(submission, SaveRequest(step, keep))


def _check_step_lies_ahead(submission: Submission, step: int, *, is_active: bool) -> None:
    saved = [checkpoint.step for checkpoint in committed.with_weights(submission.run)]
    if step <= max([*saved, current_step(submission) if is_active else 0]):
        nearest = sorted(sorted(saved, key=lambda other: abs(other - step))[:6])
        listing = ", ".join(map(str, nearest)) or "none"
        raise InputError(f"Step {step} has passed, and has no checkpoint. The nearest that have: {listing}.")
    if step > (last := workload_for(submission).steps):
        raise InputError(f"The run ends at step {last}, before step {step}.")


def _file_request(submission: Submission, request: SaveRequest) -> SaveRequest:
    request.create(submission.run)
    _try_to_record(submission, events.SaveRequested(step=request.step or None, keep=request.keep, user=user_name()))
    return request


def _try_to_record(submission: Submission, event: events.Event) -> None:
    # The work is already done, so a full disk must not make the command fail.
    with suppress(OSError):
        submission.record(event)
