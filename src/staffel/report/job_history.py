"""Divides a run's time into jobs and attempts. A job that dies records no end, so its last sign of life ends it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from staffel.report.html.metric_summary import AttemptSteps
from staffel.report.size_history import launched_nodes
from staffel.run import events
from staffel.run.events import Event
from staffel.run.state import RunState

# A job records "stopped" only after one of these. Otherwise `staffel stop` recorded it, when only a successor was left.
_BEFORE_A_STOP = (events.TrainingEnded, events.JobStarted, events.Failure, events.Terminated)
_STARTS = (events.JobStarted, events.AttemptStarted)


@dataclass
class AttemptPeriod:
    number: int
    submission: int
    steps: AttemptSteps
    events: list[Event] = field(default_factory=list)  # Only those that its own job has recorded.

    @property
    def state(self) -> RunState:
        return RunState(self.events)

    @property
    def nodes(self) -> int | None:
        """The number of nodes on which it has started ranks, or None if it has not."""
        return launched_nodes(self.state, self.number)

    @property
    def start(self) -> float:
        return self.events[0].time

    @property
    def end(self) -> float:
        return max(self.events[-1].time, self.steps.last_time)


@dataclass
class JobPeriod:
    id: str | None  # None without Slurm.
    nodes: str | None  # As a Slurm host list.
    events: list[Event] = field(default_factory=list)
    attempts: list[AttemptPeriod] = field(default_factory=list)
    after: list[Event] = field(default_factory=list)  # The events between its last sign of life and the next job.
    is_live: bool = False

    @property
    def start(self) -> float:
        return self.events[0].time

    @property
    def end(self) -> float:
        return max([self.events[-1].time, *(attempt.end for attempt in self.attempts)])

    @property
    def has_recorded_end(self) -> bool:
        """Whether the job's last event says that it trains no more, or that the run has ended."""
        return isinstance(self.events[-1], events.LetGo | events.Ended)


@dataclass(frozen=True)
class JobHistory:
    before: list[Event]  # The events before the first job.
    jobs: list[JobPeriod]

    @property
    def attempts(self) -> list[AttemptPeriod]:
        return [attempt for job in self.jobs for attempt in job.attempts]


def job_history(state: RunState, steps_by_attempt: Mapping[int, AttemptSteps], *, is_running: bool) -> JobHistory:
    history = JobHistory([], [])
    for event in state.events:
        if isinstance(event, _STARTS) and (not history.jobs or _starts_next_job(event, history.jobs[-1])):
            history.jobs.append(JobPeriod(event.job_id, event.nodes if isinstance(event, events.JobStarted) else None))
        if not history.jobs:
            history.before.append(event)
            continue
        job = history.jobs[-1]
        if isinstance(event, events.AttemptStarted):
            steps = steps_by_attempt.get(event.attempt, AttemptSteps())
            job.attempts.append(AttemptPeriod(event.attempt, event.submission, steps))
        _add_event(event, job)
    if history.jobs:
        history.jobs[-1].is_live = is_running and not history.jobs[-1].has_recorded_end
    return history


def _starts_next_job(start: events.JobEvent, job: JobPeriod) -> bool:
    if start.job_id != job.id:
        return True
    # The same job can go on with a changed submission. A local job has no id, so only its events can tell.
    is_resubmitted = start.submission != job.events[-1].submission
    was_changed = RunState([*job.events[-3:], *job.after]).has(events.Superseded, events.FellBack)
    return job.id is None and (job.has_recorded_end or (is_resubmitted and not was_changed))


def _add_event(event: Event, job: JobPeriod) -> None:
    if not isinstance(event, _STARTS) and not _is_sign_of_life(event, job):
        return job.after.append(event)
    job.events.append(event)
    job.after.clear()
    if job.attempts and event.attempt == job.attempts[-1].number:
        job.attempts[-1].events.append(event)


def _is_sign_of_life(event: Event, job: JobPeriod) -> bool:
    if job.has_recorded_end or isinstance(event, events.Queued | events.Inherited):
        return False
    if isinstance(event, events.Ended):
        is_expected = event.state != "stopped" or RunState(job.events[-3:]).has(*_BEFORE_A_STOP)
        return is_expected and event.submission == job.events[-1].submission
    if isinstance(event, events.JobEvent):
        return event.job_id == job.id
    return bool(job.attempts) and event.attempt == job.attempts[-1].number
