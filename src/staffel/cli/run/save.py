"""The `staffel save` command."""

import time
from collections.abc import Callable

import click

from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.cli.run.sync import update_archive
from staffel.errors import StaffelError, StorageError, explained
from staffel.report.status.polling import EndWatch
from staffel.run import sharing
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.save_requests import SaveRequest, open_requests
from staffel.run.directory import Submission
from staffel.run.events import Saved
from staffel.run.registry import find_run
from staffel.run.state import RunState
from staffel.storage.archive import Archive
from staffel.submit.existing_run import save_request


@click.command(cls=Command)
@click.argument("target", metavar="RUN")
@click.option("--keep", "--permanent", is_flag=True, help="The checkpoint stays for good, with its optimizer.")
@click.option("--step", type=click.IntRange(1), help="Keep this step, and not the current one. It may lie ahead.")
@click.option("--wait", is_flag=True, help="Return only when the checkpoint is committed.")
@json_option
def save(target: str, keep: bool, step: int | None, wait: bool, as_json: bool) -> None:
    """Save a checkpoint now, or make one permanent."""
    run, keep = find_run(target), keep or step is not None
    submission, new_events = run.require_submission().claimed(), run.event_follower()
    with sharing.writing_to(run):
        answer = save_request.save(submission, step, keep=keep)
        # Archive here, since a job archives only after a save and does not notice a checkpoint that is marked later.
        if not isinstance(answer, SaveRequest) and (archive := Archive.from_spec(submission.launch_spec())):
            _archive(submission, archive, answer)
    if isinstance(answer, SaveRequest):
        when = f"step {answer.step:,} when it gets there" if answer.step else "after its current step"
        say(f"The run will save {when}{', for good' if keep else ''}.")
        answer = _wait_for_save(submission, answer, new_events) if wait else answer
    saved = None if isinstance(answer, SaveRequest) else answer
    path = saved and committed.checkpoint_path(run, saved)
    if saved:
        say(f"Step {saved:,} is saved{' for good' if keep else ''}, in {path}.")
    if as_json:
        print_json({"run_dir": str(run.path), "step": saved, "path": path and str(path), "permanent": keep})


def _archive(submission: Submission, archive: Archive, step: int) -> None:
    try:
        update_archive(submission.run, archive)
    except (StaffelError, OSError) as error:
        raise StorageError(
            f"Step {step:,} is saved in the run, and has not reached the archive. {explained(error)} "
            "`staffel sync` tries again."
        ) from None


def _wait_for_save(submission: Submission, request: SaveRequest, new_events: Callable[[], RunState]) -> int:
    """Wait until the run has met the request, and return the step that it saved."""
    watch, has_ended = EndWatch(submission), False
    while request in open_requests(submission.run):
        if has_ended:
            raise StaffelError("The run has ended before it could save. The request holds for when it goes on.")
        time.sleep(0.2)
        has_ended = watch.has_ended()
    for saved in reversed(new_events().all(Saved)):
        if saved.step >= request.step and (saved.permanent or not request.keep):
            return saved.step
    raise StaffelError("Somebody has removed the request.")
