"""Changes the weights, the tokenizer and the checkpoints in a run's directory for a new submission.

Each function that takes `undo` puts the inverse of its changes there.
"""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack

from staffel.convert.hugging_face import tokenizer_files
from staffel.data.provenance import StoredTokenizerIdentity
from staffel.run import events
from staffel.run.checkpoints import committed
from staffel.run.directory import Run, Submission
from staffel.spec.schema.trainer import Spec
from staffel.system.walk import remove_trees
from staffel.workloads.megatron.export_setup import store_tokenizer
from staffel.workloads.megatron.init_from.source import InitSource
from staffel.workloads.planner import move, move_back


def install_origin(origin: InitSource, submission: Submission, undo: ExitStack) -> None:
    """Move the fetched `init_from` files into the run. Replaced files are deleted only if the submit succeeds."""
    run, incoming = submission.run, submission.run.incoming
    if run.init_from_dir.exists():
        remove_trees([replaced := incoming.path / "replaced"])
        move(run, run.init_from_dir, replaced, undo)
    if incoming.init_from_dir.exists():
        move(run, incoming.init_from_dir, run.init_from_dir, undo)
    if parent := origin.branch_parent:
        (fetched,) = committed.with_weights(incoming)
        assert submission.claim is not None
        manifest, submission_id = fetched.manifest, submission.claim.submission_id
        dataclasses.replace(manifest, submission=submission.number, submission_id=submission_id).write(fetched.path)
        move(run, fetched.path, committed.checkpoint_path(run, fetched.step), undo)
        submission.record(events.Branched(parent=str(parent.run.path), step=fetched.step))


def replace_tokenizer(
    spec: Spec, tokenizer: StoredTokenizerIdentity | None, run: Run, undo: ExitStack, warn: Callable[[str], None]
) -> None:
    """Store the tokenizer's files in the run, for its exports."""

    def write_back(files: tokenizer_files.Files) -> None:
        run.check_claim()
        tokenizer_files.write_files(files, directory)

    directory = tokenizer_files.stored_directory(run)
    if directory.is_dir():
        undo.callback(write_back, tokenizer_files.read_files(directory))
    store_tokenizer(spec, tokenizer, warn)


def keep_final_checkpoints(run: Run, spec: Spec, last: Submission | None) -> None:
    """Make the checkpoints at the old and the new end permanent.

    The first release did not make the last checkpoint permanent, and a shortened run may end at one that is not.
    """
    steps = {spec.train.steps, *([last.spec().train.steps] if last else [])}
    for checkpoint in committed.own_checkpoints(run, [committed.checkpoint_path(run, step) for step in steps]):
        committed.make_permanent(checkpoint, keeps_optimizer=False)


def set_aside_after(checkpoint: committed.Checkpoint, submission: Submission, undo: ExitStack) -> None:
    """Set aside the checkpoints that are later than the one that the run goes back to."""
    run, newest_first = submission.run, committed.all_directories(submission.run)
    for path in newest_first[: newest_first.index(checkpoint.path)]:
        moved_to = committed.set_aside(run, path)
        undo.callback(move_back, run, moved_to, path)
        submission.record(events.SetAside(checkpoint=path.name, moved_to=str(moved_to)))
