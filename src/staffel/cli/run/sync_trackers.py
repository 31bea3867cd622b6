"""Feeds W&B and TensorBoard for `staffel sync`."""

import importlib
import importlib.util
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from staffel.bundled.extras import install_extra
from staffel.cli.display.output import command_line, say, warn
from staffel.errors import InputError, StaffelError
from staffel.run.directory import Submission
from staffel.submit.checks.wandb_setup import project_fault
from staffel.system import permissions
from staffel.tracking.feeds import Feed, is_wandb_disabled, tensorboard_feed, wandb_feed, wandb_place

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class TrackerOptions:
    """The command line's options for W&B and TensorBoard."""

    project: str | None
    entity: str | None
    tensorboard: str | None
    live: bool

    @property
    def ask_for_wandb(self) -> bool:
        return bool(self.project or self.entity or self.live)


def feeds_for(submission: Submission, options: TrackerOptions, *, may_write: bool) -> list[Feed]:
    """Return the feeds that the spec and the options ask for. W&B needs `may_write`, since uploads are recorded."""
    directory = options.tensorboard or submission.spec().tensorboard.dir
    feeds = [tensorboard_feed(submission, directory)] if directory else []
    if not may_write or not (place := wandb_place(submission, options.project, options.entity)):
        if options.ask_for_wandb and is_wandb_disabled(submission.spec()):
            raise InputError("WANDB_MODE is disabled, in this shell or in the spec's env. Unset it.")
        if options.ask_for_wandb:
            raise InputError("Name the W&B project with --project.")
        return feeds
    if fault := project_fault(place.project):
        raise InputError(fault)
    with permissions.using_own_umask():
        if not importlib.util.find_spec("wandb") and install_extra("wandb"):
            importlib.invalidate_caches()
    return [*feeds, wandb_feed(submission, place, warn, live=options.live)]


def is_live_ignored(submission: Submission, feeds: Sequence[Feed], options: TrackerOptions) -> bool:
    is_busy = any(feed.is_busy for feed in feeds if feed.copy.name == "wandb")
    return options.live and is_busy and not submission.spec().wandb.live


def finish_or_warn(feeds: Sequence[Feed]) -> None:
    """Bring the feeds up to date and close them, without waiting for another process or raising at a failure."""
    for feed in feeds:
        try:
            feed.finish()
        except StaffelError as error:
            warn(str(error))


def finish(submission: Submission, feeds: Sequence[Feed]) -> tuple[dict[str, Any], list[str]]:
    """Finish each feed, even if another fails. Return what each tracker holds, and the failures' messages."""
    outcomes: dict[str, Any] = {"wandb": None, "tensorboard": None}
    failures = []
    for feed in feeds:
        try:
            outcomes[feed.copy.name] = _finish(submission, feed)
        except StaffelError as error:
            failures.append(f"{error} Nothing is lost: the next sync goes on from there.")
    return outcomes, failures


def _finish(submission: Submission, feed: Feed) -> dict[str, Any]:
    is_first_try = True
    while not feed.finish():
        if not submission.state().has_ended:
            say(f"{feed.copy.title}: the run's job, or another sync, is keeping it up to date.")
            return {"busy": True}
        # That one is about to leave, and may not have got to the end.
        if is_first_try:
            say(f"{feed.copy.title}: waiting for the run's job, or another sync.")
        is_first_try = False
        time.sleep(_POLL_SECONDS)
    _print_outcome(submission, feed.copy.title, outcome := feed.copy.outcome())
    return {**outcome, "busy": False}


def _print_outcome(submission: Submission, title: str, outcome: dict[str, Any]) -> None:
    say(f"{title}: up to step {outcome['step']:,} in {outcome.get('url') or outcome['dir']}")
    if outcome.get("waiting_steps"):
        say(
            f"Steps {outcome['step'] + 1:,} to {outcome['step'] + outcome['waiting_steps']:,} may still be replayed, "
            f"and wait for a checkpoint. To upload them now: {command_line('sync', submission.run.path, '--live')}"
        )
    if "id" in outcome and outcome["dir"]:
        say("That is an offline run, which `wandb sync` uploads.")
