"""How far a run has come."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from staffel.data.order import Blend, Position
from staffel.run.manifest import Manifest
from staffel.spec import ramp
from staffel.spec.schema import Spec

_REMEMBERED_LOSSES = 50


@dataclass(frozen=True)
class Progress:
    step: int = 0
    tokens: int = 0
    position: Position = field(default_factory=Position)
    recent_losses: tuple[float, ...] = ()

    @classmethod
    def at(cls, manifest: Manifest) -> "Progress":
        return cls(manifest.step, manifest.tokens, Position.from_json(manifest.position), tuple(manifest.recent_losses))

    def reading(self, weights: Mapping[str, float], skipped: Iterable[Sequence[int]]) -> "Progress":
        return dataclasses.replace(self, position=self.position.blending(weights).skipping(skipped))

    def following(self, blends: Sequence[Blend]) -> "Progress":
        return dataclasses.replace(self, position=self.position.following(blends))

    def next_batch(self, spec: Spec) -> range:
        """Its samples."""
        size = ramp.batch_at(spec, self.tokens)
        first = self.position.at_batch(size).samples
        return range(first, first + size)

    def comparable_losses(self, spec: Spec) -> tuple[float, ...]:
        """What the next step's loss is held against. Another blend has another loss, which is no spike."""
        return () if self.position.blend_changes_before(self.next_batch(spec).stop) else self.recent_losses

    def after_step(self, spec: Spec, loss: float) -> "Progress":
        samples = self.next_batch(spec)
        position = dataclasses.replace(self.position, samples=samples.stop)
        losses = (*self.comparable_losses(spec), loss)[-_REMEMBERED_LOSSES:]
        return Progress(self.step + 1, self.tokens + len(samples) * spec.model.seq, position, losses)
