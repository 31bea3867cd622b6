"""The part of a spec that depends on the run's past."""

from staffel.run.checkpoints import Checkpoint
from staffel.spec.schema import Spec


def inherit(spec: Spec, old: Spec | None, checkpoint: Checkpoint | None) -> None:
    """`old` is the spec that wrote `checkpoint`, which the run goes on from. In a new branch, both are the parent's."""
    if old and checkpoint:
        # It stays as it was, or lengthening a run would raise its rate.
        spec.optim.decay_steps = spec.optim.decay_steps or old.optim.decay_steps
        if spec.train.tokens:
            # Earlier steps may have had another batch size.
            left = spec.train.tokens - checkpoint.manifest.tokens
            spec.train.steps = checkpoint.step - (-left // spec.tokens_per_step)
    spec.optim.decay_steps = spec.optim.decay_steps or spec.train.steps
