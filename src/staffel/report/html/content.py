"""Reads from a run directory all that its report tells."""

import dataclasses
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from staffel.errors import StaffelError
from staffel.report.goodput import Ledger, account
from staffel.report.html.metric_summary import Digest
from staffel.report.job_history import ENDINGS, Chronicle, chronicle
from staffel.report.run_state import Standing, standing
from staffel.run.directory import Run, Submission
from staffel.spec.schema.trainer import Spec
from staffel.spec.secret_detection import Censor
from staffel.supervise.job.history import Event

# Dull in a list, or shown in a place of their own.
_ROUTINE = {
    *("queued", "handed_in", "inherited", "process", "job", "attempt", "launched", "image", "versions", "pinned"),
    *("probed", "initialised", "resumed", "saved", "archived", "pruned", "thinned", "export_started", "uploading"),
    *(*ENDINGS, "handed_over", "released", "left"),
}
_NO_FAULT = ("time-limit", "preempted", "cancelled")


@dataclass(frozen=True)
class Story:
    run: Run
    spec: Spec
    standing: Standing
    events: list[Event]
    digest: Digest
    chronicle: Chronicle
    ledger: Ledger
    stored: dict[str, Any]  # The spec as its file has it.
    sources: dict[int, dict[str, Any]]
    censor: Censor

    def named(self, *names: str) -> list[Event]:
        return [event for event in self.events if event["event"] in names]

    @property
    def notable(self) -> list[Event]:
        return [event for event in self.events if event["event"] not in _ROUTINE]

    @property
    def failures(self) -> list[Event]:
        return [event for event in self.events if is_failure(event)]

    @property
    def step(self) -> int:
        """A branch stands at its parent's step before it has trained."""
        return self.digest.step or next((event.get("step") or 0 for event in self.named("branched")), 0)


def is_failure(event: Event) -> bool:
    return event["event"] == "setback" and event.get("cause") not in _NO_FAULT


def read_story(run: Run) -> Story:
    last = run.submitted()
    where, spec, now = standing(last), last.spec(), time.time()
    events = run.events.read()
    digest = Digest(run.metrics.path, {event["step"] for event in events if event["event"] == "saved"})
    submissions = [run.submission(number) for number in range(1, run.next_submission().number)]
    stored = _each(submissions, "spec")

    @cache
    def spec_of(number: int) -> Spec:
        return run.submission(number).spec() if number in stored else spec

    story = chronicle(events, digest.attempts)
    changes = {each.number for each in submissions if each.has("takeover")}
    ledger = account(story, spec_of, changes, where.state, now)
    sources = _each(submissions, "source")
    censor = Censor(
        [*stored.values(), *(dataclasses.asdict(spec_of(it.number)) for it in submissions if it.secrets.exists())]
    )
    return Story(run, spec, where, events, digest, story, ledger, stored[last.number], sources, censor)


def _each(submissions: Sequence[Submission], name: str) -> dict[int, dict[str, Any]]:
    """A purge may have taken the older ones."""
    found = {}
    for submission in submissions:
        with suppress(OSError, StaffelError):
            found[submission.number] = submission.read(name)
    return found
