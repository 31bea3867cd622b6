"""Whether a running job gets on. Its watchdog acts first, so this is for when that has failed too."""

from collections.abc import Sequence
from contextlib import suppress

from staffel.errors import StaffelError
from staffel.report.status.run_status import Status, present_events
from staffel.report.status.times import span
from staffel.run.directory import Submission
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.trainer import Spec
from staffel.supervise.attempt.timeouts import Patience
from staffel.supervise.job.history import Event
from staffel.supervise.job.job_chain import Relay

# For the watchdog to act, and for another host's writes to show here.
_GRACE_SECONDS = 300
_SILENCES = 4
# A copy shows in no event until it ends, and the supervisor ends one that stands still.
_STARTS_FOR_A_COPY = 4
_FRUITLESS_ATTEMPTS = 4
_STARTING = {"job", "process", "attempt", "recalled", "staged", "launched", "pinned", "probed", "setback"}
_STARTING |= {"resumed", "initialised", "rollback", "paused", "yielded"}
_ENDING = {"finished", "stopped"}


def stall(submission: Submission, status: Status, events: Sequence[Event], now: float) -> str | None:
    spec = submission.spec()
    if status.job_id and not any(it["event"] == "job" and it["job_id"] == status.job_id for it in events):
        return _in_setup(submission, status.job_id, spec, now)
    if silent_seconds := _without_pulse(submission, status.job_id, spec, now):
        return f"Job {status.job_id} runs, but its supervisor has been silent for {span(silent_seconds)}."
    sign = next((it for it in reversed(events) if it["event"] in _STARTING | _ENDING), None)
    is_training = status.last_step_time is not None and (sign is None or status.last_step_time > sign["time"])
    saves = [event for event in events if event["event"] == "saved"]
    patience, saved = Patience(spec, saves, None), saves[-1]["time"] if saves else 0.0
    if is_training:
        # From here, a step cannot be told from the validation or the save that follows it.
        allowed = patience.seconds(("step", "validation", "save"), _step_seconds(submission))
        idle = now - max(status.last_step_time or 0.0, saved)
        return f"No step for {span(idle)}, since step {status.step:,}." if idle > allowed + _GRACE_SECONDS else None
    # What follows the end is the archive's last copy, which the job bounds itself.
    if sign is None or (sign["event"] in _ENDING and spec.checkpoint.archive):
        return None
    allowed = patience.seconds(("load", "first step"), _step_seconds(submission))
    if sign["event"] in ("attempt", "recalled", "staged") and (spec.data.stage != "none" or spec.checkpoint.archive):
        allowed *= _STARTS_FOR_A_COPY
    if (idle := now - max(sign["time"], saved)) > allowed + _GRACE_SECONDS:
        doing = "ending" if sign["event"] in _ENDING else "starting"
        return f"It is {doing}, and has got no further for {span(idle)}, since the event `{sign['event']}`."
    return None


def fruitless(submission: Submission, status: Status) -> str | None:
    """Each restart is a sign of life, so a run that only restarts never stalls."""
    since = status.last_step_time or 0.0
    setbacks = [it for it in present_events(submission) if it["event"] == "setback" and it["time"] > since]
    # The first of them ended the attempt that made the last step.
    if (count := len(setbacks) - bool(since)) < _FRUITLESS_ATTEMPTS:
        return None
    return f"{count} starts in a row made no step. The last: {setbacks[-1]['detail']}"


def _in_setup(submission: Submission, job_id: str, spec: Spec, now: float) -> str | None:
    """Only Slurm knows since when."""
    with suppress(StaffelError):
        started = next((job.start_time for job in Relay(submission).jobs() if job.id == job_id), None)
        if started and now - started > parse_seconds(spec.job.start_timeout) + _GRACE_SECONDS:
            return f"Job {job_id} has run for {span(now - started)}, and has not got past its prolog and job.setup."
    return None


def _without_pulse(submission: Submission, job_id: str | None, spec: Spec, now: float) -> float:
    with suppress(OSError, ValueError):
        seconds = now - float(submission.run.pulse(job_id).read_text()) if job_id else 0.0
        if seconds > _SILENCES * parse_seconds(spec.site.network.silence) + _GRACE_SECONDS:
            return seconds
    return 0.0


def _step_seconds(submission: Submission) -> float:
    return max((line.get("step_seconds") or 0.0 for line in submission.run.metrics.recent()[-20:]), default=0.0)
