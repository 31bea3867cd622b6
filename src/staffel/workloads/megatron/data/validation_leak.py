"""Finds a validation set that was also tokenised into a training set, as when a glob matches its file too."""

from collections.abc import Collection, Iterator, Sequence

from staffel.data.corpus.datasets import Dataset
from staffel.data.tokenfile import TokenFile
from staffel.spec.findings import Findings

# The indexes of this many documents have 64 MB of lengths, which is as much as a login node should search.
_MOST_DOCUMENTS = 1 << 24
_PROBES, _PROBE_DOCUMENTS, _MOST_CANDIDATES = 32, 8, 4


def check_overlap(sets: Sequence[Dataset], known: Collection[str], findings: Findings) -> None:
    """Refuse such a set. Files whose fingerprints are all `known` to the run have passed before."""
    held_out = [(each.name, shard.file) for each in sets if each.weight is None for shard in each.shards]
    trained = [(each.name, shard.file) for each in sets if each.weight is not None for shard in each.shards]
    pairs = [
        (held_name, held, name, file)
        for held_name, held in held_out
        for name, file in trained
        if not (held.fingerprint in known and file.fingerprint in known)
    ]
    documents = 0
    for held_name, held, name, file in sorted(pairs, key=lambda pair: pair[1].sequences + pair[3].sequences):
        documents += held.sequences + file.sequences
        if documents > _MOST_DOCUMENTS:
            return
        if _shares_documents(held, file):
            findings.error(
                ("validation.sets", "data.sets"),
                f"set {name} would train on documents of the validation set {held_name}. "
                "Does its path also match that set's file? Give it a path that leaves the file out.",
            )
            return


def _shares_documents(held: TokenFile, trained: TokenFile) -> bool:
    """A file that went into both has the same sequence of lengths in both indexes, and then the same tokens."""
    lengths, other_lengths = held.lengths(), trained.lengths()
    searched, count = other_lengths.tobytes(), min(_PROBE_DOCUMENTS, len(lengths))
    for first in {(len(lengths) - count) * probe // (_PROBES - 1) for probe in range(_PROBES)}:
        probed = lengths[first : first + count]
        for other_first in _occurrences(probed.tobytes(), searched):
            tokens = int(probed.sum())
            ours = held.read(int(lengths[:first].sum()), tokens)
            if tokens and (ours == trained.read(int(other_lengths[:other_first].sum()), tokens)).all():
                return True
    return False


def _occurrences(lengths: bytes, searched: bytes) -> Iterator[int]:
    """Yield the first few sequences at which these 32-bit lengths occur."""
    place = -1
    for _ in range(_MOST_CANDIDATES):
        place = searched.find(lengths, place + 1)
        if place < 0:
            return
        if place % 4 == 0:
            yield place // 4
