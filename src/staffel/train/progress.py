"""Tracks how far a run has come, and judges its recent steps."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from staffel.data.corpus.sample_order import Blend, DataPosition
from staffel.errors import InputError, NumericsError
from staffel.run.checkpoints.manifest import Manifest
from staffel.spec import batch_ramp
from staffel.spec.schema.trainer import Spec

_REMEMBERED_LOSSES, _FEWEST_LOSSES = 50, 10
# A spike must exceed the median loss by this many median absolute deviations: six sigma, for normal noise.
_NOISE_WIDTHS = 9
# fp16 needs fewer than 20 skipped updates to lower its loss scale from the initial value to the minimum.
_MOST_UNTRAINED_STEPS = 100


@dataclass(frozen=True)
class Progress:
    """Holds a run's step, tokens, data position and recent losses. A checkpoint's manifest stores them."""

    step: int = 0
    tokens: int = 0
    position: DataPosition = field(default_factory=DataPosition)
    recent_losses: tuple[float, ...] = ()
    untrained_steps: int | None = 0  # The steps without a gradient so far, or None once a step has had one.
    last_batch_size: int = 0  # In samples. It is 0 before this attempt's first step.

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "Progress":
        position, losses = DataPosition.from_json(manifest.position), tuple(manifest.recent_losses)
        # A branch's first checkpoint has no attempt. The parent's gradients do not count as the branch's own.
        untrained_steps = manifest.untrained_steps if manifest.attempt else 0
        return cls(manifest.step, manifest.tokens, position, losses, untrained_steps)

    def with_blend(self, weights: Mapping[str, float], skipped: Iterable[Sequence[int]]) -> "Progress":
        """Return a copy that reads this blend of datasets from here on, and skips these ranges of samples."""
        return dataclasses.replace(self, position=self.position.with_blend(weights).skipping(skipped))

    def with_blend_schedule(self, blends: Sequence[Blend]) -> "Progress":
        return dataclasses.replace(self, position=self.position.with_blend_schedule(blends))

    def next_batch(self, spec: Spec) -> range:
        """Return the numbers of the next step's samples."""
        size = batch_ramp.batch_size_at(spec, self.tokens)
        first = self.position.at_batch(size).samples
        return range(first, first + size)

    def comparable_losses(self, spec: Spec) -> tuple[float, ...]:
        """Return the recent losses, or none if the next batch changes the blend: a jump is then no spike."""
        return () if self.position.blend_changes_before(self.next_batch(spec).stop) else self.recent_losses

    def after_step(self, spec: Spec, loss: float, grad_norm: float | None) -> "Progress":
        """Return the progress one step later. `grad_norm` is None if fp16 overflowed and the update was skipped."""
        samples = self.next_batch(spec)
        position = dataclasses.replace(self.position, samples=samples.stop)
        losses = (*self.comparable_losses(spec), loss)[-_REMEMBERED_LOSSES:]
        untrained_steps = None if grad_norm or self.untrained_steps is None else self.untrained_steps + 1
        tokens = self.tokens + len(samples) * spec.model.seq
        return Progress(self.step + 1, tokens, position, losses, untrained_steps, len(samples))

    def require_gradients(self, spec: Spec, last_grad_norm: float | None) -> None:
        """Raise if the run has applied no gradient by its last step, or within `_MOST_UNTRAINED_STEPS` steps."""
        if self.untrained_steps is None or not spec.optim.lr:
            return
        if self.step < spec.train.steps and self.untrained_steps < _MOST_UNTRAINED_STEPS:
            return
        fault = f"The run has trained nothing by step {self.step}: none of its steps has had a gradient to apply."
        if last_grad_norm is None:
            raise NumericsError(
                f"{fault} fp16 overflowed, and the update was skipped. "
                "Use train.precision=bf16, or more steps, in which the loss scale can fall."
            )
        raise InputError(
            f"{fault} The gradient is 0, as it is where no token has a loss weight. "
            "Check that the examples have answers, and with train.eod_loss=false that the documents have text."
        )


def describe_spike(loss: float, recent_losses: Sequence[float], factor: float) -> str | None:
    """Describe the loss if it is a spike, or return None. Checkpoints store the recent losses, so resumes agree."""
    if len(recent_losses) < _FEWEST_LOSSES:
        return None
    median = statistics.median(recent_losses)
    # Noise is measured between neighbouring steps, so that a fast fall of the loss does not count as noise.
    noise = statistics.median(abs(a - b) for a, b in itertools.pairwise(recent_losses)) / 2**0.5
    if loss <= max(median * factor, median + _NOISE_WIDTHS * noise):
        return None
    return f"The loss jumped to {loss:.4g} from a recent median of {median:.4g}."


def falls_on(step: int, every_steps: int) -> bool:
    return every_steps > 0 and step % every_steps == 0
