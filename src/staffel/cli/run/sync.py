"""`staffel sync`."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import click

from staffel.cli.display.output import Command, command_line, json_option, print_json, say, warn
from staffel.cli.display.progress_bar import byte_progress
from staffel.cli.run import sync_trackers
from staffel.cli.run.sync_trackers import TrackerOptions
from staffel.errors import InputError, StaffelError
from staffel.report.status.polling import EndWatch
from staffel.run import sharing
from staffel.run.checkpoints import committed
from staffel.run.directory import Run, Submission
from staffel.run.registry import find_run
from staffel.spec.notation import format_bytes, parse_seconds
from staffel.storage.archive import Archive, ArchiveUpdater
from staffel.storage.copier import ProgressCallback
from staffel.submit import delivery
from staffel.system import permissions
from staffel.tracking.feeds import is_wandb_disabled

_POLL_SECONDS = 2
_RESTAGE_SECONDS = 60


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
    run, options = find_run(target), TrackerOptions(project, entity, tensorboard, live)
    submission = run.require_submission().claimed()
    with ExitStack() as stack:
        syncer = _Sync(submission, options, may_write=_begin_writing(run, options, stack))
        stack.callback(syncer.abandon)
        _require_work(syncer)
        if follow:
            syncer.follow()
        found = syncer.finish()
    if as_json:
        print_json({"run_dir": str(run.path), **found})


class _Sync:
    """Keeps the trackers, the archive and the staged data up to date, as the run's newest submission wants them."""

    def __init__(self, submission: Submission, options: TrackerOptions, *, may_write: bool) -> None:
        self._run, self._options, self._may_write = submission.run, options, may_write
        self._copied_steps: list[int] = []
        self._use_submission(submission)

    def follow(self) -> None:
        watch, restaged_time = EndWatch(self.submission), -math.inf
        while not watch.has_ended():
            self._follow_change()
            for feed in self.feeds:
                feed.look(warn)
            self._warn_if_live_ignored()
            if self._pace:
                self._copied_steps += _with_progress(self._pace.update_if_due) or []
            if self._may_write and time.monotonic() - restaged_time > _RESTAGE_SECONDS:
                _restage(self.submission)
                restaged_time = time.monotonic()
            time.sleep(_POLL_SECONDS)

    def finish(self) -> dict[str, Any]:
        self._follow_change()
        outcomes, failures = sync_trackers.finish(self.submission, self.feeds)
        self._warn_if_live_ignored()
        archive = self.archive
        self._copied_steps += update_archive(self._run, archive) if archive else []
        staged_bytes = _restage(self.submission) if self._may_write else 0
        kept = [checkpoint.step for checkpoint in reversed(committed.resumable(archive.copy))] if archive else []
        if archive:
            say(f"Steps in {archive.path}: {', '.join(map(str, kept)) or 'none yet'}")
        if failures:
            raise StaffelError("\n".join(failures))
        found = {"archive": archive and str(archive.path), "archived_steps": kept, "copied_steps": self._copied_steps}
        return {**found, "staged_bytes": staged_bytes, **outcomes}

    def abandon(self) -> None:
        """Close the trackers after Ctrl-C or a failure. W&B's client would leave its temporary files behind."""
        for feed in self.feeds:
            feed.copy.abandon()

    def _use_submission(self, submission: Submission) -> None:
        self.submission, spec = submission, submission.spec()
        self.feeds = sync_trackers.feeds_for(submission, self._options, may_write=self._may_write)
        self.archive = Archive.from_spec(spec) if self._may_write else None
        if self.archive and sharing.shared_with(self._run) is not None and not permissions.may_write(self.archive.path):
            warn(f"{self.archive.path} is a colleague's archive, which only they can bring up to date.")
            self.archive = None
        self._pace = self.archive and ArchiveUpdater(
            self.archive, self._run, parse_seconds(spec.checkpoint.archive_every)
        )
        self._has_warned_of_live = False

    def _follow_change(self) -> None:
        self._run.check_claim()
        if (newest := self._run.require_submission()) != self.submission:
            say(f"The run goes on as submission {newest.number}.")
            sync_trackers.finish_or_warn(self.feeds)
            self._use_submission(newest)

    def _warn_if_live_ignored(self) -> None:
        if not self._has_warned_of_live and sync_trackers.is_live_ignored(self.submission, self.feeds, self._options):
            self._has_warned_of_live = True
            change = command_line("submit", self._run.path, "wandb.live=true")
            warn(f"--live has no effect while the job, or another sync, feeds this W&B run. For the job: {change}")


def _begin_writing(run: Run, options: TrackerOptions, stack: ExitStack) -> bool:
    """Take on the run's umask. Return False for a user who may only read the run, and asks only for TensorBoard."""
    try:
        stack.enter_context(sharing.writing_to(run))
    except InputError as error:
        if options.ask_for_wandb or not options.tensorboard:
            raise InputError(f"{error}\nWithout that, `sync` can only do --tensorboard DIR.") from None
        say(f"You may not write to {run.path}, so only TensorBoard's files are brought up to date.")
        return False
    return True


def _require_work(syncer: _Sync) -> None:
    spec = syncer.submission.spec()
    if not spec.checkpoint.archive and spec.data.stage == "none" and not syncer.feeds:
        if spec.wandb.project and is_wandb_disabled(spec):
            raise InputError("There is nothing to sync: WANDB_MODE is disabled, in this shell or in the spec's env.")
        raise InputError(
            f"There is nothing to sync: {spec.name} has none of wandb.project, tensorboard.dir, checkpoint.archive "
            "and data.stage. For W&B add --project NAME, and for TensorBoard --tensorboard DIR."
        )
    if syncer.archive and syncer.archive.path == syncer.submission.run.path:
        raise InputError(f"{syncer.archive.path} is the archive itself. Name the run.")


def update_archive(run: Run, archive: Archive) -> list[int]:
    """Return the steps that were copied. If the run's own job is copying, wait for it."""
    while (steps := _with_progress(partial(archive.update, run))) is None:
        time.sleep(_POLL_SECONDS)
    return steps


def _with_progress(update: Callable[[ProgressCallback], list[int] | None]) -> list[int] | None:
    with byte_progress("archiving") as report:
        steps = update(report)
    for step in steps or ():
        say(f"Archived step {step}.")
    return steps


def _restage(submission: Submission) -> int:
    """Copy again the staged files that are gone, unless the run has ended. Return the bytes that were copied."""
    if submission.state().has_ended:
        return 0
    with byte_progress("staging") as report:
        copied_bytes = delivery.refresh(submission, report, on_login_node=True)
    if copied_bytes:
        say(f"Staged {format_bytes(copied_bytes)} again.")
    return copied_bytes
