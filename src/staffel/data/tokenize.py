"""Turns files of text into one token file. Workers encode blocks, and one process writes them in their order."""

import functools
import hashlib
import itertools
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from staffel.data import header
from staffel.data.chat import example_encoder
from staffel.data.conversations import TOO_DEEP, ExampleError
from staffel.data.locks import Locks
from staffel.data.partial import Mark, Partial, was_being_published, workshop_of
from staffel.data.provenance import Identity, Provenance
from staffel.data.records import Block, Broken, Reader, json_of, text_of
from staffel.data.tokenfile import dtype_for
from staffel.data.tokenizer import Encode, Tokenizer
from staffel.errors import InputError, StaffelError, StorageError
from staffel.run.processes import die_with_parent
from staffel.run.rights import Readers

_BLOCKS_A_WORKER = 4
# Set before the workers fork, so that they share one copy of the tokenizer.
_work: "Callable[[Block], _Encoded]"


@dataclass(frozen=True)
class Order:
    """What decides a token file's bytes, and where it goes."""

    inputs: list[str]
    prefix: str
    field: str | None = None
    unit: str = "file"
    shards: int | None = None

    def recipes(self, tokenizer: Tokenizer) -> list[str]:
        """For each input, a digest of the settings and of the inputs up to it."""
        identity = tokenizer.identity
        digest = hashlib.sha256(repr((tokenizer.digest, identity.eod, identity.bos, self.field, self.unit)).encode())
        recipes = []
        for path in map(Path, self.inputs):
            digest.update(repr((path.name, (found := path.stat()).st_size, found.st_mtime_ns)).encode())
            recipes.append(digest.hexdigest()[:20])
        return recipes

    def result(self, tokenizer: Tokenizer, *, overwrite: bool) -> Provenance | None:
        """The token file's record, if it is there already. Refuses to replace another."""
        present = [path for suffix in header.SUFFIXES if os.path.lexists(path := Path(self.prefix + suffix))]
        if not present or (len(present) == 1 and was_being_published(self.prefix)):
            return None
        is_whole = len(present) > 1
        with suppress(StorageError):
            found = Provenance.read(self.prefix, header.read_header(self.prefix).fingerprint if is_whole else None)
            if found and found.recipe == self.recipes(tokenizer)[-1]:
                # What a purge has left of these very files is made again.
                return found if is_whole else None
        if not overwrite:
            raise InputError(
                f"{present[0]} exists, and was made from other inputs or settings. A run may be reading it. "
                "Choose another --output, or add --overwrite."
            )
        return None


@dataclass(frozen=True)
class Watcher:
    progress: Callable[[int, int], None] = lambda *_: None  # Bytes of the inputs: done, and in all.
    note: Callable[[str], None] = lambda _: None
    way_out: str = "Mend it, or add --skip-broken, and run this again."  # Of a broken record.


@dataclass(frozen=True)
class _Encoded:
    ids: bytes
    lengths: bytes
    empty: int
    broken: list[tuple[int, str]]


def tokenize(
    order: Order, tokenizer: Tokenizer, workers: int, watcher: Watcher, *, skip_broken: bool = False
) -> Provenance:
    """Replaces what is at the prefix, once the new file is whole."""
    identity, recipes = tokenizer.identity, order.recipes(tokenizer)
    with closing(Locks(workshop_of(order.prefix) / "lock")) as locks:
        if not locks.take():
            raise InputError(f"Another process is writing {order.prefix}.bin. Wait for it, or end it.")
        dtype = header.EXAMPLES if tokenizer.chat else dtype_for(identity.vocab - 1)
        readers = Readers.of(order.inputs, Path(order.prefix).parent)
        with closing(Partial(order.prefix, dtype, recipes, readers)) as partial:
            if partial.mark.documents:
                watcher.note(f"Going on after {partial.mark.documents:,} documents that are done already.")
            pieces = _encoded(order, tokenizer, workers, partial.mark, watcher)
            _write(order, recipes, pieces, partial, watcher, skip_broken)
            mark = partial.mark
            if not mark.documents and not order.shards:
                partial.discard()
                what = "example with an answer" if tokenizer.chat else "text"
                raise InputError(
                    f"There is no {what} in {order.inputs[0]}{' or the other files' * (len(recipes) > 1)}."
                )
            counts = (mark.documents, mark.tokens, mark.skipped, mark.empty)
            provenance = Provenance(identity, partial.seal().fingerprint, recipes[-1], *counts, order.shards)
            partial.publish(provenance)
        partial.discard()
    return provenance


_Piece = tuple[int, Reader, Block, _Encoded]


def _write(
    order: Order, recipes: list[str], pieces: Iterator[_Piece], partial: Partial, watcher: Watcher, skip_broken: bool
) -> None:
    starts = [0, *itertools.accumulate(Path(path).stat().st_size for path in order.inputs)]
    with closing(pieces):  # type: ignore[type-var]
        for index, reader, block, encoded in pieces:
            for number, reason in encoded.broken:
                place = f"{order.inputs[index]}:{number}: this {reader.counts}"
                if not skip_broken:
                    partial.set_mark()
                    raise InputError(f"{place} is broken: {reason}. {watcher.way_out}")
                watcher.note(f"{place} is skipped: {reason}.")
            before, lengths = partial.mark, np.frombuffer(encoded.lengths, "<i4")
            mark = Mark(recipes[index], index, block.records[-1][0], starts[index] + block.read_bytes)
            mark.documents, mark.tokens = before.documents + len(lengths), before.tokens + int(lengths.sum(dtype=int))
            mark.skipped, mark.empty = before.skipped + len(encoded.broken), before.empty + encoded.empty
            partial.add(encoded.ids, encoded.lengths, mark)
            watcher.progress(mark.done_bytes, starts[-1])


def _encoded(order: Order, tokenizer: Tokenizer, workers: int, mark: Mark, watcher: Watcher) -> Iterator[_Piece]:
    """In the inputs' order. Only a few blocks a worker are in memory at a time."""
    global _work
    if tokenizer.chat:
        _work = functools.partial(_encode_examples, example_encoder(tokenizer))
    else:
        _work = functools.partial(_encode_texts, tokenizer.encoder(), tokenizer.identity)
    waiting: deque[tuple[int, Reader, Block, Future[_Encoded]]] = deque()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _prepare_worker)
    try:
        # Forks the workers now, before a reader starts any thread.
        pool.submit(int).result()
        for index, reader, block in _blocks(order, mark, watcher):
            waiting.append((index, reader, block, pool.submit(_encode_block, block)))
            while len(waiting) >= (1 if block.ends_broken else workers * _BLOCKS_A_WORKER):
                *place, future = waiting.popleft()
                yield *place, future.result()  # type: ignore[misc]
        for *place, future in waiting:
            yield *place, future.result()  # type: ignore[misc]
    except (BrokenProcessPool, MemoryError):
        raise StaffelError("A worker was killed, or memory ran out. Run this again, with fewer --workers.") from None
    finally:
        # Without the wait, Python's own at exit races with the pool's thread and may print a traceback.
        pool.shutdown(cancel_futures=True)


def look_into(order: Order, watcher: Watcher) -> None:
    """Says which field is taken, or refuses the first input, before any job is queued for it."""
    next(_blocks(order, Mark(), watcher), None)


def _blocks(order: Order, mark: Mark, watcher: Watcher) -> Iterator[tuple[int, Reader, Block]]:
    told = {None, order.field, "text"}
    for index, path in list(enumerate(order.inputs))[mark.input :]:
        reader = Reader(Path(path), order.field, order.unit)
        for block in reader.blocks(after=mark.record if index == mark.input else 0):
            if reader.field not in told:
                told.add(reader.field)
                taken = f"has no field `{order.field or 'text'}`, so `{reader.field}` is taken"
                watcher.note(f"{path} {taken}. --field names another.")
            yield index, reader, block


def _prepare_worker() -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _encode_block(block: Block) -> _Encoded:
    return _work(block)


def _encode_examples(encode: Callable[[Any], Any], block: Block) -> _Encoded:
    examples, broken = [], []
    for number, content in block.records:
        try:
            if isinstance(record := json_of(content), Broken):
                broken.append((number, record.reason))
            elif (ids := encode(record)) is not None:
                examples.append(ids)
        except ExampleError as error:
            broken.append((number, str(error)))
        except RecursionError:
            broken.append((number, TOO_DEEP))
    lengths, empty = np.array(list(map(len, examples)), "<i4"), len(block.records) - len(broken) - len(examples)
    return _Encoded(b"".join(ids.tobytes() for ids in examples), lengths.tobytes(), empty, broken)


def _encode_texts(encode: Encode, identity: Identity, block: Block) -> _Encoded:
    texts = [(number, text_of(content, block.field)) for number, content in block.records]
    broken = [(number, text.reason) for number, text in texts if isinstance(text, Broken)]
    documents = [ids for ids in encode([text for _, text in texts if isinstance(text, str) and text]) if ids]
    start = [] if identity.bos is None else [identity.bos]
    ids: list[int] = []
    for document in documents:
        ids += start
        ids += document
        ids.append(identity.eod)
    lengths = np.array([len(start) + len(document) + 1 for document in documents], "<i4")
    packed = np.array(ids, dtype_for(identity.vocab - 1)).tobytes()
    return _Encoded(packed, lengths.tobytes(), len(texts) - len(broken) - len(documents), broken)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))
