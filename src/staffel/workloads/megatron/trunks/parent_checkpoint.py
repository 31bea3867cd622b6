"""Gives a branch its parent's checkpoint: `python -m ...parent_checkpoint SUBMISSION PARENT STEP`.

A branch is frozen with the very spec that it would have alone. It only finds a checkpoint in its directory, and
resumes from it. So it gives the same result from an earlier checkpoint, or from none.
"""

import json
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from staffel.errors import StaffelError, explained
from staffel.run import events, sharing
from staffel.run.checkpoints import committed, rollbacks
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.directory import Run, Submission
from staffel.run.metrics import MetricHistory
from staffel.storage.run_transfer import link_checkpoint
from staffel.system import atomic
from staffel.system.permissions import Readers
from staffel.system.walk import remove_trees
from staffel.workloads.megatron.trunks.shared_steps import Recipe


class ParentRun:
    """Finds the checkpoints of an existing run that hold what another recipe would have trained."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def newest_checkpoint_for(self, branch: Recipe, last_step: int) -> Checkpoint | None:
        fitting = (found for found in self.checkpoints if found.step <= last_step)
        return next((found for found in fitting if self.has_trained_as(branch, found.step)), None)

    def has_trained_as(self, branch: Recipe, step: int) -> bool:
        """Whether all that the run has trained up to `step` is the branch's too. A user may have changed the run."""
        # The steps that a submission trained after its last save are repeated by the next one.
        earlier = ((recipe, min(step, last)) for recipe, first, last in self._saving_submissions if first < step)
        return all(recipe.shared_steps(branch) >= last for recipe, last in earlier)

    @cached_property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints that a resume could use, newest first."""
        skipped = rollbacks.skipped_ranges(self._run)
        whole = (found for found in committed.resumable(self._run) if not found.size_damage())
        return [found for found in whole if not rollbacks.is_rolled_back(found, skipped)]

    @cached_property
    def _saving_submissions(self) -> list[tuple[Recipe, int, int]]:
        """Each submission that has saved: its recipe, the earliest step that it started from, and its latest save."""
        state = self._run.state()
        recorded: list[events.Saved | events.Branched] = state.all(events.Saved, events.Branched)
        saves = [(save.submission, save.step) for save in recorded]
        # A job may have died between a commit and its event.
        saves += [(found.manifest.submission, found.step) for found in self.checkpoints]
        found = []
        for number, last in dict(sorted(saves)).items():
            own = state.of_submission(number)
            starts = [0] if own.has(events.Branched) else [start.step for start in own.all(events.TrainingBegan)]
            found.append((Recipe.of(self._run.submission(number)), min(starts, default=0), last))
        return found


def give_to_branch(branch: Submission, parent: Run, step: int) -> None:
    """Give a branch its parent's checkpoint of `step`, and the metrics up to there, unless the branch has begun.

    If that checkpoint is lost, or is not what the branch would have trained, take an earlier one or none, and warn.
    """
    state, recipe = branch.run.state(), Recipe.of(branch)
    start = max((event.step for event in state.all(events.Branched)), default=0)
    if start >= step or state.has(events.TrainingBegan):
        return
    history, checkpoint = parent.metric_history(), None
    cause = "That checkpoint is gone, or one of the two runs has been changed."
    try:
        history.refresh()
        checkpoint = ParentRun(parent).newest_checkpoint_for(recipe, min(step, recipe.spec.train.steps - 1))
    except (StaffelError, OSError) as error:
        cause = explained(error)
    with sharing.writing_to(branch.run):
        if checkpoint and checkpoint.step > start:
            start = checkpoint.step
            _link(checkpoint, parent, branch)
            _copy_metrics(history, start, parent, branch.run)
            # The event comes last, so that all is done again after an interruption.
            branch.record(events.Branched(parent=str(parent.path), step=start))
        if start < step:
            message = f"The run starts at step {start:,}, and not from step {step:,} of {parent.path.name}. {cause}"
            branch.record(events.Warned(message=message))


def _link(checkpoint: Checkpoint, parent: Run, branch: Submission) -> None:
    run, submission_id = branch.run, branch.claim.submission_id if branch.claim else None
    manifest = replace(checkpoint.manifest, submission=branch.number, submission_id=submission_id)
    manifest = replace(manifest, attempt=0, permanent=False, marked=False)
    draft = run.checkpoints / ".origin" / committed.checkpoint_path(run, checkpoint.step).name
    with committed.holding(parent, checkpoint.step):
        link_checkpoint(checkpoint.path, manifest, draft, lambda *_: None)
    manifest.write(draft)
    committed.install(run, draft, run.check_claim)
    remove_trees([draft.parent])


def _copy_metrics(history: MetricHistory, last_step: int, parent: Run, branch: Run) -> None:
    """Begin the branch's metrics with the shared steps. They get attempt 0, and so count towards none of its costs."""
    sources = [path for path in (parent.metrics.path,) if path.exists()]
    with atomic.writing(branch.metrics.path, Readers.allowed_by(sources, branch.path)) as file:
        for line in history.lines(0, last_step):
            line.pop("energy_joules", None)
            file.write(json.dumps(line | {"attempt": 0}).encode() + b"\n")


if __name__ == "__main__":
    try:
        give_to_branch(Submission(Path(sys.argv[1])).claimed(), Run(Path(sys.argv[2])), int(sys.argv[3]))
    except (StaffelError, OSError) as failure:
        sys.exit(explained(failure))
