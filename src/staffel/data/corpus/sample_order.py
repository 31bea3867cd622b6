"""Which window of which set is sample `i`. It is a function, so there is no index to build, store or outgrow.

Runs resume through this arithmetic. Any change to its results is a change of format.
"""

import bisect
import dataclasses
import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

_LONGEST_PATTERN = 100_000
_ROUNDS = 6
Blend = tuple[int, Mapping[str, float]]  # Its first sample, and its weights.


def seed_of(*parts: object) -> int:
    """63 bits that depend on every part, on any machine and in any Python."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest(), "little") >> 1


def permute(index: int, size: int, key: int) -> int:
    """Where a seeded shuffle of `range(size)` puts `index`: a Feistel network, repeated until it lands in range."""
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (seed_of(key, turn, right) & mask)
        index = left << half | right
        if index < size:
            return index


def pattern_counts(weights: Mapping[str, float]) -> dict[str, int]:
    """How often each set comes in the repeating pattern: each share to one part in 100,000, and at least once."""
    total = sum(map(Fraction, weights.values()))
    counts = {name: max(1, round(Fraction(weights[name]) / total * _LONGEST_PATTERN)) for name in sorted(weights)}
    common = math.gcd(*counts.values())
    return {name: count // common for name, count in counts.items()}


@dataclass(frozen=True)
class Segment:
    """From `first_sample` on, sets come by `counts`. `offsets` are the samples that each had given by then."""

    first_sample: int
    counts: dict[str, int]
    offsets: dict[str, int]

    def pattern(self) -> tuple[list[str], list[int]]:
        """One period: each place's set, and how often that set has come before it. Each set is spread evenly."""
        import numpy as np

        names = sorted(self.counts)
        turns = [np.arange(self.counts[name]) for name in names]
        owners = np.repeat(np.arange(len(names)), [len(turn) for turn in turns])
        order = np.argsort(np.concatenate([(turn + 0.5) / len(turn) for turn in turns]), kind="stable")
        return [names[owner] for owner in owners[order]], np.concatenate(turns)[order].tolist()

    def given_before(self, sample: int) -> dict[str, int]:
        owners, _ = self.pattern()
        periods, rest = divmod(sample - self.first_sample, len(owners))
        given, begun = dict(self.offsets), Counter(owners[:rest])
        for name, count in self.counts.items():
            given[name] = given.get(name, 0) + periods * count + begun[name]
        return given


@dataclass(frozen=True)
class Position:
    """Where a run stands in its data. Sets are named by fingerprint."""

    samples: int = 0
    segments: tuple[Segment, ...] = ()
    skipped: tuple[tuple[int, int], ...] = ()  # Ranges of samples, without their ends, that no batch may touch.

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Position":
        segments = tuple(Segment(**segment) for segment in content["segments"])
        return cls(content["samples"], segments, tuple((first, end) for first, end in content["skipped"]))

    def advanced(self, samples: int) -> "Position":
        return dataclasses.replace(self, samples=self.samples + samples)

    def skipping(self, ranges: Iterable[Sequence[int]]) -> "Position":
        return dataclasses.replace(self, skipped=tuple(sorted({*self.skipped, *((a, b) for a, b in ranges)})))

    def at_batch(self, size: int) -> "Position":
        """Where the next batch starts: here, or behind the skipped ranges that it would touch."""
        start = self.samples
        for first, end in self.skipped:
            if first < start + size and start < end:
                start = end
        return dataclasses.replace(self, samples=start)

    def given(self) -> dict[str, int]:
        """How many samples each set has given so far."""
        return begun[-1].given_before(self.samples) if (begun := self._begun()) else {}

    def blending(self, weights: Mapping[str, float]) -> "Position":
        """Go on with these weights. Each set continues where it was, also one that is left out for a while."""
        counts, segments = pattern_counts(weights), self._begun()
        if not segments or segments[-1].counts != counts:
            segments = (*segments, Segment(self.samples, counts, self.given()))
        return dataclasses.replace(self, segments=segments)

    def following(self, blends: Sequence[Blend]) -> "Position":
        """Go on with the last blend that has begun, and lay out the later ones. What has been read stays as it was."""
        position = self.blending(blend_at(blends, self.samples))
        for first_sample, weights in blends:
            if first_sample > self.samples:
                position = dataclasses.replace(position, samples=first_sample).blending(weights)
        return dataclasses.replace(position, samples=self.samples)

    def blend_changes_before(self, sample: int) -> bool:
        return any(self.samples <= segment.first_sample < sample for segment in self.segments)

    def _begun(self) -> tuple[Segment, ...]:
        return tuple(segment for segment in self.segments if segment.first_sample < self.samples)


def blend_at(blends: Sequence[Blend], sample: int) -> Mapping[str, float]:
    return next(weights for first_sample, weights in reversed(blends) if first_sample <= sample)


class Order:
    def __init__(self, position: Position, windows: Mapping[str, int], seed: int) -> None:
        self._segments = position.segments
        self._patterns: dict[int, tuple[list[str], list[int]]] = {}
        self._windows = windows
        self._seed = seed

    def locate(self, sample: int) -> tuple[str, int]:
        """The sample's set and window. Each of a set's windows comes once in each of its epochs."""
        index = bisect.bisect_right(self._segments, sample, key=lambda segment: segment.first_sample) - 1
        segment = self._segments[index]
        if index not in self._patterns:
            self._patterns[index] = segment.pattern()
        owners, turns = self._patterns[index]
        periods, place = divmod(sample - segment.first_sample, len(owners))
        name = owners[place]
        given = segment.offsets.get(name, 0) + periods * segment.counts[name] + turns[place]
        epoch, rest = divmod(given, self._windows[name])
        return name, permute(rest, self._windows[name], seed_of(self._seed, name, epoch))
