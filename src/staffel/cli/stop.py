"""`staffel stop`."""

import dataclasses

import click

from staffel.cli.follow import follow_job
from staffel.cli.output import Command, json_option, print_json, say
from staffel.cli.status_text import describe
from staffel.report.damage import find_run
from staffel.report.status import status_of
from staffel.run import sharing
from staffel.submit.start import request_stop

_REPLIES = {
    "running": "The run will finish its step, save, and stop.",
    "queued": "The job is taken out of the queue.",
}


@click.command(cls=Command)
@click.argument("run")
@click.option("--wait", is_flag=True, help="Return only when the run has stopped.")
@json_option
def stop(run: str, wait: bool, as_json: bool) -> None:
    """Save a checkpoint, and end the job."""
    found = find_run(run)
    with sharing.writing_to(found):
        before = request_stop(found.submitted())
    noted = " `staffel status --check` no longer reports that." if before.is_broken else ""
    say(_REPLIES.get(before.state, f"There is nothing to stop: the run has {before.state}.{noted}"))
    if wait and before.state in _REPLIES:
        follow_job(found)
        say("\n".join(describe(status_of(found))))
    if as_json:
        print_json(dataclasses.asdict(status_of(found)))
