"""Where a run's wall time and GPU hours went.

A cause gets only time for which there is evidence: an interval between two events that say what went on in it, or
seconds that the trainer measured. What is left over stays unexplained.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from staffel.report.job_history import ENDINGS, Attempt, Chronicle, Job
from staffel.spec.notation import expand_hosts
from staffel.spec.schema.trainer import Spec
from staffel.supervise.job.history import Event

CAUSES = (
    *("training", "validation", "saves", "between_steps", "repeated_steps", "start_up", "shut_down"),
    *("hangs", "failures", "queue", "stopped", "idle_spares", "unexplained"),
)
# A live run whose last line is younger than this many steps is simply within its next one.
_LIVE_STEPS, _LIVE_SECONDS = 10, 60


@dataclass
class Span:
    cause: str
    start: float
    end: float


@dataclass
class Ledger:
    start: float
    end: float
    spans: list[Span] = field(default_factory=list)  # From start to end. "training" covers all between two steps too.
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))
    gpu_hours: dict[str, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))  # Ranks', without GPUs.

    @property
    def wall_seconds(self) -> float:
        return self.end - self.start

    @property
    def total_gpu_hours(self) -> float:
        return sum(self.gpu_hours.values())

    def share(self, cause: str) -> float:
        return self.seconds[cause] / self.wall_seconds if self.wall_seconds else 0.0

    def gpu_share(self, cause: str) -> float:
        return self.gpu_hours[cause] / self.total_gpu_hours if self.total_gpu_hours else 0.0


def account(
    story: Chronicle, spec_of: Callable[[int], Spec], changes: Collection[int], state: str, now: float
) -> Ledger:
    """From the first submit to the last sign of life, or to `now` for a run that is queued or running.

    `changes` are the submissions that were made while the run was one of those.
    """
    start = story.before[0]["time"] if story.before else story.jobs[0].start if story.jobs else now
    clerk = _Clerk(Ledger(start, start), spec_of, changes)
    clerk.wait(story.before, "stopped")
    for job in story.jobs:
        clerk.until(job.start, clerk.waiting_for)
        clerk.work(job, now if state == "running" and job is story.jobs[-1] and not job.has_let_go else None)
        clerk.wait(job.after, "stopped" if job.events[-1]["event"] == "ended" or job.id is None else "queue")
    if state == "queued" or (state == "running" and (not story.jobs or story.jobs[-1].has_let_go)):
        clerk.until(now, clerk.waiting_for)
    return clerk.ledger


class _Clerk:
    """Books time up to a moment. It never goes back, so clocks that differ a little count nothing twice."""

    def __init__(self, ledger: Ledger, spec_of: Callable[[int], Spec], changes: Collection[int]) -> None:
        self.ledger, self._spec_of, self._changes = ledger, spec_of, changes
        self.waiting_for = "stopped"
        self._working_gpus = self._idle_gpus = 0

    def until(self, time: float, cause: str, measured: Mapping[str, float] | None = None) -> None:
        ledger = self.ledger
        seconds = max(0.0, time - ledger.end)
        parts = {**measured, "unexplained": seconds - sum(measured.values())} if measured else {cause: seconds}
        for name, part in parts.items():
            ledger.seconds[name] += part
            ledger.gpu_hours[name] += part * self._working_gpus / 3600
        ledger.gpu_hours["idle_spares"] += seconds * self._idle_gpus / 3600
        if seconds and ledger.spans and ledger.spans[-1].cause == cause:
            ledger.spans[-1].end = time
        elif seconds:
            ledger.spans.append(Span(cause, ledger.end, time))
        ledger.end = max(ledger.end, time)

    def wait(self, events: Sequence[Event], waiting_for: str) -> None:
        """While no job has the run."""
        self.waiting_for, self._working_gpus, self._idle_gpus = waiting_for, 0, 0
        for event in events:
            if event["event"] == "ended" and self.waiting_for != "stopped":
                self.until(event["time"], self.waiting_for)
                self.waiting_for = "stopped"
            elif event["event"] == "submitted":
                # Otherwise the chain ended at some unknown time, as when a person cancels a waiting job.
                is_known = self.waiting_for != "queue" or event.get("submission") in self._changes
                self.until(event["time"], self.waiting_for if is_known else "unexplained")
                self.waiting_for = "queue" if self._spec_of(event.get("submission", 0)).on_slurm else "start_up"

    def work(self, job: Job, now: float | None) -> None:
        self._allocate(job, job.events[0].get("submission", 0))
        for attempt in job.attempts:
            self.until(attempt.start, "start_up")
            self._allocate(job, attempt.submission)
            self._attempt(attempt)
        last = job.attempts[-1] if job.attempts else None
        if last and not last.named("setback", "rollback", *ENDINGS):
            self._cut_short(job, last, now)
        else:
            has_left = job.has_let_go or bool(last and last.named("finished", "stopped", "paused"))
            self.until(now or job.end, "shut_down" if has_left else "start_up")

    def _allocate(self, job: Job, submission: int) -> None:
        spec = self._spec_of(submission)
        nodes, node = spec.allocated_nodes, spec.site.node
        with suppress(KeyError, ValueError):
            nodes = len(expand_hosts(job.events[0]["nodes"]))
        each = node.gpus if node.gpus and node.exclusive else spec.job.ranks_per_node
        self._working_gpus, self._idle_gpus = spec.ranks, max(0, nodes * each - spec.ranks) if job.id else 0

    def _attempt(self, attempt: Attempt) -> None:
        if attempt.steps.count:
            self._steps(attempt)
        else:
            signs = [it["time"] for it in attempt.events if it["event"] not in ("setback", "rollback", *ENDINGS)]
            self.until(max(signs), "start_up")
        for event in attempt.named("rollback", "setback", *ENDINGS):
            if event["event"] != "setback":
                self.until(event["time"], "repeated_steps" if event["event"] == "rollback" else "saves")
            elif attempt.named("rollback", *ENDINGS):
                self.until(event["time"], "shut_down")
            else:
                self.until(event["time"], "hangs" if event.get("cause") == "hang" else "failures")
        if attempt.named(*ENDINGS):
            self.until(attempt.end, "shut_down")

    def _steps(self, attempt: Attempt) -> None:
        steps, stalls = attempt.steps, _save_stalls(attempt)
        all_seconds = steps.kept_seconds + steps.repeated_seconds
        # The first step compiles kernels and opens connections.
        usual = (all_seconds - steps.first_seconds) / (steps.count - 1) if steps.count > 1 else steps.first_seconds
        warm_up = max(0.0, steps.first_seconds - usual)
        self.until(steps.first_time - steps.first_seconds + warm_up, "start_up")
        saves = min(steps.pause_seconds, sum(each for step, each in stalls.items() if step != steps.last_step))
        measured = {
            "training": steps.kept_seconds,
            "repeated_steps": steps.repeated_seconds,
            "validation": steps.validation_seconds,
            "saves": saves,
            "between_steps": steps.pause_seconds - saves,
        }
        measured["training" if steps.repeated < steps.count else "repeated_steps"] -= warm_up
        self._split_by_repeats(attempt, measured)
        self.until(steps.last_time + stalls.get(steps.last_step, 0), "saves")

    def _split_by_repeats(self, attempt: Attempt, measured: Mapping[str, float]) -> None:
        """The repeated steps are an attempt's last. The timeline shows them at their share of its length."""
        steps, spans = attempt.steps, self.ledger.spans
        start = self.ledger.end
        self.until(steps.last_time, "training" if steps.repeated < steps.count else "repeated_steps", measured)
        if 0 < steps.repeated < steps.count and steps.last_time > start:
            spans[-1].end -= (steps.last_time - start) * steps.repeated / steps.count
            spans.append(Span("repeated_steps", spans[-1].end, steps.last_time))

    def _cut_short(self, job: Job, attempt: Attempt, now: float | None) -> None:
        """Neither the ranks nor the supervisor said why this attempt ended. It may not have."""
        steps = attempt.steps
        if job.events[-1]["event"] == "abandoned" or job.events[-1].get("state") == "failed":
            self.until(job.end, "failures")
        elif not steps.count:
            self.until(now or job.end, "start_up")
        else:
            # A save is written beside the steps, and may be committed after the last one.
            self.until(attempt.end, "between_steps" if now else "failures")
            patience = max(_LIVE_SECONDS, _LIVE_STEPS * (steps.kept_seconds + steps.repeated_seconds) / steps.count)
            self.until(now if now and now - steps.last_time > patience else job.end, "unexplained")


def _save_stalls(attempt: Attempt) -> dict[int, float]:
    """How long each step's saves held up the ranks. That includes any wait for the save before."""
    stalls: dict[int, float] = {}
    for save in attempt.named("saved"):
        step, blocked = save["step"], save.get("blocked_seconds", 0)
        let_go = save["time"] - save.get("seconds", 0) + blocked
        stalls[step] = max(blocked, let_go - attempt.steps.times_of_saved.get(step, let_go))
    return stalls
