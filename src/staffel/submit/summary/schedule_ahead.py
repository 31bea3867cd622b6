"""What lies ahead of a proposed run: its batches, blends and rates, in words."""

import functools
from collections.abc import Iterator, Mapping

from staffel.data.corpus.datasets import blend_schedule
from staffel.data.corpus.sample_order import DataPosition
from staffel.models.lr_schedule import chosen_decay_start, learning_rate
from staffel.spec import batch_ramp
from staffel.spec.notation import format_count
from staffel.spec.schema.trainer import Spec
from staffel.submit.proposal import Proposal


class Course:
    """From the checkpoint that the run goes on from, to its end."""

    def __init__(self, proposal: Proposal) -> None:
        self._proposal, self._spec, checkpoint = proposal, proposal.spec, proposal.checkpoint
        start = (proposal.origin and proposal.origin.start) or (0, 0)
        self.done_steps, self.done_tokens = (checkpoint.step, checkpoint.manifest.tokens) if checkpoint else start
        self.steps_left = self._spec.train.steps - self.done_steps
        self._last_old_step = max(self.done_steps, proposal.live_step or 0)
        self._position = (
            DataPosition.from_json(checkpoint.manifest.position)
            if checkpoint
            else DataPosition(start[1] // self._spec.model.seq)
        )
        self._samples_left = batch_ramp.samples_in_next_steps(self._spec, self.done_tokens, self.steps_left)
        self._blends = blend_schedule(self._spec, proposal.sets)

    def length(self) -> Iterator[str]:
        spec, batch = self._spec, self._spec.train.global_batch
        tokens = self.done_tokens + self._samples_left * spec.model.seq
        rising = [
            each for each in batch_ramp.batch_schedule(spec, self.done_tokens, self.steps_left) if each[0] < batch
        ]
        size = f"{'up to ' * bool(rising)}{batch:,} x {spec.model.seq:,}"
        yield f"{spec.train.steps:,} steps of {size} = {format_count(tokens)} tokens"
        if rising:
            whole_from = self.done_steps + sum(count for _, count in rising) + 1
            reached = f"{batch:,} at step {whole_from:,}"
            top = reached if whole_from <= spec.train.steps else f"only {rising[-1][0]:,} by the end"
            yield f"the batch rises from {rising[0][0]:,} to {top}"

    def epochs(self) -> dict[str, float]:
        """Of each set that a blend has, by the end of the run, with what it has read so far."""
        if not all(weights for _, weights in self._blends):
            return {}
        given = self._position.with_blend_schedule(self._blends).advanced(self._samples_left).consumed_samples()
        return {
            each.name: given.get(each.fingerprint, 0) / each.training(self._spec.model.seq).windows
            for each in self._proposal.sets
            if any(each.fingerprint in weights for _, weights in self._blends)
        }

    def phases(self) -> Iterator[str]:
        starts = [0, *(phase.from_tokens for phase in self._spec.data.phases)]
        for index, (first_sample, weights) in enumerate(self._blends if self._spec.data.phases else ()):
            ahead = (first_sample + 1 - self._position.samples) * self._spec.model.seq
            step = self.done_steps + batch_ramp.steps_between(self._spec, self.done_tokens, self.done_tokens + ahead)
            when = "over" if index < self._phase_now else "now" if index == self._phase_now else f"step {step:,}"
            when = "after the end" if index > self._phase_now and step > self._spec.train.steps else when
            shares = self._shares(weights) or "its data is not here"
            yield f"from {format_count(starts[index]):>5} tokens ({when}): {shares}"

    def rates(self) -> Iterator[str]:
        optim, end = self._spec.optim, self._spec.train.steps
        if self._proposal.old and self._last_old_step:
            yield from self._rate_change(self._proposal.old)
        turns = {"a new warm-up": optim.rewarm_start, f"a {optim.schedule} decay": chosen_decay_start(optim)}
        for name, step in turns.items():
            if step and self.done_steps <= step < end:
                yield f"{name.replace('wsd', 'linear')} starts from {learning_rate(optim, step):.3g} at step {step:,}"

    def cautions(self) -> Iterator[str]:
        changed = {change.key for change in self._proposal.changes}
        if self._phase_now and "the blend" in changed and "data.phases" not in changed:
            yield (
                "The sets' own weights hold only before the first phase, and the run is past that. "
                f"To change what it reads now, set data.phases.{self._phase_now - 1}.weights.NAME."
            )
        for phase, (first_sample, _) in zip(self._spec.data.phases, self._blends[1:], strict=True):
            if first_sample >= self._position.samples + self._samples_left and self.steps_left > 0:
                yield f"The run ends before its phase from {format_count(phase.from_tokens)} tokens begins."
        for name in ("decay_start", "rewarm_start"):
            if f"optim.{name}" in changed and 0 < (getattr(self._spec.optim, name) or 0) < self._last_old_step:
                yield (
                    f"The run is past optim.{name}, so its rate jumps. For a smooth start, "
                    f"choose step {self._last_old_step} or a later one."
                )

    def _rate_change(self, old: Spec) -> Iterator[str]:
        first, end, old_end = self._last_old_step + 1, self._spec.train.steps, old.train.steps
        before, after = (functools.partial(learning_rate, each.optim) for each in (old, self._spec))
        if first <= end and any(before(step) != after(step) for step in (first, (first + end) // 2, end)):
            yield f"at step {first:,}: {before(first):.3g} -> {after(first):.3g}"
            yield f"at the end: {before(old_end):.3g} (step {old_end:,}) -> {after(end):.3g} (step {end:,})"

    @property
    def _phase_now(self) -> int:
        """0 for the sets' own weights."""
        since = batch_ramp.samples_in_next_steps(self._spec, self.done_tokens, self._last_old_step - self.done_steps)
        return sum(first <= self._position.samples + since for first, _ in self._blends[1:])

    def _shares(self, weights: Mapping[str, float]) -> str:
        total, sets = sum(weights.values()), self._proposal.sets
        return ", ".join(f"{it.name} {weights[it.fingerprint] / total:.1%}" for it in sets if it.fingerprint in weights)
