"""What `submit` does and says once its proposal is accepted."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click

from staffel.cli.display.follow import follow_job, follow_process
from staffel.cli.display.output import command_line, print_json, say, warn
from staffel.cli.display.progress_bar import byte_progress
from staffel.cli.display.status_text import describe
from staffel.cluster.scheduler.interface import scheduler_for
from staffel.report.status.run_status import read_status
from staffel.report.submission_status import ACTIVE_STATES, SubmissionStatus
from staffel.run import sharing
from staffel.run.directory import Run
from staffel.submit import start
from staffel.submit.precondition import JobMovedOnError
from staffel.submit.proposal import Proposal
from staffel.submit.summary.overview import cautions, summary
from staffel.submit.summary.run_changes import steering_lines
from staffel.submit.transaction import Extras, transaction
from staffel.supervise.diagnosis.verdict import short_list
from staffel.supervise.job.outcome import Outcome
from staffel.workloads.megatron.step_checks import overrides_to_train_on

_FURTHER_LOOKS = 3


def begin(
    proposal: Proposal, propose_again: Callable[[], Proposal], workshop: Path
) -> tuple[Proposal, SubmissionStatus]:
    """Submit the proposal. If only the run's own job has moved on meanwhile, check the request anew and submit that."""
    for _ in range(_FURTHER_LOOKS):
        with suppress(JobMovedOnError):
            return proposal, _begin(proposal, workshop)
        say("The run's job has moved on meanwhile, so the request is checked again.")
        first, proposal = proposal, propose_again()
        first.basis.check_no_one_came_between(proposal.basis)
    return proposal, _begin(proposal, workshop)


def _begin(proposal: Proposal, workshop: Path) -> SubmissionStatus:
    if proposal.already and proposal.changes:
        # No step is left, and the changes hold for `sync`, `export` and any later steps.
        with transaction(proposal, workshop, Extras(warn=warn)) as submission:
            Outcome("finished").record(submission)
    return _say_already(proposal, proposal.already) if proposal.already else _start(proposal, workshop)


def see_off(proposal: Proposal, now: SubmissionStatus, *, wait: bool, as_json: bool) -> None:
    run = proposal.submission.run
    if not proposal.spec.on_slurm and not proposal.already and not proposal.takeover:
        submission = proposal.submission.claimed()
        with sharing.writing_to(run):
            follow_process(submission, start.start_locally(submission))
        submission.run.check_claim()
        return _show_end(run, as_json)
    if now.state in ACTIVE_STATES and wait:
        follow_job(run)
        return _show_end(run, as_json)
    if now.state in ACTIVE_STATES:
        say(f"Next: {command_line('status', run.path)}")
    if as_json:
        print_json({"run_dir": str(run.path), "job_id": now.job_id, "state": now.state})


def _start(proposal: Proposal, workshop: Path) -> SubmissionStatus:
    """Freeze the proposal, and queue it if the site has a queue."""
    say("\n".join([*summary(proposal), *steering_lines(proposal)]))
    warn(*cautions(proposal))
    on_slurm = proposal.spec.on_slurm
    expected_start = scheduler_for(proposal.spec).check_script(proposal.script)
    start.ensure_trainer(proposal.spec)
    with byte_progress("copying") as report:
        start.stage_from_here(proposal, report)
        earlier_jobs = start.await_earlier_jobs(proposal, say)
        extras = Extras([job.id for job in earlier_jobs], report=report, warn=warn)
        with transaction(proposal, workshop, extras) as submission:
            chain = start.queue(submission, report) if on_slurm else []
            if proposal.takeover and not on_slurm:
                start.change_locally(submission, proposal.takeover)
    start.cancel_waiting(earlier_jobs)
    return _say_queued(proposal, chain, expected_start) if on_slurm else SubmissionStatus("running")


def _say_queued(proposal: Proposal, chain: list[str], expected_start: str | None) -> SubmissionStatus:
    (job_id, *successors), held = chain, "hold" in proposal.spec.job.sbatch
    for event in proposal.submission.events():
        if event["event"] == "staging":
            say(f"Queued job {event['side_job_id']} to copy the data.")
            held = True
    inherited = proposal.takeover.job_id if proposal.takeover else None
    first = f"Asked job {job_id} to take the change up" if job_id == inherited else f"Queued job {job_id}"
    say(
        f"{first}{f', and {short_list(successors)} to take over from it' if successors else ''}."
        + (f" Slurm expects it to start at {expected_start}." if expected_start and not held and not inherited else "")
    )
    if len(successors) < proposal.spec.job.successors:
        warn(f"Slurm took {len(successors)} of {proposal.spec.job.successors} successors.")
    return SubmissionStatus(
        "running" if job_id == inherited and proposal.live_step is not None else "queued", job_id=job_id
    )


def _say_already(proposal: Proposal, now: SubmissionStatus) -> SubmissionStatus:
    warn(*proposal.warnings)
    if now.state in ACTIVE_STATES:
        say(f"{proposal.spec.name} is already {now.state}" + (f", as job {now.job_id}." if now.job_id else "."))
    else:
        overrides = ("train.steps=MORE", *overrides_to_train_on(proposal.spec))
        longer = command_line("submit", proposal.submission.run.path, *overrides)
        say(f"{proposal.spec.name} has already finished, at step {proposal.spec.train.steps}. To train on: {longer}")
        for change in proposal.changes:
            say(f"Stored, though no step is left: {change}")
    return now


def _show_end(run: Run, as_json: bool) -> None:
    status = read_status(run)
    say("\n".join(describe(status)))
    if as_json:
        print_json(dataclasses.asdict(status))
    if status.state not in ("finished", "stopped") or status.cause:
        click.get_current_context().exit(1)
