"""What `submit` says of where a run comes from, how a change reaches it, and who else may steer it."""

from collections.abc import Iterator

from staffel.run import sharing
from staffel.run.takeover import Takeover
from staffel.submit.proposal import Proposal


def steering_lines(proposal: Proposal) -> Iterator[str]:
    if (origin := proposal.spec.init_from).path and proposal.origin:
        what = "the whole state" if origin.load == "all" else "the weights"
        yield f"{'Origin':8} {what} of {origin.path}" + (f" at step {origin.step:,}" if origin.step else "")
    if proposal.takeover:
        yield f"{'Takeover':8} {_how(proposal.takeover, is_running=proposal.live_step is not None)}"
    if proposal.group is not None:
        yield f"{'Group':8} anyone in {sharing.group_name(proposal.group)} may stop the run and take it over"


def _how(takeover: Takeover, *, is_running: bool) -> str:
    job = f"job {takeover.job_id}" if takeover.job_id else "the run"
    if takeover.how == "after-job":
        return f"{job} trains on to its end, and then your jobs follow"
    if not is_running:
        return f"{job} keeps its place in the queue" if takeover.job_id else "a new job replaces the queued one"
    if takeover.how == "in-job":
        return f"{job} finishes its step, saves, and goes on with the change"
    return f"this needs another allocation, so {job} finishes its step, saves and ends, and a new one queues"
