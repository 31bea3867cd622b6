"""Chooses the part of a dataset that is held out for validation, so that it represents the whole dataset.

The shards, end to end, are divided into equal strata, and each stratum gives one span at a random place. The choice
depends only on the files and the share, so runs with other seeds and sequence lengths validate on the same text.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from staffel.data.corpus.datasets import Shard, Span
from staffel.data.corpus.sample_order import derive_seed
from staffel.data.tokenfile import TokenFile
from staffel.storage import token_header

# Each stratum costs `submit` two index seeks. With 256, a category in sorted data gets its share to within 0.4 points.
_STRATA = 256
_FEW_DOCUMENTS, _LONG_DOCUMENT_TOKENS = 16, 2048
_MAX_MISS_FACTOR = 4


def hold_out(files: Sequence[TokenFile], share: float) -> list[Shard]:
    """Return a shard for each file, in their order, with that share of all the files held out."""
    ordered = sorted(files, key=lambda file: file.fingerprint)
    spans = dict(zip(ordered, _held_out_spans(ordered, share) if share and files else [[] for _ in files], strict=True))
    return [Shard(file, file.tokens, file.tokens, tuple(spans[file])) for file in files]


def choose_spans(counts: Sequence[int], wanted: int, strata: int, seed: int) -> list[list[Span]]:
    """Choose `wanted` items in `strata` spans from files with `counts` items, and return each file's spans."""
    firsts = [0, *itertools.accumulate(counts)]
    found: list[list[Span]] = [[] for _ in counts]
    for start, end in _stratified_spans(firsts[-1], wanted, strata, seed):
        while start < end:
            file = bisect.bisect_right(firsts, start) - 1
            stop = min(end, firsts[file + 1])
            found[file].append((start - firsts[file], stop - firsts[file]))
            start = stop
    return found


def _held_out_spans(files: Sequence[TokenFile], share: float) -> list[list[Span]]:
    """Return each file's spans: whole documents, or passages if documents are too few and long, as books are."""
    seed, max_strata = derive_seed(*(file.fingerprint for file in files)), max(_STRATA, len(files))
    counts, tokens = [file.document_count() for file in files], sum(file.tokens for file in files)
    wanted = min(max(1, round(share * sum(counts))), sum(counts) - 1)
    chosen = choose_spans(counts, wanted, min(wanted, max_strata), seed)
    documents = [_token_spans(file, spans) for file, spans in zip(files, chosen, strict=True)]
    held_tokens, wanted_tokens = sum(end - start for spans in documents for start, end in spans), round(share * tokens)
    are_few_and_long = wanted < _FEW_DOCUMENTS and tokens > sum(counts) * _LONG_DOCUMENT_TOKENS
    misses_share = not wanted_tokens / _MAX_MISS_FACTOR <= held_tokens <= wanted_tokens * _MAX_MISS_FACTOR
    if files[0].has_examples or not (are_few_and_long or misses_share):
        return documents
    passages = min(max(1, wanted_tokens // _LONG_DOCUMENT_TOKENS), max_strata)
    return choose_spans([file.tokens for file in files], wanted_tokens, passages, seed)


def _stratified_spans(total: int, wanted: int, strata: int, seed: int) -> Iterator[Span]:
    """Yield a span at a random place in each stratum. A fixed stride could keep hitting one interleaved source."""
    for stratum in range(strata):
        first, end = total * stratum // strata, total * (stratum + 1) // strata
        size = min(wanted * (stratum + 1) // strata - wanted * stratum // strata, end - first)
        start = first + derive_seed(seed, stratum) % (end - first - size + 1)
        yield start, start + size


def _token_spans(file: TokenFile, documents: Sequence[Span]) -> list[Span]:
    borders = file.document_starts(itertools.chain(*documents))
    if borders != sorted(borders):
        raise token_header.damaged_index_error(f"{file.prefix}.idx")
    return list(zip(borders[::2], borders[1::2], strict=True))
