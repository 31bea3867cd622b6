"""`staffel check`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import click

from staffel.cli.display.follow import follow_job, follow_process
from staffel.cli.display.output import Command, command_line, json_option, print_json, say, warn
from staffel.cli.display.progress_bar import byte_progress
from staffel.errors import InputError
from staffel.experiments.check_results import judge_check
from staffel.experiments.check_run import create_check
from staffel.run.checkpoints import committed
from staffel.run.directory import Run, Submission
from staffel.spec.loading import layers
from staffel.submit.proposal import Listener
from staffel.submit.start import start_job
from staffel.system.walk import remove_trees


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
    rows = judge_check(submission)
    passed = all(row.result != "fail" for row in rows)
    if passed:
        remove_trees(committed.resumable_directories(submission.run))
    for row in rows:
        say(f"{row.result.upper():7}  {row.name:9}  {row.detail}" + (f"\n{'':20}{row.remedy}" if row.remedy else ""))
    say(f"The check has {'passed' if passed else 'failed'}. Its logs: {command_line('logs', submission.run.path)}")
    if as_json:
        table = [dataclasses.asdict(row) for row in rows]
        print_json({"passed": passed, "checks": table, "run_dir": str(submission.run.path)})
    click.get_current_context().exit(int(not passed))


def _start(target: str, overrides: Sequence[str], nodes: int, partition: str | None) -> Submission:
    if not (path := layers.find_spec(target)):
        raise InputError(f"{target} is no spec file, and no bundled spec's name.")
    submission = create_check(path, overrides, nodes, partition, Listener(say, warn, byte_progress))
    job = start_job(submission)
    if job.process:
        follow_process(submission, job.process)
    else:
        say(f"Queued job {job.job_ids[0]}. If you leave, come back with: {command_line('check', submission.run.path)}")
    return submission
