"""Writes a proposal into its run directory as a submission, which no later edit or update can reach."""

import dataclasses
import errno
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from staffel.cluster.script import sbatch_options
from staffel.errors import InputError, naming
from staffel.report.diagnose import bundled_signatures
from staffel.run import copies
from staffel.run.directory import Submission
from staffel.run.identity import Identity, new_id
from staffel.storage.run_transfer import copy_generated_data
from staffel.submit.proposal import Proposal
from staffel.supervise.job.job_chain import inheritable_variables
from staffel.workloads.megatron.data import token_files
from staffel.workloads.megatron.data.content_changes import checksums_to_freeze


def freeze(proposal: Proposal, workshop: Path, earlier_jobs: Sequence[str], files: Mapping[str, Any]) -> Submission:
    """Return the new submission, claimed. It appears whole or not at all. `files` are further ones, by name."""
    submission, run = proposal.submission, proposal.submission.run
    identity = Identity(copies.run_id(run) or new_id(), new_id(), str(run.path), time.time(), list(earlier_jobs))
    copy_generated_data(workshop, run)
    draft = Submission(submission.path.with_name(f".draft-{os.urandom(4).hex()}"))
    try:
        draft.path.mkdir()
        draft.write("spec", dataclasses.asdict(proposal.secrets.public_spec))
        sets = token_files.moved(proposal.sets, workshop, run.data_dir)
        draft.write("data", [each.to_json() for each in sets])
        draft.write("checksums", checksums_to_freeze(run, sets, proposal.changes))
        draft.write("pinning", [dataclasses.asdict(pin) for pin in proposal.pins])
        draft.write("sbatch", sbatch_options(proposal.secrets.public_spec, proposal.pins, submission))
        draft.write("origins", dataclasses.asdict(proposal.origins))
        draft.write("signatures", bundled_signatures())
        draft.write("variables", inheritable_variables())
        draft.write("identity", dataclasses.asdict(identity))
        parts = {"staging": proposal.staging, "tokenizer": proposal.tokenizer, "takeover": proposal.takeover}
        for name, content in parts.items():
            if content:
                draft.write(name, dataclasses.asdict(content))
        for name, facts in {"gpu": _rated_gpu(proposal), **files}.items():
            if facts:
                draft.write(name, facts)
        with naming(submission.path):
            proposal.secrets.write(draft)
            proposal.code.freeze(draft)
            draft.script.write_text(proposal.script, encoding="utf-8", errors="surrogateescape")
        _publish(draft, submission)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return submission.claimed()


def _rated_gpu(proposal: Proposal) -> dict[str, Any] | None:
    """What MFU is a share of. The ranks cannot read the table of GPUs."""
    gpu = proposal.plan.machine.gpu if proposal.plan else None
    return {"name": gpu.name, "tflops": gpu.tflops[proposal.spec.train.precision]} if gpu else None


def _publish(draft: Submission, submission: Submission) -> None:
    """Of two submits at once, the one whose rename comes first wins."""
    try:
        draft.path.rename(submission.path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        raise InputError(f"Another submit has just started {submission.run.path}. See `staffel status`.") from None
