"""The `staffel stop` command."""

import dataclasses
import os
from contextlib import nullcontext

import click

from staffel.cli.display.follow import follow_job
from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.cli.display.status_text import describe
from staffel.errors import explained
from staffel.report.status.run_status import read_status
from staffel.run import sharing
from staffel.run.registry import find_run
from staffel.submit.existing_run.stopping import stop_run

_REPLIES = {
    "running": "The run will finish its step, save, and stop.",
    "queued": "The job is taken out of the queue.",
}


@click.command(cls=Command)
@click.argument("target", metavar="RUN")
@click.option("--wait", is_flag=True, help="Return only when the run has stopped.")
@json_option
def stop(target: str, wait: bool, as_json: bool) -> None:
    """Save a checkpoint, and end the job."""
    run = find_run(target)
    # The owner can still cancel the jobs if the run's directory is not writable.
    is_unwritable_own = run.require_submission().is_ours and not os.access(run.path, os.W_OK)
    with nullcontext() if is_unwritable_own else sharing.writing_to(run):
        result = stop_run(run)
    before = result.before
    hint = " `staffel status --check` no longer reports that." if before.is_broken else ""
    if result.unwritable and before.state == "running":
        say(f"{explained(result.unwritable)} So the job was cancelled, and may not have saved its last steps.")
    else:
        say(_REPLIES.get(before.state, f"There is nothing to stop: the run has {before.state}.{hint}"))
    if wait and before.state in _REPLIES:
        follow_job(run)
        say("\n".join(describe(read_status(run))))
    if as_json:
        print_json(dataclasses.asdict(read_status(run)))
