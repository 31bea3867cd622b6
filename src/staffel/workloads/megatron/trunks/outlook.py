"""Finds the step that a waiting branch would start from, now that it or its parent may have been changed."""

from contextlib import suppress

from staffel.errors import StaffelError
from staffel.run.checkpoints.branch_points import is_ready
from staffel.run.directory import Run
from staffel.workloads.megatron.trunks.parent_checkpoint import ParentRun
from staffel.workloads.megatron.trunks.shared_steps import Recipe


def expected_start(branch: Recipe, step: int, parent: Run, parents_next: Recipe | None) -> int:
    """Return `step`, or the earlier one that is left of it. `parents_next` is a recipe that the parent gets."""
    with suppress(StaffelError, OSError):
        trained = ParentRun(parent)
        is_to_come = not is_ready(parent, step) if parent.exists() else parents_next is not None
        if is_to_come and trained.has_trained_as(branch, step):
            recipe = parents_next or Recipe.of(parent.require_submission())
            if recipe.shared_steps(branch) >= step:
                return step
        found = trained.newest_checkpoint_for(branch, step)
        return found.step if found else 0
    return 0
