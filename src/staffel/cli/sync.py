"""`staffel sync`."""

import math
import time
from collections.abc import Callable
from functools import partial

import click

from staffel.cli.output import Command, json_option, print_json, say
from staffel.cli.progress import byte_progress
from staffel.data.archive import Archive, Pace
from staffel.data.copier import Report
from staffel.errors import InputError
from staffel.report.watch import EndWatch
from staffel.run import checkpoints, registry
from staffel.run.directory import Run, Submission
from staffel.spec.notation import format_bytes, parse_seconds
from staffel.submit import delivery

_LOOK_SECONDS = 2
_MEND_SECONDS = 60


@click.command(cls=Command)
@click.argument("target", metavar="RUN")
@click.option("--follow", is_flag=True, help="Go on until the run has ended.")
@json_option
def sync(target: str, follow: bool, as_json: bool) -> None:
    """Do what only a login node may be able to: bring the archive up to date, and mend the staged data."""
    run = registry.find_run(target)
    if (submission := run.last_submission()) is None:
        raise InputError(f"{run.path} was never submitted.")
    spec = submission.spec()
    archive = Archive.of(spec)
    if not archive and spec.data.stage == "none":
        raise InputError(f"There is nothing to sync: {spec.name} has neither checkpoint.archive nor data.stage.")
    if archive and archive.path == run.path:
        raise InputError(f"{run.path} is the archive itself. Name the run.")
    steps = _follow(submission, archive) if follow else []
    steps += _update(run, archive) if archive else []
    staged_bytes = _mend(submission)
    kept = [each.step for each in reversed(checkpoints.committed(archive.copy))] if archive else []
    if archive:
        say(f"Steps in {archive.path}: {', '.join(map(str, kept)) or 'none yet'}")
    if as_json:
        found = {"archive": archive and str(archive.path), "archived_steps": kept, "copied_steps": steps}
        print_json({"run_dir": str(run.path), **found, "staged_bytes": staged_bytes})


def _follow(submission: Submission, archive: Archive | None) -> list[int]:
    every_seconds, watch = parse_seconds(submission.spec().checkpoint.archive_every), EndWatch(submission)
    pace, steps, mended = archive and Pace(archive, submission.run, every_seconds), [], -math.inf
    while not watch.has_ended():
        if pace:
            steps += _told(pace.update_if_due) or []
        if time.monotonic() - mended > _MEND_SECONDS:
            _mend(submission)
            mended = time.monotonic()
        time.sleep(_LOOK_SECONDS)
    return steps


def _update(run: Run, archive: Archive) -> list[int]:
    # The run's own job may be at it.
    while (steps := _told(partial(archive.update, run))) is None:
        time.sleep(_LOOK_SECONDS)
    return steps


def _told(update: Callable[[Report], list[int] | None]) -> list[int] | None:
    with byte_progress("archiving") as report:
        steps = update(report)
    for step in steps or ():
        say(f"Archived step {step}.")
    return steps


def _mend(submission: Submission) -> int:
    """A run that has ended needs no copies."""
    if any(event["event"] == "ended" for event in submission.events()):
        return 0
    with byte_progress("staging") as report:
        copied_bytes = delivery.refresh(submission, report, on_login_node=True)
    if copied_bytes:
        say(f"Staged {format_bytes(copied_bytes)} again.")
    return copied_bytes
