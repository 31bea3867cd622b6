"""Starts a proposal's job, in Slurm's queue or on this machine."""

import importlib.util
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from staffel.bundled.extras import install_extra
from staffel.cluster import wandb_access
from staffel.cluster.scheduler import slurm
from staffel.cluster.scheduler.inherited_variables import without_job_variables
from staffel.cluster.scheduler.interface import scheduler_for
from staffel.errors import InputError, NoAnswerError, StaffelError, StorageError
from staffel.run.directory import Submission
from staffel.run.takeover import Takeover, ask_to_yield
from staffel.spec.schema.trainer import Spec
from staffel.storage.copier import Copier, ProgressCallback
from staffel.submit import delivery
from staffel.submit.proposal import Proposal
from staffel.supervise.job.job_chain import JobChain
from staffel.supervise.job.outcome import Outcome
from staffel.supervise.live_change import fallback
from staffel.system import processes

_EARLIER_JOB_SECONDS, _EARLIER_JOB_PAUSE_SECONDS = 45, 2


def ensure_trainer(spec: Spec) -> None:
    """Where the ranks will run this very Python, it needs torch. In a clone, `launch/setup` installs it."""
    if spec.container.image or spec.job.python:
        return
    if wandb_access.jobs_upload(spec):
        install_extra("wandb")
    if install_extra("train"):
        return
    if missing := [name for name in ("torch", "megatron", "psutil") if not importlib.util.find_spec(name)]:
        raise InputError(
            f"{sys.executable} lacks {', '.join(missing)}. Install Staffel with its `train` extra, "
            "or set container.image or job.python."
        )


def await_earlier_jobs(proposal: Proposal, on_wait: Callable[[str], None]) -> list[slurm.Job]:
    """Return the jobs that Slurm has from a run which lay at this path before, once none of them runs.

    Such a job leaves when it sees that its run is gone, unless it has the Staffel of format 1.
    """
    submission, until = proposal.submission, time.monotonic() + _EARLIER_JOB_SECONDS
    for tries in itertools.count():
        try:
            known = scheduler_for(proposal.spec).jobs_under(submission.path.parent, os.geteuid())
        except NoAnswerError:
            return []
        # After a backup was put in a run's place, the jobs of its earlier submissions are still its own.
        jobs = [
            job
            for job in known
            if (name := Path(job.script).parent.name).isdecimal() and int(name) >= submission.number
        ]
        proposal.basis.check_still_holds(was_running=proposal.is_running)
        running = [job for job in jobs if not job.is_waiting and not job.has_ended]
        if not running or (time.monotonic() > until and not any(job.is_live for job in running)):
            break
        earlier = f"Job {running[0].id} still runs for an earlier run in {submission.run.path}."
        if time.monotonic() > until:
            raise InputError(f"{earlier} End it with `scancel {running[0].id}`, or use another run_dir.")
        if not tries:
            on_wait(f"{earlier} Waiting for it to leave.")
        time.sleep(_EARLIER_JOB_PAUSE_SECONDS)
    return jobs


def cancel_waiting(jobs: Sequence[slurm.Job]) -> None:
    for job in reversed(jobs):
        if job.is_waiting:
            with suppress(StaffelError):
                slurm.cancel_if_waiting(job.id)


def stage_from_here(proposal: Proposal, report: ProgressCallback) -> None:
    """Before anything is frozen, so that it can be interrupted and taken up again."""
    if staging := proposal.staging:
        Copier(Path(staging.directory), delivery.for_login_node(proposal.spec, staging, proposal.to_stage)).run(report)


def queue(submission: Submission, report: ProgressCallback = lambda *_: None) -> list[str]:
    """The job's id, and its successors'. A job that stages their data goes first."""
    relay, takeover = JobChain(submission), Takeover.of(submission)
    chain = [takeover.job_id] if takeover and takeover.job_id else []
    wanted = 1 + submission.spec().job.successors + bool(takeover and chain and takeover.how != "in-job")
    if not takeover:
        _clear_earlier_chains(submission)
    side_job = None
    try:
        side_job = delivery.queue_copy(submission, report)
        if len(chain) < wanted:
            chain.append(relay.queue(chain, side_job=side_job))
    except (InputError, StorageError) as error:
        if side_job:
            with suppress(StaffelError):
                slurm.cancel(side_job)
        if not takeover:
            Outcome("failed", error.cause, str(error)).record(submission)
        raise
    except NoAnswerError as error:
        raise NoAnswerError(f"{error} The job may have been queued all the same: see `staffel status`.") from None
    # The job tries again itself, and `status` shows it if that fails too.
    with suppress(StaffelError):
        while len(chain) < wanted:
            chain.append(relay.queue(chain))
    if takeover and (before := submission.run.submission(takeover.follows)).is_ours:
        with suppress(StaffelError):
            JobChain(before).wait_behind(chain)
    if side_job and takeover and takeover.how == "in-job" and "dependency" not in submission.spec().job.sbatch:
        # Slurm refuses this for a job that runs already.
        with suppress(StaffelError):
            slurm.update(chain[0], f"Dependency=afterany:{side_job}")
    submission.record("handed_in")
    # The run trains on while new data is copied, and that job asks when it is done.
    if not side_job:
        ask_to_yield(submission)
    return chain[1:] if takeover and takeover.job_id and takeover.how != "in-job" else chain


def change_locally(submission: Submission, takeover: Takeover) -> None:
    """The process that runs the submission before stays this one's."""
    process = [event for event in submission.run.submission(takeover.follows).events() if event["event"] == "process"]
    submission.record("process", **{name: process[-1][name] for name in ("host", "pid", "started_ticks")})
    ask_to_yield(submission)


def _clear_earlier_chains(submission: Submission) -> None:
    """A cancelled job may have left its successor behind. That would only start, and leave."""
    before = map(submission.run.submission, range(submission.number - 1, 0, -1))
    if earlier := next((other for other in before if not other.is_withdrawn), None):
        end_chains(earlier)


def end_chains(submission: Submission) -> None:
    fallback.end_overtaken(submission)
    with suppress(StaffelError):
        JobChain(submission).cancel_waiting()


def start_locally(submission: Submission) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C reaches only `submit`, which then asks for a save."""
    with submission.job_log(None).open("ab") as log:
        process = subprocess.Popen(
            ["bash", submission.script],
            env=without_job_variables(os.environ, for_slurm=False) | submission.claim_variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=processes.die_with_parent,
        )
    if identity := processes.identity(process.pid):
        submission.record("process", **identity)
    else:
        Outcome("failed", "config", f"The script failed at once. See {log.name}.").record(submission)
    return process
