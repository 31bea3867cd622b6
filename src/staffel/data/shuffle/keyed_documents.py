"""Reads the documents of token files in chunks, each with the random key that decides its place after a shuffle."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from staffel.data.corpus.sample_order import derive_seed
from staffel.data.shuffle.piles import Chunk, chunk_borders
from staffel.data.tokenfile import TokenFile
from staffel.storage import token_header

_INDEX_DOCUMENTS = 1 << 17


class KeyedDocuments:
    """The files' documents, end to end, with ids of one type. A document of several sequences becomes one."""

    def __init__(self, files: Sequence[TokenFile], dtype: str, seed: int) -> None:
        self._files, self._dtype, self._seed = files, dtype, derive_seed(seed, "shuffle")
        self._first_documents = [0, *itertools.accumulate(file.document_count() for file in files)]
        self.documents = self._first_documents[-1]
        self.size = sum(file.tokens for file in files) * token_header.dtype_bytes(dtype)

    def chunks(self, first_document: int) -> Iterator[Chunk]:
        for file, (first, end) in zip(self._files, itertools.pairwise(self._first_documents), strict=True):
            for start in range(max(first, first_document), end, _INDEX_DOCUMENTS):
                stop = min(start + _INDEX_DOCUMENTS, end)
                yield from self._file_chunks(file, range(start - first, stop - first), self._keys(range(start, stop)))

    def remove(self) -> None:
        """Do nothing, since the user's files are never deleted."""

    def _file_chunks(self, file: TokenFile, documents: range, keys: NDArray[np.uint64]) -> Iterator[Chunk]:
        starts = _document_starts(file, documents)
        sizes = np.diff(starts) * token_header.dtype_bytes(self._dtype)
        for first, end in itertools.pairwise([0, *chunk_borders(sizes).tolist(), len(sizes)]):
            ids = file.read(int(starts[first]), int(starts[end] - starts[first])).astype(self._dtype, copy=False)
            yield Chunk(ids.data.cast("B"), keys[first:end], sizes[first:end])

    def _keys(self, documents: range) -> NDArray[np.uint64]:
        """Return keys by SplitMix64 (Steele et al. 2014), which never collides and is the same in every numpy."""
        keys = np.arange(documents.start, documents.stop, dtype=np.uint64)
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + np.uint64(self._seed)
        keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return keys ^ keys >> np.uint64(31)


def _document_starts(file: TokenFile, documents: range) -> NDArray[np.int64]:
    """Return each document's first token, and the end of the last. Refuse an index that contradicts itself."""
    with Path(f"{file.prefix}.idx").open("rb") as index:
        count, sequences = token_header.document_count(index, file.sequences), file.sequences
        firsts = np.arange(documents.start, documents.stop + 1)
        if count != sequences:
            firsts = _read_table(index, token_header.boundaries_offset(sequences), "<i8", documents.start, len(firsts))
        first = token_header.first_sequence(index, sequences, count, documents.start)
        end = token_header.first_sequence(index, sequences, count, documents.stop)
        if (firsts[0], firsts[-1]) != (first, end) or (np.diff(firsts) < 0).any():
            raise token_header.damaged_index_error(index.name)
        lengths = _read_table(index, token_header.lengths_span(sequences)[0], "<i4", first, end - first)
        stated = _read_table(index, token_header.starts_offset(sequences), "<i8", first, end - first)
    start, stop = file.document_starts([documents.start, documents.stop])
    starts = start + np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    start_bytes = starts[:-1] * token_header.dtype_bytes(file.dtype)
    if starts[-1] != stop or (lengths < 0).any() or (start_bytes != stated).any():
        raise token_header.damaged_index_error(f"{file.prefix}.idx")
    found: NDArray[np.int64] = starts[firsts - first]
    return found


def _read_table(index: BinaryIO, table_offset: int, dtype: str, first: int, count: int) -> NDArray[Any]:
    index.seek(table_offset + first * np.dtype(dtype).itemsize)
    return np.frombuffer(index.read(count * np.dtype(dtype).itemsize), dtype)
