"""`submit`, which is also `staffel submit`."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import click

from staffel.cli.follow import follow_job, follow_process
from staffel.cli.output import Command, command_line, json_option, print_json, say
from staffel.cli.progress import byte_progress
from staffel.cli.status import describe
from staffel.cluster import slurm
from staffel.report.standing import ACTIVE, Standing
from staffel.report.status import status_of
from staffel.run.directory import Run
from staffel.submit import start
from staffel.submit.continuation import Consent
from staffel.submit.freeze import freeze
from staffel.submit.proposal import Proposal, propose
from staffel.submit.summary import cautions, summary
from staffel.supervise.verdict import named


@click.command(cls=Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("target", metavar="SPEC_OR_RUN")
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--dry-run", is_flag=True, help="Print the job script, and write nothing.")
@click.option("--wait", is_flag=True, help="Follow the job to its end. A local run always does.")
@click.option("--update", is_flag=True, help="Continue a run that was made from a different spec.")
@click.option("--accept-changes", is_flag=True, help="Allow changes to the rate, schedule, batch or blend.")
@click.option("--from-step", type=click.IntRange(1), help="Continue from this checkpoint, and set later ones aside.")
@click.option("--assume-ended", is_flag=True, help="Submit although it is unknown whether the last job has ended.")
@click.option("--assume-fits", is_flag=True, help="Submit although the plan says that the GPUs' memory is too small.")
@json_option
def submit(target: str, overrides: tuple[str, ...], dry_run: bool, wait: bool, as_json: bool, **flags: Any) -> None:
    """Start a run from a spec, or continue one."""
    consent = Consent(**flags)
    with tempfile.TemporaryDirectory() as workshop:
        with byte_progress("restoring") as report:
            proposal = propose(target, overrides, consent, Path(workshop), dry_run=dry_run, report=report)
        if dry_run:
            return _show_dry_run(proposal, as_json)
        now = (
            _say_already(proposal, proposal.already) if proposal.already else _start(proposal, consent, Path(workshop))
        )
    run = proposal.submission.run
    if not proposal.spec.on_slurm and not proposal.already:
        follow_process(proposal.submission, start.start_locally(proposal.submission))
        return _show_end(run, as_json)
    if now.state in ACTIVE and wait:
        follow_job(run)
        return _show_end(run, as_json)
    if now.state in ACTIVE:
        say(f"Next: {command_line('status', run.path)}")
    if as_json:
        print_json({"run_dir": str(run.path), "job_id": now.job_id, "state": now.state})


def _start(proposal: Proposal, consent: Consent, workshop: Path) -> Standing:
    """Freeze the proposal, and queue it if the site has a queue."""
    say("\n".join(summary(proposal)))
    _show_cautions(proposal)
    expected_start = slurm.test_only(proposal.script) if proposal.spec.on_slurm else None
    start.ensure_trainer(proposal.spec)
    with byte_progress("staging") as report:
        start.stage_from_here(proposal, report)
    submission = freeze(proposal, workshop, drop_later_checkpoints=consent.from_step is not None)
    if not proposal.spec.on_slurm:
        return Standing("running")
    with byte_progress("staging") as report:
        (job_id, *successors), held = start.queue(submission, report), "hold" in proposal.spec.job.sbatch
    for event in submission.events():
        if event["event"] == "staging":
            say(f"Queued job {event['side_job_id']} to copy the data.")
            held = True
    say(
        f"Queued job {job_id}{f', and {named(successors)} to take over from it' if successors else ''}."
        + (f" Slurm expects it to start at {expected_start}." if expected_start and not held else "")
    )
    if len(successors) < proposal.spec.job.successors:
        click.echo(f"warning: Slurm took {len(successors)} of {proposal.spec.job.successors} successors.", err=True)
    return Standing("queued", job_id=job_id)


def _say_already(proposal: Proposal, now: Standing) -> Standing:
    for warning in proposal.warnings:
        click.echo(f"warning: {warning}", err=True)
    if now.state in ACTIVE:
        say(f"{proposal.spec.name} is already {now.state}" + (f", as job {now.job_id}." if now.job_id else "."))
    else:
        longer = command_line("submit", proposal.submission.run.path, "train.steps=MORE")
        say(f"{proposal.spec.name} has already finished, at step {proposal.spec.train.steps}. To train on: {longer}")
        for change in proposal.changes:
            click.echo(f"warning: no step is left, so this is not applied: {change}", err=True)
    return now


def _show_end(run: Run, as_json: bool) -> None:
    status = status_of(run)
    say("\n".join(describe(status)))
    if as_json:
        print_json(dataclasses.asdict(status))
    if status.state not in ("finished", "stopped") or status.cause:
        click.get_current_context().exit(1)


def _show_cautions(proposal: Proposal) -> None:
    for caution in cautions(proposal):
        click.echo(f"warning: {caution}", err=True)


def _show_dry_run(proposal: Proposal, as_json: bool) -> None:
    click.echo("\n".join(summary(proposal)), err=True)
    _show_cautions(proposal)
    if not as_json:
        return click.echo(proposal.script, nl=False)
    print_json(
        {
            "run_dir": proposal.spec.run_dir,
            "spec": dataclasses.asdict(proposal.spec),
            "script": proposal.script,
            "pinning": [dataclasses.asdict(pin) for pin in proposal.pins],
            "warnings": list(cautions(proposal)),
        }
    )
