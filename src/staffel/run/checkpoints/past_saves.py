"""Finds evidence that a run has saved or been changed. It looks in several places, since any file may be lost."""

import re
from collections.abc import Iterator
from contextlib import suppress

from staffel.run.directory import Run
from staffel.run.events import AttemptStarted, Branched, Saved
from staffel.run.files.journal import last_bytes

_SAVED_IN_LOG = re.compile(rb"^saved step (\d+)$", re.MULTILINE)
_LOG_BYTES = 1 << 24


def checkpoint_evidence(run: Run) -> str | None:
    """Return a phrase that says why the run has, or may have had, a checkpoint. None means that it may start afresh."""
    return next(_traces_of_checkpoints(run), None)


def lost_submission(run: Run) -> int | None:
    """Return the number of the newest submission if the events or `spec.json` name it and its directory is gone."""
    numbers = [event.submission for event in run.state().events]
    with suppress(OSError, ValueError):
        numbers.append(int((run.path / "spec.json").readlink().parent.name))
    newest = max(numbers, default=0)
    return newest if newest >= run.next_submission().number else None


def _traces_of_checkpoints(run: Run) -> Iterator[str]:
    state = run.state()
    saves: list[Saved | Branched] = state.all(Saved, Branched)
    for event in reversed(saves):
        if isinstance(event, Saved) or event.submission not in state.withdrawn_submissions:
            yield f"step {event.step} was saved, and is gone"
    for path in (*run.checkpoints.glob("step_*"), *run.checkpoints.glob("set-aside/*"), *run.exports.glob("step_*")):
        yield f"the run has {path.relative_to(run.path)}"
    for number in range(run.last_attempt(), 0, -1):
        for step in reversed(_SAVED_IN_LOG.findall(last_bytes(run.rank_log(number, 0), _LOG_BYTES))):
            yield f"the log of attempt {number} says that step {int(step)} was saved"
    recorded = {event.attempt for event in state.all(AttemptStarted)}
    for line in reversed(run.metrics.recent()):
        if line["attempt"] not in recorded:
            yield f"metrics.jsonl reaches step {line['step']}, and events.jsonl has lost that attempt"
