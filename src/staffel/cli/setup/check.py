"""`staffel check`."""

import dataclasses
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import click

from staffel.cli.display.follow import follow_job, follow_process
from staffel.cli.display.output import Command, command_line, json_option, print_json, say, warn
from staffel.cli.display.progress_bar import byte_progress
from staffel.cluster.scheduler import slurm
from staffel.convert.init_from import inherited_keys
from staffel.errors import InputError
from staffel.experiments.check_results import Row, checkup
from staffel.experiments.check_run import trial_overrides
from staffel.run import sharing
from staffel.run.checkpoints import committed
from staffel.run.directory import Run, Submission
from staffel.spec.findings import Findings
from staffel.spec.loading import layers
from staffel.spec.loading.load import load_spec
from staffel.submit import start
from staffel.submit.existing_run.continuation import Consent
from staffel.submit.proposal import propose
from staffel.submit.summary.overview import cautions
from staffel.submit.transaction import submit_unqueued


@click.command(cls=Command)
@click.argument("target", metavar="SPEC")
@click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--nodes", default=2, type=click.IntRange(1), show_default=True, help="The most nodes to use.")
@click.option("--partition", help="For the short job alone, such as one for tests. Slurm still judges the full job.")
@json_option
def check(target: str, overrides: tuple[str, ...], nodes: int, partition: str | None, as_json: bool) -> None:
    """Try a spec in a short job, before the real one. Given an earlier check's directory, show its table."""
    submission = Run.open(Path(target)).last_submission() if Run(Path(target)).exists() else None
    if submission and (overrides or not submission.is_check):
        raise InputError(f"{target} is a run. Name a spec file, or an earlier check's directory alone.")
    submission = submission or _start(target, overrides, nodes, partition)
    follow_job(submission.run)
    rows = checkup(submission)
    passed = all(row.result != "fail" for row in rows)
    if passed:
        committed.delete(committed.resumable_directories(submission.run))
    say("\n".join(line for row in rows for line in _lines(row)))
    say(f"The check has {'passed' if passed else 'failed'}. Its logs: {command_line('logs', submission.run.path)}")
    if as_json:
        table = [dataclasses.asdict(row) for row in rows]
        print_json({"passed": passed, "checks": table, "run_dir": str(submission.run.path)})
    click.get_current_context().exit(int(not passed))


def _start(target: str, overrides: Sequence[str], nodes: int, partition: str | None) -> Submission:
    if not (path := layers.find_spec(target)):
        raise InputError(f"{target} is no spec file, and no bundled spec's name.")
    spec, _ = load_spec(path, overrides, findings := Findings(), inherited_keys)
    findings.refuse_if_errors()
    directory = f"{spec.run_dir}.checks/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    overrides = [*overrides, "run_dir=" + directory.replace("$", "\\$"), "checkpoint.archive=null"]
    with tempfile.TemporaryDirectory() as workshop:
        full = propose(str(path), overrides, Consent(assume_fits=True), Path(workshop))
        warn(*cautions(full))
        is_hidden = bool(full.staging and any(file.is_hidden for file in full.staging.files))
        shrunk = trial_overrides(full.spec, nodes, has_hidden_data=is_hidden)
        shrunk += [f"job.partition={partition}", "job.qos=null"] if partition else []
        trial = propose(str(path), [*overrides, *shrunk], Consent(assume_fits=True), Path(workshop), is_trial=True)
        refusal = None
        if spec.on_slurm:
            slurm.test_only(trial.script)
            try:
                slurm.test_only(full.script)
            except InputError as error:
                refusal = str(error)
        start.ensure_trainer(trial.spec)
        with byte_progress("staging") as report:
            start.stage_from_here(trial, report)
        submission = submit_unqueued(trial, Path(workshop), check={"nodes": spec.allocated_nodes, "refusal": refusal})
    with sharing.writing_to(submission.run):
        if spec.on_slurm:
            (job_id,) = start.queue(submission)
            say(f"Queued job {job_id}. If you leave, come back with: {command_line('check', submission.run.path)}")
        else:
            follow_process(submission, start.start_locally(submission))
    return submission


def _lines(row: Row) -> list[str]:
    return [f"{row.result.upper():7}  {row.name:9}  {row.detail}", *([f"{'':20}{row.remedy}"] if row.remedy else [])]
