"""The `staffel stop` command."""

import dataclasses

import click

from staffel.cli.display.follow import follow_job
from staffel.cli.display.output import Command, json_option, print_json, say
from staffel.cli.display.status_text import describe
from staffel.report.status.run_status import read_status
from staffel.run.registry import find_run
from staffel.run.sweep import Sweep
from staffel.submit.existing_run.stopping import stop_run
from staffel.workloads.registry import workload_for

_REPLIES = {
    "running": "The run will finish its step, save, and stop.",
    "queued": "The job is taken out of the queue.",
}


@click.command(cls=Command)
@click.argument("target", metavar="RUN_OR_SWEEP")
@click.option("--wait", is_flag=True, help="Return only when the run has stopped.")
@json_option
def stop(target: str, wait: bool, as_json: bool) -> None:
    """Save a checkpoint, and end the job."""
    if sweep := Sweep.find(target):
        # This is imported here to keep the stop of one run fast.
        from staffel.cli.display.sweep_text import stop_and_show

        return stop_and_show(sweep, wait=wait, as_json=as_json)
    run = find_run(target)
    result = stop_run(run)
    before = result.before
    hint = " `staffel status --check` no longer reports that." if before.is_broken else ""
    if result.warning:
        say(result.warning)
    elif before.waits_for_turn:
        say("The run will not start when its turn in the sweep comes.")
    elif before.state == "running" and not workload_for(run.require_submission()).saves_on_request:
        say("The script cannot be asked to save, so it is killed. It will resume from its own last checkpoint.")
    else:
        say(_REPLIES.get(before.state, f"There is nothing to stop: the run has {before.state}.{hint}"))
    if wait and before.state in _REPLIES:
        follow_job(run)
        say("\n".join(describe(read_status(run))))
    if as_json:
        print_json(dataclasses.asdict(read_status(run)))
    return None
