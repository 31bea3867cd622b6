"""Follows runs without pestering Slurm's controller."""

import time
from collections.abc import Iterable

from staffel.cluster.scheduler import slurm
from staffel.report.run_state import ACTIVE, standing
from staffel.run.directory import Run, Submission
from staffel.run.journal import Follower

_LONGEST_PAUSE_SECONDS = 60
# After these, what Slurm said before may contradict the events.
_JOB_EVENTS = {"submitted", "queued", "job", "handed_over", "released", "abandoned", "left", "terminated"}


class EndWatch:
    """The events tell of most ends at once. Slurm is asked ever more rarely, for the ends that leave none."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._events = Follower(submission.run.events.path, from_end=True)
        self._pause_seconds = 1.0
        self._next_question = 0.0

    def has_ended(self) -> bool:
        """A change makes a new submission, and the run goes on in that."""
        if any(event["event"] in ("ended", "terminated") for event in self._events.new_records()):
            self._pause_seconds, self._next_question = 1.0, 0.0
        if time.monotonic() < self._next_question:
            return False
        self._next_question = time.monotonic() + self._pause_seconds
        self._pause_seconds = min(self._pause_seconds * 1.2, _LONGEST_PAUSE_SECONDS)
        self._submission.run.check_claim()
        newest = self._submission.run.last_submission() or self._submission
        return standing(newest).state not in (*ACTIVE, "unknown")


class RareQuestions:
    """Keeps Slurm's answers for a minute, unless a run's events show that its jobs have changed."""

    def __init__(self) -> None:
        self._events: dict[Run, Follower] = {}
        self._answers, self._asked = slurm.Answers(), time.monotonic()

    def answers_for(self, runs: Iterable[Run]) -> slurm.Answers:
        has_news = [self._has_news(run) for run in runs]
        if any(has_news) or time.monotonic() - self._asked >= _LONGEST_PAUSE_SECONDS:
            self.forget()
        return self._answers

    def forget(self) -> None:
        self._answers, self._asked = slurm.Answers(), time.monotonic()

    def _has_news(self, run: Run) -> bool:
        try:
            if run not in self._events:
                self._events[run] = Follower(run.events.path, from_end=True)
                return True
            return any(event["event"] in _JOB_EVENTS for event in self._events[run].new_records())
        except OSError:
            return False
