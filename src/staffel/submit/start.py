"""Starts a proposal's job, in Slurm's queue or on this machine, and stops it again."""

import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from staffel.bundled.extras import install_extra
from staffel.cluster import slurm, wandb_access
from staffel.cluster.scrub import scrubbed
from staffel.data.copier import Copier, Report
from staffel.errors import InputError, NoAnswerError, StaffelError, StorageError
from staffel.report.standing import ACTIVE, Standing, standing
from staffel.run import processes, sharing
from staffel.run.directory import Submission
from staffel.run.takeover import Takeover, ask_to_yield
from staffel.spec.schema import Spec
from staffel.submit import delivery
from staffel.submit.proposal import Proposal
from staffel.supervise import fallback
from staffel.supervise.outcome import Outcome
from staffel.supervise.relay import Relay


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


def share_if_new(proposal: Proposal) -> None:
    if not proposal.submission.run.exists() and (group := proposal.group) is not None:
        sharing.share(proposal.submission.run, group)


def stage_from_here(proposal: Proposal, report: Report) -> None:
    """Before anything is frozen, so that it can be interrupted and taken up again."""
    if staging := proposal.staging:
        Copier(Path(staging.directory), delivery.for_login_node(proposal.spec, staging, proposal.to_stage)).run(report)


def queue(submission: Submission, report: Report = lambda *_: None) -> list[str]:
    """The job's id, and its successors'. A job that stages their data goes first."""
    relay, takeover = Relay(submission), Takeover.of(submission)
    chain = [takeover.job_id] if takeover and takeover.job_id else []
    wanted = 1 + submission.spec().job.successors + bool(takeover and chain and takeover.how != "in-job")
    if not takeover:
        _clear_earlier_chains(submission)
    try:
        side_job = delivery.queue_copy(submission, report)
        if len(chain) < wanted:
            chain.append(relay.queue(chain, side_job=side_job))
    except (InputError, StorageError) as error:
        if takeover:
            fallback.withdraw(submission, str(error))
            raise type(error)(f"{error} The run goes on unchanged.") from None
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
            Relay(before).wait_behind(chain)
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
    if (earlier := next((each for each in before if not each.is_withdrawn), None)) and earlier.spec().on_slurm:
        _end_chains(earlier)


def _end_chains(submission: Submission) -> None:
    fallback.end_overtaken(submission)
    with suppress(StaffelError):
        Relay(submission).end()


def start_locally(submission: Submission) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C reaches only `submit`, which then asks for a save."""
    with submission.job_log(None).open("ab") as log:
        process = subprocess.Popen(
            ["bash", submission.script],
            env=scrubbed(os.environ, for_slurm=False),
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


def request_stop(submission: Submission) -> Standing:
    """A running job saves and ends. Those that wait leave the queue."""
    before = standing(submission)
    # Of a broken chain, this tells `status --check` that its owner knows.
    if before.state in (*ACTIVE, "unknown") or before.is_broken:
        submission.run.stop_file.touch()
        submission.record("stop_requested")
    if before.state == "unknown":
        raise NoAnswerError(f"{before.detail} If the run has a job, that will save and stop. Check again later.")
    if before.job_id:
        _end_chains(submission)
    if before.side_job_id:
        with suppress(StaffelError):
            slurm.cancel(before.side_job_id)
    # Slurm soon forgets a job, and one that never ran leaves no log. A colleague's stays, and leaves once it starts.
    if before.state == "queued" and (not submission.is_ours or standing(submission).state not in (*ACTIVE, "unknown")):
        Outcome("stopped").record(submission)
    return before
