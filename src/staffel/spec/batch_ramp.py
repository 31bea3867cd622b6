"""The global batch, as a function of the tokens that a run has trained on."""

import math
from collections.abc import Iterator

from staffel.spec.schema.trainer import Spec, Train

Stretch = tuple[int, int]  # A batch size, and how many steps have it.


def sizes(train: Train) -> list[int]:
    """Every batch size of the run, rising."""
    ramp = train.batch_ramp
    rising = range(ramp.start, train.global_batch, ramp.increment or ramp.start) if ramp.start and ramp.tokens else ()
    return [*rising, train.global_batch]


def common_divisor(train: Train) -> int:
    """A layout suits every batch of the run if it suits this one."""
    return math.gcd(*sizes(train))


def batch_at(spec: Spec, tokens: int) -> int:
    """The samples of the step that follows `tokens`. Each size gets the same share of the ramp, as in Megatron-LM."""
    every = sizes(spec.train)
    return every[min(tokens * (len(every) - 1) // (spec.train.batch_ramp.tokens or 1), len(every) - 1)]


def for_steps(spec: Spec, from_tokens: int, steps: int) -> Iterator[Stretch]:
    for size, count in _rising(spec, from_tokens):
        if steps > 0:
            yield size, min(count, steps)
        steps -= count
    if steps > 0:
        yield spec.train.global_batch, steps


def samples_in(spec: Spec, from_tokens: int, steps: int) -> int:
    return sum(size * count for size, count in for_steps(spec, from_tokens, steps))


def steps_between(spec: Spec, from_tokens: int, to_tokens: int) -> int:
    """Rounded up to a whole step. Below zero if `to_tokens` has passed."""
    left, steps = to_tokens - from_tokens, 0
    for size, count in _rising(spec, from_tokens):
        if left <= count * size * spec.model.seq:
            return steps - (-left // (size * spec.model.seq))
        left, steps = left - count * size * spec.model.seq, steps + count
    return steps - (-left // spec.tokens_per_step)


def samples_of_last(spec: Spec, tokens: int, steps: int) -> int:
    """In the step that follows `tokens` and the ones before it, `steps` in all."""
    done = steps_between(spec, 0, tokens)
    return batch_at(spec, tokens) + samples_in(spec, 0, done) - samples_in(spec, 0, done - steps + 1)


def _rising(spec: Spec, tokens: int) -> Iterator[Stretch]:
    """What is left of the ramp."""
    *rising, _ = sizes(spec.train)
    for number, size in enumerate(rising, 1):
        end = -(-number * (spec.train.batch_ramp.tokens or 0) // len(rising))
        if tokens < end:
            count = -((tokens - end) // (size * spec.model.seq))
            yield size, count
            tokens += count * size * spec.model.seq
