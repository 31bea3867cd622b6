"""Sorts documents by a key, out of core: they are split into piles by ranges of the key until each fits in memory."""

import itertools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from staffel.bundled.extras import import_data_library
from staffel.data.partial_output import PartialTokenFile, WriteProgress
from staffel.errors import InputError, StorageError, naming
from staffel.run.files.json_files import read_json
from staffel.storage import token_header
from staffel.system.atomic import write_json

_Item = TypeVar("_Item")
ReportBytes = Callable[[int, int], None]  # Takes the bytes done and the total. Both passes count, so it is doubled.
MEMORY_BYTES = 1 << 25
# What numpy's arrays take for each document in memory, besides its ids.
DOCUMENT_BYTES = 64
_ALL_KEYS = range(1 << 64)
# More piles would make the writes too small for a parallel file system.
_MAX_PILES = 256
# Piles are planned at this share of `MEMORY_BYTES`: their sizes vary by chance, and too large a pile costs a pass.
_TARGET_FILL = 0.85
_SAVE_SECONDS = 10.0
_SYNC_THREADS = 8
_ENTRY = np.dtype([("key", "<u8"), ("size", "<i8")])


class LostPileError(StorageError):
    """A purge or a crash has destroyed some of the temporary files."""


@dataclass(frozen=True)
class Chunk:
    """Some documents in memory, with their keys."""

    ids: bytes | memoryview
    keys: NDArray[np.uint64]
    sizes: NDArray[np.int64]  # In bytes.

    def sorted(self) -> "Chunk":
        """Return the documents in the order of their keys."""
        # Arrow moves pieces of unequal size at the speed of memory, which neither numpy nor Python can.
        arrow, order = import_data_library("pyarrow"), np.argsort(self.keys)
        starts = np.concatenate([[0], np.cumsum(self.sizes)])
        buffers = [None, arrow.py_buffer(starts), arrow.py_buffer(self.ids)]
        documents = arrow.Array.from_buffers(arrow.large_binary(), len(order), buffers)
        indices = arrow.Array.from_buffers(arrow.int64(), len(order), [None, arrow.py_buffer(order)])
        return Chunk(memoryview(documents.take(indices).buffers()[2]), self.keys[order], self.sizes[order])

    def split(self, keys: NDArray[np.uint64]) -> Iterator["Chunk"]:
        """Yield the parts of a sorted chunk that lie before, between and after these keys."""
        starts = np.concatenate([[0], np.cumsum(self.sizes)])
        for first, end in itertools.pairwise([0, *np.searchsorted(self.keys, keys).tolist(), len(self.keys)]):
            yield Chunk(self.ids[starts[first] : starts[end]], self.keys[first:end], self.sizes[first:end])


class DocumentSource(Protocol):
    """Documents that can be read in chunks: the input files, or a pile."""

    documents: int
    size: int  # The bytes that the ids take.

    def chunks(self, first_document: int) -> Iterator[Chunk]: ...

    def remove(self) -> None:
        """Delete any temporary files, once the documents are safely stored elsewhere."""


@dataclass
class Pile:
    """The documents in one range of keys, in two temporary files: their ids, and each one's key and size."""

    path: Path
    documents: int = 0
    size: int = 0

    def append(self, chunk: Chunk) -> None:
        entries = np.empty(len(chunk.keys), _ENTRY)
        entries["key"], entries["size"] = chunk.keys, chunk.sizes
        with naming(self.path), self._ids.open("ab") as ids, self._entries.open("ab") as table:
            ids.write(chunk.ids)
            table.write(entries.tobytes())
            # Linux starts to write these pages to the disk at once, so the next save need not wait for them.
            os.posix_fadvise(ids.fileno(), self.size, 0, os.POSIX_FADV_DONTNEED)
        self.documents, self.size = self.documents + len(entries), self.size + len(chunk.ids)

    def sync(self) -> None:
        for path in (self._ids, self._entries):
            with naming(path), path.open("ab") as file:
                os.fsync(file.fileno())

    def truncate_to_saved(self) -> None:
        """Drop what was written after the sizes were last saved. Raise LostPileError if less than that is left."""
        for path, size in ((self._ids, self.size), (self._entries, self.documents * _ENTRY.itemsize)):
            with path.open("ab") as file:
                if file.tell() < size:
                    raise LostPileError(f"{path} has lost some of its content.")
                file.truncate(size)

    def chunks(self, first_document: int) -> Iterator[Chunk]:
        self.truncate_to_saved()
        with self._ids.open("rb") as ids, self._entries.open("rb") as table:
            block_documents, done = MEMORY_BYTES // DOCUMENT_BYTES, 0
            while len(entries := np.fromfile(table, _ENTRY, min(block_documents, self.documents - done))):
                skipped = max(0, first_document - done)
                done += len(entries)
                ids.seek(int(entries["size"][:skipped].sum()), os.SEEK_CUR)
                for part in np.split(entries[skipped:], chunk_borders(entries["size"][skipped:])):
                    yield Chunk(ids.read(int(part["size"].sum())), part["key"], part["size"])

    def remove(self) -> None:
        self._ids.unlink(missing_ok=True)
        self._entries.unlink(missing_ok=True)

    @property
    def _ids(self) -> Path:
        return self.path.with_suffix(".ids")

    @property
    def _entries(self) -> Path:
        return self.path.with_suffix(".entries")


def chunk_borders(sizes: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return the indices at which to split documents. A chunk has at most `MEMORY_BYTES` after its first document."""
    numbers = (np.cumsum(sizes + DOCUMENT_BYTES) - 1) // MEMORY_BYTES
    return np.flatnonzero(np.diff(numbers)) + 1


def _write_in_background(write: Callable[[_Item], None], items: Iterable[_Item]) -> None:
    """Write one item at a time on another thread, so that the next is read and sorted meanwhile."""
    with ThreadPoolExecutor(1, "writer") as thread:
        pending = thread.submit(lambda: None)
        for item in items:
            pending.result()
            pending = thread.submit(write, item)
        pending.result()


def sort_into(
    output: PartialTokenFile, recipe: str, source: DocumentSource, directory: Path, report: ReportBytes
) -> None:
    """Write the documents in the order of their keys. After a kill, this continues from what `directory` holds."""
    width, written_piles = token_header.dtype_bytes(output.dtype), []

    def write(item: tuple[Chunk, DocumentSource, int]) -> None:
        chunk, pile, next_key = item
        lengths = chunk.sizes // width
        if lengths.max(initial=0) >= 1 << 31:
            raise InputError(f"A document has {lengths.max():,} tokens, which is more than an index can hold.")
        documents, tokens = output.progress.documents + len(lengths), output.progress.tokens + int(lengths.sum())
        progress = WriteProgress(recipe, record=next_key, done_bytes=tokens * width, documents=documents, tokens=tokens)
        is_saved = output.add(chunk.ids, lengths.astype("<i4").tobytes(), progress)
        output.start_writeback()
        report(source.size + progress.done_bytes, 2 * source.size)
        # A pile is deleted only once its documents would outlast a crash.
        written_piles.append(pile)
        while is_saved and written_piles:
            written_piles.pop().remove()

    first_key = output.progress.record
    piles = _small_piles(source, directory, _ALL_KEYS, first_key, lambda done: report(done, 2 * source.size))
    _write_in_background(write, ((_read_whole(pile).sorted(), pile, keys.stop) for pile, keys in piles))


def _small_piles(
    source: DocumentSource, directory: Path, keys: range, first_key: int, report_bytes: Callable[[int], None]
) -> Iterator[tuple[DocumentSource, range]]:
    """Yield each unwritten pile that fits in memory, with its range of keys, in order. Larger piles are split."""
    if first_key >= keys.stop:
        source.remove()
        shutil.rmtree(directory, ignore_errors=True)
    elif (count := _pile_count(source)) == 1:
        yield source, keys
    else:
        borders = [keys.start + (keys.stop - keys.start) * number // count for number in range(count + 1)]
        piles = _distribute(source, directory, borders, report_bytes)
        source.remove()
        for pile, (first, end) in zip(piles, itertools.pairwise(borders), strict=True):
            yield from _small_piles(pile, pile.path, range(first, end), first_key, lambda _: None)


def _read_whole(source: DocumentSource) -> Chunk:
    chunks = list(source.chunks(0))
    return Chunk(
        b"".join([chunk.ids for chunk in chunks]),
        np.concatenate([np.empty(0, np.uint64), *(chunk.keys for chunk in chunks)]),
        np.concatenate([np.empty(0, np.int64), *(chunk.sizes for chunk in chunks)]),
    )


def _pile_count(source: DocumentSource) -> int:
    """Return the number of piles to split the source into. If that takes several passes, all have the same fan-out."""
    memory = source.size + source.documents * DOCUMENT_BYTES
    if memory <= MEMORY_BYTES or source.documents < 2:
        return 1
    needed = min(memory / (MEMORY_BYTES * _TARGET_FILL), source.documents)
    return math.ceil(needed ** (1 / math.ceil(math.log(needed, _MAX_PILES))))


def _distribute(
    source: DocumentSource, directory: Path, borders: list[int], report_bytes: Callable[[int], None]
) -> list[Pile]:
    """Split the source into one pile for each range between `borders`, continuing any earlier work on that."""
    directory.mkdir(exist_ok=True)
    sizes_file, piles = directory / "mark.json", [Pile(directory / str(number)) for number in range(len(borders) - 1)]
    with suppress(FileNotFoundError):
        piles = [Pile(pile.path, *sizes) for pile, sizes in zip(piles, read_json(sizes_file), strict=True)]
    if (done := sum(pile.documents for pile in piles)) == source.documents:
        return piles
    for pile in piles:
        pile.truncate_to_saved()
    inner_borders, saved_at = np.array(borders[1:-1], np.uint64), time.monotonic()

    def append(chunk: Chunk) -> None:
        nonlocal saved_at
        for pile, part in zip(piles, chunk.split(inner_borders), strict=True):
            if len(part.keys):
                pile.append(part)
        report_bytes(sum(pile.size for pile in piles))
        if time.monotonic() - saved_at > _SAVE_SECONDS:
            _save_sizes(sizes_file, piles)
            saved_at = time.monotonic()

    _write_in_background(append, map(Chunk.sorted, source.chunks(done)))
    _save_sizes(sizes_file, piles)
    return piles


def _save_sizes(path: Path, piles: list[Pile]) -> None:
    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        list(pool.map(Pile.sync, piles))
    write_json(path, [[pile.documents, pile.size] for pile in piles])
