"""Starts a proposal's job, in Slurm's queue or on this machine, and stops it again."""

import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from staffel.cluster import slurm
from staffel.cluster.scrub import scrubbed
from staffel.data.copier import Copier, Report
from staffel.errors import InputError, NoAnswerError, StaffelError, StorageError
from staffel.report.standing import Standing, standing
from staffel.run import processes
from staffel.run.directory import Submission
from staffel.spec.schema import Spec
from staffel.submit import delivery
from staffel.submit.extras import install_extra
from staffel.submit.proposal import Proposal
from staffel.supervise.outcome import Outcome
from staffel.supervise.relay import Relay


def ensure_trainer(spec: Spec) -> None:
    """Where the ranks will run this very Python, it needs torch. In a clone, `launch/setup` installs it."""
    if spec.container.image or spec.job.python:
        return
    if install_extra("train"):
        return
    if missing := [name for name in ("torch", "megatron", "psutil") if not importlib.util.find_spec(name)]:
        raise InputError(
            f"{sys.executable} lacks {', '.join(missing)}. Install Staffel with its `train` extra, "
            "or set container.image or job.python."
        )


def stage_from_here(proposal: Proposal, report: Report) -> None:
    """Before anything is frozen, so that it can be interrupted and taken up again."""
    if staging := proposal.staging:
        Copier(Path(staging.directory), delivery.for_login_node(proposal.spec, staging, proposal.to_stage)).run(report)


def queue(submission: Submission, report: Report = lambda *_: None) -> list[str]:
    """The job's id, and its successors'. A job that stages their data goes first."""
    relay = Relay(submission)
    _clear_earlier_chain(submission)
    try:
        chain = [relay.queue(side_job=delivery.queue_copy(submission, report))]
    except (InputError, StorageError) as error:
        Outcome("failed", error.cause, str(error)).record(submission)
        raise
    except NoAnswerError as error:
        raise NoAnswerError(f"{error} The job may have been queued all the same: see `staffel status`.") from None
    # The job tries again itself, and `status` shows it if that fails too.
    with suppress(StaffelError):
        while len(chain) <= submission.spec().job.successors:
            chain.append(relay.queue(chain))
    submission.record("handed_in")
    return chain


def _clear_earlier_chain(submission: Submission) -> None:
    """A cancelled job may have left its successor behind. That would only start, and leave."""
    if submission.number > 1 and (earlier := submission.run.submission(submission.number - 1)).spec().on_slurm:
        with suppress(StaffelError):
            Relay(earlier).end()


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
    if before.state in ("queued", "running", "unknown"):
        submission.run.stop_file.touch()
        submission.record("stop_requested")
    if before.state == "unknown":
        raise NoAnswerError(f"{before.detail} If the run has a job, that will save and stop. Check again later.")
    if before.job_id:
        with suppress(NoAnswerError):
            Relay(submission).end()
    if before.side_job_id:
        with suppress(StaffelError):
            slurm.cancel(before.side_job_id)
    # Slurm soon forgets a job, and one that never ran leaves no log.
    if before.state == "queued" and standing(submission).state == "stopped":
        Outcome("stopped").record(submission)
    return before
