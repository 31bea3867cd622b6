"""How long the ranks may show no progress, in each phase."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from staffel.plan.checkpoint_cost import expected_save_seconds
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.trainer import Spec

# Ending a healthy attempt costs all steps since the checkpoint, and waiting costs only the wait. So these are wide.
_STEPS = 10
_SAVES = 5
_STARTS = 5
# A load reads the files twice, for the checksums and for the tensors.
_LOAD_OVER_SAVE = 2
_SILENCES = 3


@dataclass(frozen=True)
class Patience:
    spec: Spec
    saves: Sequence[dict[str, Any]]
    start_seconds: float | None  # From the launch to the first step, in this job. Another's caches were different.

    def seconds(self, phases: Collection[str], step_seconds: float, *, is_frozen: bool = False) -> float:
        """`phases` are those that any rank is in. `step_seconds` is the longest recent step, or 0."""
        if is_frozen:
            return self._step(step_seconds)
        return max((self._of(phase, step_seconds) for phase in phases), default=self._step(step_seconds))

    def _of(self, phase: str, step_seconds: float) -> float:
        step = self._step(step_seconds)
        if phase == "step":
            return step
        least = 2 * max(step, self._least())
        if phase == "save":
            return max(least, _SAVES * expected_save_seconds(self.spec, self.saves))
        if phase in ("validation", "end", "done"):
            return least
        start = parse_seconds(self.spec.job.start_timeout)
        start = min(start, max(least, _STARTS * self.start_seconds)) if self.start_seconds else start
        # A start that was measured may have had nothing to load.
        return max(start, _LOAD_OVER_SAVE * self._of("save", step_seconds)) if phase == "load" else start

    def _step(self, step_seconds: float) -> float:
        if self.spec.job.hang_timeout:
            return parse_seconds(self.spec.job.hang_timeout)
        return max(self._least(), _STEPS * step_seconds)

    def _least(self) -> float:
        return _SILENCES * parse_seconds(self.spec.site.network.silence)
