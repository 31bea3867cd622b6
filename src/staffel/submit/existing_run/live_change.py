"""Works out how a submission takes over from one that is queued or running."""

from collections.abc import Mapping

from staffel.cluster.script import sbatch_options
from staffel.cluster.sites.pinning import Pin
from staffel.errors import InputError
from staffel.report.submission_status import SubmissionStatus
from staffel.run.directory import Submission
from staffel.run.takeover import Takeover, fallback_submissions
from staffel.spec.schema.trainer import Spec
from staffel.supervise.live_change import fallback

# A job does its work without these, and the next one gets them.
_CAN_WAIT = {"mail-user", "mail-type"}
_CAN_WAIT_ONCE_RUNNING = {"time", "time-min", "switches", "begin", "hold", "nice", "dependency"}


def plan_takeover(
    last: Submission, now: SubmissionStatus, spec: Spec, options: Mapping[str, str], *, is_changed: bool
) -> Takeover:
    """Return how a submission with this spec and these sbatch options takes over from `last`."""
    old = last.spec()
    if last.run.stop_file.exists():
        raise InputError("The run is stopping. Submit again once it has, which `staffel stop --wait` waits for.")
    if old.site.name != spec.site.name or not (spec.on_slurm or last.is_ours):
        raise InputError(f"The run is {now.state} at {old.site.name}. End it with `staffel stop --wait` first.")
    queued_by = _queued_by(last, now.job_id)
    if queued_by.is_ours and not _needs_another_job(_queued_options(queued_by), dict(options), now):
        return Takeover("in-job", last.number, now.job_id, queued_by.number)
    if now.state == "queued":
        return Takeover("next-job", last.number, None, queued_by.number)
    # A change that is waiting to be taken up stays as urgent as it was.
    is_urgent = is_changed or queued_by.is_ours or last.yield_file.exists() or _is_waiting_change(last)
    return Takeover("next-job" if is_urgent else "after-job", last.number, now.job_id, queued_by.number)


def _needs_another_job(old: dict[str, str], new: dict[str, str], now: SubmissionStatus) -> bool:
    can_wait = _CAN_WAIT | (_CAN_WAIT_ONCE_RUNNING if now.state == "running" else set())
    return any(old.get(name) != new.get(name) for name in (old | new).keys() - can_wait)


def _queued_options(submission: Submission) -> dict[str, str]:
    """Return the sbatch options of the submission's script. Where they are not stored, they follow from its spec."""
    if submission.has("sbatch"):
        return submission.read("sbatch")
    return sbatch_options(submission.spec(), [Pin(**pin) for pin in submission.read("pinning")], submission)


def is_half_submitted(last: Submission, now: SubmissionStatus) -> bool:
    """Return whether a change's submit or staging job was cut short, so that submitting again must repeat it."""
    if not (takeover := Takeover.of(last)) or not last.launch_spec().on_slurm or not fallback.is_on_trial(last):
        return False
    is_unasked = takeover.how != "after-job" and not last.run.submission(takeover.follows).yield_file.exists()
    return (is_unasked and now.state == "running") or all(event["event"] != "handed_in" for event in last.events())


def current_step(last: Submission) -> int:
    """Return the step of a running run. After a restart it is back at its checkpoint, whatever the metrics say."""
    lines = last.run.metrics.recent()
    return lines[-1]["step"] if lines and lines[-1]["attempt"] == last.run.last_attempt() else 0


def _is_waiting_change(last: Submission) -> bool:
    takeover = Takeover.of(last)
    return bool(takeover and takeover.how != "after-job" and fallback_submissions(last))


def _queued_by(last: Submission, job_id: str | None) -> Submission:
    """Return the submission that queued the job. A job keeps its sbatch options through any number of changes."""
    if (takeover := Takeover.of(last)) and takeover.job_id == job_id:
        return last.run.submission(takeover.job_submission)
    queued = [event for event in last.run.events.read() if event["event"] == "queued" and event["job_id"] == job_id]
    return last.run.submission(queued[-1]["submission"]) if queued else last
