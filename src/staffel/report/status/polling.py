"""Polls runs without overloading Slurm's controller."""

import time
from collections.abc import Callable, Iterable

from staffel.cluster.scheduler import slurm
from staffel.report.submission_status import ACTIVE_STATES, query_status
from staffel.run import events
from staffel.run.directory import Run, Submission
from staffel.run.state import RunState

_LONGEST_PAUSE_SECONDS = 60
# After these events, Slurm's cached answers may be out of date.
_JOB_EVENTS = (events.Submitted, events.Queued, events.JobStarted, events.LetGo, events.Terminated)


class EndWatch:
    """Detects a run's end. Most ends record an event. To catch the others, it asks Slurm at growing intervals."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._new_events = submission.run.event_follower()
        self._pause_seconds = 1.0
        self._next_query = 0.0

    def has_ended(self) -> bool:
        """Whether the run's newest submission has ended, which after a change is not the constructor's submission."""
        if self._new_events().has(events.Ended, events.Terminated):
            self._pause_seconds, self._next_query = 1.0, 0.0
        if time.monotonic() < self._next_query:
            return False
        self._next_query = time.monotonic() + self._pause_seconds
        self._pause_seconds = min(self._pause_seconds * 1.2, _LONGEST_PAUSE_SECONDS)
        self._submission.run.check_claim()
        newest = self._submission.run.last_submission() or self._submission
        return query_status(newest).state not in (*ACTIVE_STATES, "unknown")


class SlurmAnswerCache:
    """Keeps Slurm's answers for a minute, unless a run's events show that its jobs have changed."""

    def __init__(self) -> None:
        self._followers: dict[Run, Callable[[], RunState]] = {}
        self._answers, self._answers_time = slurm.AnswerCache(), time.monotonic()

    def answers_for(self, runs: Iterable[Run]) -> slurm.AnswerCache:
        has_news = [self._has_news(run) for run in runs]
        if any(has_news) or time.monotonic() - self._answers_time >= _LONGEST_PAUSE_SECONDS:
            self.forget()
        return self._answers

    def forget(self) -> None:
        self._answers, self._answers_time = slurm.AnswerCache(), time.monotonic()

    def _has_news(self, run: Run) -> bool:
        try:
            if run not in self._followers:
                self._followers[run] = run.event_follower()
                return True
            return self._followers[run]().has(*_JOB_EVENTS)
        except OSError:
            return False
