"""`staffel sync`."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import click

from staffel.cli import sync_trackers
from staffel.cli.output import Command, json_option, print_json, say, warn
from staffel.cli.progress import byte_progress
from staffel.data.archive import Archive, Pace
from staffel.data.copier import Report
from staffel.errors import InputError, StaffelError
from staffel.report.trackers import Feed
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
@click.option("--project", metavar="NAME", help="The W&B project. Default: wandb.project, or WANDB_PROJECT.")
@click.option("--entity", metavar="NAME", help="The W&B team. Default: wandb.entity, or WANDB_ENTITY.")
@click.option("--live", is_flag=True, help="Give W&B the steps that no checkpoint holds yet, too.")
@click.option("--tensorboard", metavar="DIR", help="Write TensorBoard's files there. Default: tensorboard.dir.")
@json_option
def sync(
    target: str,
    follow: bool,
    project: str | None,
    entity: str | None,
    live: bool,
    tensorboard: str | None,
    as_json: bool,
) -> None:
    """Bring W&B, TensorBoard, the archive and the staged data up to date, from a login node."""
    run = registry.find_run(target)
    if (submission := run.last_submission()) is None:
        raise InputError(f"{run.path} was never submitted.")
    feeds = sync_trackers.feeds_for(submission, project, entity, tensorboard, live=live)
    archive = _archive(submission, has_feeds=bool(feeds))
    steps = _follow(submission, archive, feeds) if follow else []
    submission = run.last_submission() or submission
    outcomes, failures = sync_trackers.finish(submission, feeds)
    steps += _update(run, archive) if archive else []
    staged_bytes = _mend(submission)
    kept = [each.step for each in reversed(checkpoints.committed(archive.copy))] if archive else []
    if archive:
        say(f"Steps in {archive.path}: {', '.join(map(str, kept)) or 'none yet'}")
    if failures:
        raise StaffelError("\n".join(failures))
    if as_json:
        found = {"archive": archive and str(archive.path), "archived_steps": kept, "copied_steps": steps}
        print_json({"run_dir": str(run.path), **found, "staged_bytes": staged_bytes, **outcomes})


def _archive(submission: Submission, *, has_feeds: bool) -> Archive | None:
    archive = Archive.of(spec := submission.spec())
    if not archive and spec.data.stage == "none" and not has_feeds:
        raise InputError(
            f"There is nothing to sync: {spec.name} has none of wandb.project, tensorboard.dir, checkpoint.archive "
            "and data.stage. For W&B add --project NAME, and for TensorBoard --tensorboard DIR."
        )
    if archive and archive.path == submission.run.path:
        raise InputError(f"{archive.path} is the archive itself. Name the run.")
    return archive


def _follow(submission: Submission, archive: Archive | None, feeds: Sequence[Feed]) -> list[int]:
    every_seconds, watch = parse_seconds(submission.spec().checkpoint.archive_every), EndWatch(submission)
    pace, steps, mended = archive and Pace(archive, submission.run, every_seconds), [], -math.inf
    while not watch.has_ended():
        for feed in feeds:
            feed.look(warn)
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
