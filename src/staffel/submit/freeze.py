"""Writes a proposal into its run directory, where no later edit or update can reach it."""

import dataclasses
import errno
import os
import shutil
from pathlib import Path
from typing import Any

from staffel.data.archive import HOLDER, Archive
from staffel.errors import InputError
from staffel.report.diagnose import bundled_signatures
from staffel.run import checkpoints, registry
from staffel.run.directory import Submission
from staffel.submit import survey
from staffel.submit.proposal import Proposal
from staffel.submit.source import user_name
from staffel.supervise.relay import inheritable_variables


def freeze(
    proposal: Proposal,
    workshop: Path,
    *,
    drop_later_checkpoints: bool = False,
    check: dict[str, Any] | None = None,
    bench: dict[str, Any] | None = None,
) -> Submission:
    """`check` makes it a `staffel check`, and holds what the login node found. `bench` makes it a bench's variant."""
    submission, run = proposal.submission, proposal.submission.run
    run.create()
    _keep_builtin_data(workshop, run.own_data)
    draft = Submission(submission.path.with_name(f".draft-{os.urandom(4).hex()}"))
    try:
        draft.path.mkdir()
        draft.write("spec", dataclasses.asdict(proposal.spec))
        draft.write("data", [dataclasses.asdict(each) for each in survey.moved(proposal.sets, workshop, run.own_data)])
        draft.write("pinning", [dataclasses.asdict(pin) for pin in proposal.pins])
        draft.write("origins", dataclasses.asdict(proposal.origins))
        draft.write("signatures", bundled_signatures())
        draft.write("variables", inheritable_variables())
        parts = {"staging": proposal.staging, "tokenizer": proposal.tokenizer, "takeover": proposal.takeover}
        for name, content in parts.items():
            if content:
                draft.write(name, dataclasses.asdict(content))
        for name, facts in (("gpu", _rated_gpu(proposal)), ("check", check), ("bench", bench)):
            if facts:
                draft.write(name, facts)
        proposal.code.freeze(draft)
        draft.script.write_text(proposal.script, encoding="utf-8", errors="surrogateescape")
        _claim(draft, submission)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    run.link_to(submission)
    if not proposal.takeover:
        run.stop_file.unlink(missing_ok=True)
    changes, back_to = list(map(str, proposal.changes)), proposal.checkpoint if drop_later_checkpoints else None
    facts = {"script": str(submission.script), "changes": changes, "user": user_name()}
    submission.record("submitted", **facts, from_step=back_to and back_to.step)
    if proposal.takeover and proposal.takeover.job_id:
        submission.record("inherited", job_id=proposal.takeover.job_id, how=proposal.takeover.how)
    if proposal.origin:
        proposal.origin.record(submission)
    if back_to:
        for path in checkpoints.all_directories(run):
            if path == back_to.path:
                break
            submission.record("set_aside", checkpoint=path.name, moved_to=str(checkpoints.set_aside(run, path)))
    if not (archive := Archive.of(proposal.spec)):
        checkpoints.hold(run, HOLDER, None)
    if not check and not bench:
        registry.remember(proposal.spec.name, run, archive.path if archive else None)
    return submission


def _rated_gpu(proposal: Proposal) -> dict[str, Any] | None:
    """What MFU is a share of. The ranks cannot read the table of GPUs."""
    gpu = proposal.plan.machine.gpu if proposal.plan else None
    return {"name": gpu.name, "tflops": gpu.tflops[proposal.spec.train.precision]} if gpu else None


def _claim(draft: Submission, submission: Submission) -> None:
    """Of two submits at once, the one whose rename comes first wins."""
    try:
        draft.path.rename(submission.path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        raise InputError(f"Another submit has just started {submission.run.path}. See `staffel status`.") from None


def _keep_builtin_data(workshop: Path, directory: Path) -> None:
    for file in sorted(workshop.iterdir()):
        directory.mkdir(exist_ok=True)
        shutil.copyfile(file, draft := directory / f".{file.name}.{os.getpid()}")
        draft.replace(directory / file.name)
