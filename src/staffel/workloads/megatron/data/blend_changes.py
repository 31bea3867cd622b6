"""How a new submission's data differs from the data that the run has."""

from collections.abc import Iterator, Sequence

from staffel.data.corpus.datasets import Dataset, initial_blend
from staffel.data.corpus.sample_order import pattern_counts
from staffel.data.provenance import TokenizerIdentity
from staffel.spec.changes import Change
from staffel.spec.schema.keys import OnChange


def blend_changes(old: Sequence[Dataset], new: Sequence[Dataset]) -> Iterator[Change]:
    if initial_blend(new) and pattern_counts(initial_blend(old)) != pattern_counts(initial_blend(new)):
        before, after = _shares(old), _shares(new)
        yield Change("the blend", before, after if after != before else "nearly the same shares", OnChange.TRAINING)
    fingerprints = {each.name: each.fingerprint for each in old}
    for each in new:
        # A set with weight 0 may have its turn in a phase.
        if each.weight is not None and each.name in fingerprints and each.fingerprint not in fingerprints.values():
            yield Change(f"set {each.name}", "its old content", "other content, read from its start", OnChange.TRAINING)


def tokenizer_changes(old: TokenizerIdentity | None, new: TokenizerIdentity | None) -> Iterator[Change]:
    if old and new and old.fingerprint != new.fingerprint:
        yield Change("the data's tokenizer", old.name, new.name + ", with other ids", OnChange.FIXED)


def _shares(sets: Sequence[Dataset]) -> str:
    total = sum(initial_blend(sets).values())
    return ", ".join(f"{each.name} {each.weight / total:.2%}" for each in sets if each.weight)
