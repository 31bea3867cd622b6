"""Refuses a submission whose steps would not train the model as asked, and finds the overrides with which they do."""

import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from staffel.errors import InputError
from staffel.models.lr_schedule import steps_at_zero
from staffel.run.checkpoints.committed import Checkpoint
from staffel.spec.schema.trainer import Spec
from staffel.workloads.megatron.carried_over import inherit

OptimKeys = dict[str, Any]
_REWARM_STEPS = 100


@dataclass(frozen=True)
class Start:
    """The point in a run at which a submission's steps begin."""

    old: Spec | None  # The run's stored spec, or in a new branch the parent's.
    checkpoint: Checkpoint | None
    live_step: int | None  # Where the run is, if it is running.
    is_branch: bool

    @property
    def step(self) -> int:
        """The last step that the submission cannot change."""
        return max(self.checkpoint.step if self.checkpoint else 0, self.live_step or 0)


def check_updates(spec: Spec, start: Start) -> None:
    """Raise InputError if the spec, as `inherit` has completed it, would not train as the user means it to."""
    if _would_end_untrained(spec, start):
        earlier = ", or branch from an earlier checkpoint with --from-step" if start.is_branch else ""
        raise InputError(
            f"The run has trained nothing of its own, and has no step to train: it would start and end at step "
            f"{spec.train.steps}. Raise train.steps{earlier}."
        )
    if steps := _new_steps_at_zero(spec, start):
        which = f"Step {steps[0]}" if len(steps) == 1 else f"Steps {steps[0]} to {steps[-1]}"
        consent = ["--accept-changes"] if start.step and not start.is_branch else []
        lines = [
            f"To {effect}:\n  {' '.join([*_overrides(keys), *consent])}"
            for effect, keys in _remedies(spec, start)
            if _is_remedy(keys, spec, start)
        ]
        advice = "Add one of these to the command." if lines else "Give optim a schedule that stays above 0."
        fault = f"{which} would train at a learning rate of 0, since the decay has ended there."
        raise InputError("\n".join([f"{fault} {advice}", *lines]))


def overrides_to_train_on(spec: Spec) -> list[str]:
    """Return what a finished run needs besides a new length: a new warm-up, if its decay has reached 0."""
    end = spec.train.steps
    if not spec.optim.lr or not steps_at_zero(spec.optim, range(end + 1, end + 2)):
        return []
    return [*_overrides(_rewarm(end, steps=end) | {"decay_steps": None}), "--accept-changes"]


def _would_end_untrained(spec: Spec, start: Start) -> bool:
    """Whether a branch, or a run that is shortened, ends at a checkpoint before which it has applied no gradient."""
    if not start.old or not start.checkpoint or spec.train.steps != start.checkpoint.step:
        return False
    manifest, is_shortened = start.checkpoint.manifest, spec.train.steps < start.old.train.steps
    return start.is_branch or (is_shortened and (not manifest.attempt or bool(manifest.untrained_steps)))


def _new_steps_at_zero(spec: Spec, start: Start) -> range | None:
    """Return the first coming steps with a learning rate of 0, other than those that the stored spec has too."""
    if not spec.optim.lr:
        return None
    stored = _stored_steps_at_zero(start)
    for steps in steps_at_zero(spec.optim, range(start.step + 1, spec.train.steps + 1)):
        first = next((accepted.stop for accepted in stored if steps.start in accepted), steps.start)
        if first < steps.stop:
            return range(first, steps.stop)
    return None


def _stored_steps_at_zero(start: Start) -> list[range]:
    """Return the steps at 0 that an earlier Staffel accepted. Of those, a branch inherits only the end of the decay."""
    if not (old := start.old) or not old.optim.lr:
        return []
    end = min(old.train.steps, old.optim.decay_steps) if start.is_branch else old.train.steps
    return steps_at_zero(old.optim, range(1, end + 1))


def _remedies(spec: Spec, start: Start) -> Iterator[tuple[str, OptimKeys]]:
    """Yield changes to `optim` that may help, each with a description of its effect."""
    end = spec.train.steps
    stretch: OptimKeys = {"decay_steps": end + 1}
    if start.step:
        last_above_zero = steps_at_zero(spec.optim, range(start.step + 1, end + 1))[0].start - 1
        keys = _rewarm(last_above_zero, steps=end - last_above_zero) | stretch
        keys |= {"decay_start": None} if spec.optim.decay_start else {}
        yield "warm up again, and decay to the new end", keys
    yield "stretch the decay to the end" + ", which raises the learning rate at once" * bool(start.step), stretch
    if spec.optim.decay_start:
        yield "drop the cool-down, and stretch the decay to the end", {"decay_start": None} | stretch
    yield "end the decay above 0", {"min_lr": float(f"{spec.optim.lr / 10:.3g}")}


def _rewarm(after_step: int, steps: int) -> OptimKeys:
    """Return a new warm-up that is short beside a training of `steps`."""
    return {"rewarm_start": after_step, "rewarm_steps": max(1, min(_REWARM_STEPS, steps // 10))}


def _is_remedy(keys: OptimKeys, spec: Spec, start: Start) -> bool:
    """Whether these keys leave no step at 0. They are tried out, since their effect depends on earlier schedules."""
    optim = dataclasses.replace(spec.optim, **keys)
    changed = dataclasses.replace(spec, optim=optim, train=copy.copy(spec.train))
    try:
        inherit(changed, start.old, start.checkpoint, start.live_step)
    except InputError:
        return False
    return not _new_steps_at_zero(changed, start)


def _overrides(keys: OptimKeys) -> list[str]:
    return [f"optim.{name}={'null' if value is None else value}" for name, value in keys.items()]
