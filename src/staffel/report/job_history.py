"""Sorts a run's events into jobs and attempts. A job that dies records no end, so its last sign of life stands in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from staffel.report.html.metric_summary import Steps
from staffel.supervise.job.history import Event

# The ranks' own last words.
ENDINGS = ("finished", "stopped", "paused", "yielded")
_LETTING_GO = ("ended", "handed_over", "released", "abandoned", "left")
# After any other, an `ended` that says "stopped" is a person's, who found the job gone and its successor waiting.
_BEFORE_A_STOP = (*ENDINGS, "job", "setback", "terminated")
_STARTS = ("job", "attempt")


@dataclass
class Attempt:
    number: int
    submission: int
    steps: Steps
    events: list[Event] = field(default_factory=list)  # Recorded by its own job.
    setback: Event | None = None  # Perhaps recorded by the next one.

    @property
    def start(self) -> float:
        return self.events[0]["time"]

    @property
    def end(self) -> float:
        return max(self.events[-1]["time"], self.steps.last_time)

    def named(self, *names: str) -> list[Event]:
        return [event for event in self.events if event["event"] in names]


@dataclass
class Job:
    id: str | None  # None for a local run's.
    events: list[Event] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    after: list[Event] = field(default_factory=list)  # From its last sign of life to the next job.

    @property
    def start(self) -> float:
        return self.events[0]["time"]

    @property
    def end(self) -> float:
        return max([self.events[-1]["time"], *(attempt.end for attempt in self.attempts)])

    @property
    def has_let_go(self) -> bool:
        return self.events[-1]["event"] in _LETTING_GO


@dataclass(frozen=True)
class Chronicle:
    before: list[Event]  # The first job.
    jobs: list[Job]

    @property
    def attempts(self) -> list[Attempt]:
        return [attempt for job in self.jobs for attempt in job.attempts]


def chronicle(events: Sequence[Event], steps: Mapping[int, Steps]) -> Chronicle:
    found, attempts = Chronicle([], []), dict[int, Attempt]()
    for event in events:
        if _starts_job(event, found.jobs[-1] if found.jobs else None):
            found.jobs.append(Job(event.get("job_id")))
        if not found.jobs:
            found.before.append(event)
            continue
        job, number = found.jobs[-1], event.get("attempt") or 0
        if event["event"] == "attempt":
            attempts[number] = Attempt(number, event.get("submission", 0), steps.get(number, Steps()))
            job.attempts.append(attempts[number])
        if event["event"] == "setback" and number in attempts:
            attempts[number].setback = event
        _file(event, job)
    return found


def _starts_job(event: Event, job: Job | None) -> bool:
    if event["event"] not in _STARTS:
        return False
    if job is None or event.get("job_id") != job.id:
        return True
    # A job can go on with a changed submission. A local one has no id to show that by.
    is_resubmitted = event.get("submission") != job.events[-1].get("submission")
    was_changed = any(each["event"] in ("superseded", "fell_back") for each in (*job.events[-3:], *job.after))
    return job.id is None and (job.has_let_go or (is_resubmitted and not was_changed))


def _file(event: Event, job: Job) -> None:
    if job.events and event["event"] not in _STARTS and not _is_sign_of_life(event, job):
        return job.after.append(event)
    job.events.append(event)
    job.after.clear()
    if job.attempts and event.get("attempt") == job.attempts[-1].number:
        job.attempts[-1].events.append(event)


def _is_sign_of_life(event: Event, job: Job) -> bool:
    if job.has_let_go or event["event"] in ("queued", "inherited"):
        return False
    if event["event"] == "ended":
        last = job.events[-1]
        is_expected = event.get("state") != "stopped" or any(it["event"] in _BEFORE_A_STOP for it in job.events[-3:])
        return is_expected and event.get("submission") == last.get("submission")
    if "job_id" in event:
        return event["job_id"] == job.id
    return any(event.get("attempt") == attempt.number for attempt in job.attempts[-1:])
