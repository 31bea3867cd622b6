"""Makes a proposal the run's newest submission, or else leaves the run as it was."""

import dataclasses
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.convert.hugging_face import tokenizer_files
from staffel.errors import InputError, NoAnswerError, StaffelError, StorageError, explained
from staffel.run import registry, sharing
from staffel.run.checkpoints import committed
from staffel.run.directory import Run, Submission
from staffel.storage.archive import CHECKPOINT_HOLDER, Archive
from staffel.storage.copier import ProgressCallback
from staffel.submit import freeze
from staffel.submit.frozen_code import user_name
from staffel.submit.proposal import Proposal
from staffel.supervise.job.job_chain import JobChain
from staffel.supervise.live_change import fallback
from staffel.supervise.live_change.submit_lock import SubmitLock
from staffel.workloads.megatron.export_setup import keep_tokenizer


@dataclass(frozen=True)
class Extras:
    """What a transaction needs besides the proposal."""

    earlier_jobs: Sequence[str] = ()  # The jobs that Slurm has from a run which lay at this path before.
    files: dict[str, Any] = dataclasses.field(default_factory=dict)  # Further files of the submission, by name.
    report: ProgressCallback = lambda *_: None
    warn: Callable[[str], None] = lambda _: None


def submit_unqueued(proposal: Proposal, workshop: Path, **files: Any) -> Submission:
    """Make the submission without starting its job. `check=...` marks a check, and `bench=...` a bench's variant."""
    with transaction(proposal, workshop, Extras(files=files)) as submission:
        return submission


@contextmanager
def transaction(proposal: Proposal, workshop: Path, extras: Extras) -> Iterator[Submission]:
    """Win the submission on the state that the proposal checked, and yield it so that its job can be started.

    Until the block ends, other submits are refused and the run's jobs wait. If the block is refused, all is undone.
    """
    run, basis = proposal.submission.run, proposal.basis
    basis.check_still_holds(was_running=proposal.is_running)
    is_new_directory = not run.path.exists()
    if not run.exists():
        sharing.apply_share(proposal.spec)
    with sharing.writing_to(run), closing(SubmitLock(run)) as lock:
        lock.exclude_other_submits()
        try:
            basis.check_still_holds(was_running=proposal.is_running)
            if proposal.origin:
                proposal.origin.fetch(run.incoming, extras.report)
            lock.exclude_jobs()
            basis.check_still_holds(was_running=proposal.is_running)
            with ExitStack() as undo:
                submission = _commit(proposal, workshop, extras, undo)
                undo = undo.pop_all()
            with _undone_if_refused(proposal, undo):
                yield submission
        except (StaffelError, OSError):
            # After Ctrl-C, what was fetched stays for the next submit.
            _clean_up(run, is_new_directory=is_new_directory)
            raise
        committed.delete([run.incoming.path])
        if basis.exists:
            submission.run.check_claim()
            sharing.apply_share(proposal.spec)
    _remember(proposal, submission)


@contextmanager
def _undone_if_refused(proposal: Proposal, undo: ExitStack) -> Iterator[None]:
    """After Ctrl-C, or where Slurm gave no answer, a job may exist, so the submission stays."""
    try:
        yield
    except NoAnswerError:
        _remember(proposal, proposal.submission)
        raise
    except (StaffelError, OSError) as error:
        with suppress(StaffelError, OSError):
            undo.__exit__(type(error), error, None)
        if isinstance(error, InputError | OSError) and proposal.takeover:
            kind = InputError if isinstance(error, InputError) else StorageError
            raise kind(f"{explained(error)} The run goes on unchanged.") from None
        raise


def _commit(proposal: Proposal, workshop: Path, extras: Extras, undo: ExitStack) -> Submission:
    """Carry the proposal out. Each step that changes the run puts its inverse on `undo`."""
    run = proposal.submission.run
    if not proposal.basis.exists:
        undo.callback(_remove_skeleton, run)
    run.create()
    # Before the submission appears, since any later stop is meant for it.
    if proposal.basis.is_stopping and not proposal.takeover:
        _move(run, run.stop_file, run.incoming.stop_file, undo)
    submission = freeze.freeze(proposal, workshop, extras.earlier_jobs, extras.files)
    undo.push(lambda _kind, error, _trace: _take_back(submission, str(error)))
    _record(proposal, submission)
    _install_origin(proposal, submission, undo)
    _keep_tokenizer(proposal, submission.run, extras, undo)
    _keep_final_checkpoints(proposal, run)
    if proposal.goes_back:
        _set_later_checkpoints_aside(proposal, submission, undo)
    return submission


def _record(proposal: Proposal, submission: Submission) -> None:
    submission.run.link_to(submission)
    submission.record(
        "submitted",
        script=str(submission.script),
        changes=list(map(str, proposal.changes)),
        user=user_name(),
        from_step=proposal.checkpoint.step if proposal.goes_back and proposal.checkpoint else None,
        identity=submission.read("identity"),
    )
    if proposal.takeover and proposal.takeover.job_id:
        submission.record("inherited", job_id=proposal.takeover.job_id, how=proposal.takeover.how)


def _install_origin(proposal: Proposal, submission: Submission, undo: ExitStack) -> None:
    """Move what was fetched into the run. The origin that it replaces is deleted only once the submit has succeeded."""
    if not proposal.origin:
        return
    run, incoming = submission.run, submission.run.incoming
    if run.init_from_dir.exists():
        committed.delete([replaced := incoming.path / "replaced"])
        _move(run, run.init_from_dir, replaced, undo)
    if incoming.init_from_dir.exists():
        _move(run, incoming.init_from_dir, run.init_from_dir, undo)
    if parent := proposal.origin.branches_from:
        (fetched,) = committed.with_weights(incoming)
        assert submission.claim is not None
        ids = {"submission": submission.number, "submission_id": submission.claim.submission_id}
        dataclasses.replace(fetched.manifest, **ids).write(fetched.path)  # type: ignore[arg-type]
        _move(run, fetched.path, committed.checkpoint_path(run, fetched.step), undo)
        submission.record("branched", parent=str(parent.run.path), step=fetched.step)


def _keep_tokenizer(proposal: Proposal, run: Run, extras: Extras, undo: ExitStack) -> None:
    if (kept := tokenizer_files.stored_directory(run)).is_dir():
        undo.callback(_write_back, run, tokenizer_files.read_files(kept))
    keep_tokenizer(proposal.spec, proposal.tokenizer, extras.warn)


def _write_back(run: Run, files: tokenizer_files.Files) -> None:
    run.check_claim()
    tokenizer_files.write_files(files, tokenizer_files.stored_directory(run))


def _keep_final_checkpoints(proposal: Proposal, run: Run) -> None:
    """A run of format 1 did not make its last checkpoint permanent, and a run may be shortened to one that is not."""
    last = proposal.basis.last
    steps = {proposal.spec.train.steps, *([last.spec().train.steps] if last else [])}
    for checkpoint in committed.own_checkpoints(run, [committed.checkpoint_path(run, step) for step in steps]):
        committed.make_permanent(checkpoint, stays_whole=False)


def _set_later_checkpoints_aside(proposal: Proposal, submission: Submission, undo: ExitStack) -> None:
    assert proposal.checkpoint is not None
    run, newest_first = submission.run, committed.all_directories(submission.run)
    for path in newest_first[: newest_first.index(proposal.checkpoint.path)]:
        moved_to = committed.set_aside(run, path)
        undo.callback(_move_back, run, moved_to, path)
        submission.record("set_aside", checkpoint=path.name, moved_to=str(moved_to))


def _move(run: Run, source: Path, target: Path, undo: ExitStack) -> None:
    target.parent.mkdir(exist_ok=True)
    source.rename(target)
    undo.callback(_move_back, run, target, source)


def _move_back(run: Run, source: Path, target: Path) -> None:
    run.check_claim()
    source.rename(target)


def _take_back(submission: Submission, reason: str) -> None:
    """Withdraw the submission. A run's first one leaves no trace, since there is nothing to fall back to."""
    submission.run.check_claim()
    if submission.number > 1:
        return fallback.withdraw(submission, reason)
    run = submission.run
    if any(event["event"] == "queued" for event in submission.events()):
        JobChain(submission).cancel_waiting()
    for path in (run.events.path, run.path / "spec.json", run.path / "job.sbatch"):
        path.unlink(missing_ok=True)
    shutil.rmtree(submission.path)


def _remove_skeleton(run: Run) -> None:
    """Remove what the submit has made of a directory that was no run before."""
    if run.last_submission() is None and not committed.all_directories(run):
        committed.delete([run.path / name for name in (*run.DIRECTORIES, run.data_dir.name, run.exports.name)])
        run.marker.unlink(missing_ok=True)


def _clean_up(run: Run, *, is_new_directory: bool) -> None:
    committed.delete([run.incoming.path])
    if not run.exists():
        with suppress(OSError):
            run.lock_file.unlink()
            if is_new_directory:
                run.path.rmdir()


def _remember(proposal: Proposal, submission: Submission) -> None:
    run, archive = submission.run, Archive.from_spec(proposal.spec)
    if not archive:
        with suppress(OSError):
            committed.hold(run, CHECKPOINT_HOLDER, None)
    if not submission.is_check and not submission.is_bench:
        registry.remember(proposal.spec.name, run, archive.path if archive else None)
