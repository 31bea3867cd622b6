"""Finds the checkpoints that a run has yet to score, and keeps a bounded number of them from being pruned."""

from contextlib import suppress
from dataclasses import dataclass

from staffel.run.checkpoints.committed import checkpoint_path
from staffel.run.checkpoints.manifest import Manifest
from staffel.run.checkpoints.pending_work import TRIES, PendingWork, SavedWeights, saved_weights
from staffel.run.directory import Attempt, Run, Submission
from staffel.run.events import Evaluated, EvaluationGivenUp, EvaluationStarted
from staffel.spec.schema.evaluation import Evaluation

CATCH_UP = "`staffel evaluate RUN --pending`"


@dataclass(frozen=True)
class PendingEvaluation(PendingWork):
    kind = "evaluation"

    saved_by: int  # The number of the attempt that saved the checkpoint.

    @classmethod
    def of(cls, submission: Submission, weights: SavedWeights) -> "PendingEvaluation":
        return cls(submission, weights.step, weights.loss, weights.attempt)

    def complete(self) -> None:
        self.submission.record(Evaluated(step=self.step, loss=self.loss, saved_by=self.saved_by))
        self._release()

    def give_up(self) -> None:
        """Stop trying, and let the checkpoint be pruned, so that failing evaluations cannot fill the disk."""
        self.submission.record(EvaluationGivenUp(step=self.step, loss=self.loss))
        self._release()
        self.submission.warn(
            f"Step {self.step} has no scores: its evaluation failed or was killed {TRIES} times. The logs are in "
            f"jobs/side/. {CATCH_UP} tries again, while the checkpoint is there."
        )

    def _release(self) -> None:
        """Release the hold, unless the run has meanwhile saved this step anew, and so holds other weights."""
        now = Manifest.read(checkpoint_path(self.submission.run, self.step))
        if not now or now.attempt == self.saved_by:
            self.set_held(is_held=False)


def pending_evaluations(
    submission: Submission, last_step: int, *, with_given_up: bool = False
) -> list[PendingEvaluation]:
    """Return the checkpoints that should be scored and are not yet, oldest first."""
    keys, state, found = submission.launch_spec().evaluation, submission.run.state(), []
    given_up = [] if with_given_up else state.of_submission(submission.number).all(EvaluationGivenUp)
    # A step that the run has given up has lost its scores, even if it is trained again to the very same loss.
    scored = {step for step, _ in state.not_abandoned((event.step, event.saved_by) for event in state.all(Evaluated))}
    failed = {(event.step, event.loss) for event in given_up}
    for weights in saved_weights(submission.run) if keys.tasks else ():
        due = PendingEvaluation.of(submission, weights)
        is_open = due.step not in scored and (due.step, due.loss) not in failed and due not in found
        if is_open and (keys.is_due(due.step, last_step) or due.is_held):
            found.append(due)
    current = set(state.not_abandoned((due.step, due.saved_by) for due in found))
    return [due for due in found if (due.step, due.saved_by) in current]


def hold_if_due(attempt: Attempt, keys: Evaluation, manifest: Manifest, last_step: int) -> None:
    """Hold a checkpoint that was just committed until it is scored. The trainer calls this before it prunes."""
    if not keys.is_due(manifest.step, last_step):
        return
    # Training goes on without the hold.
    with suppress(OSError):
        PendingEvaluation.of(attempt.submission, SavedWeights.of(manifest)).set_held(is_held=True)
        _shorten_backlog(attempt, keys.backlog)


def _shorten_backlog(attempt: Attempt, most: int) -> None:
    """Release the oldest waiting checkpoints beyond `most`. The one that was started last is not waiting."""
    held = {
        due: weights.is_permanent
        for weights in saved_weights(attempt.run)
        if (due := PendingEvaluation.of(attempt.submission, weights)).is_held
    }
    started = attempt.run.state().last(EvaluationStarted) if len(held) > most else None
    waiting = [due for due in held if not started or due.step != started.step]
    for due in waiting[:-most]:
        due.set_held(is_held=False)
        if not held[due]:
            attempt.warn(
                f"Evaluations have fallen behind, so step {due.step} may be pruned before it is scored. "
                "Raise evaluation.every_steps or evaluation.backlog, or set evaluation.limit."
            )


def release_all(run: Run) -> None:
    """Release every checkpoint that waits for scores, once the run no longer evaluates."""
    for path in run.checkpoints.glob(f".held-by-{PendingEvaluation.kind}-*"):
        path.unlink(missing_ok=True)
