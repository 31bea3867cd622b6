"""Turns files of text into one token file. Workers encode blocks, and one process writes them in their order."""

import dataclasses
import functools
import hashlib
import itertools
import multiprocessing
import os
import signal
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from staffel.data.chat.chat_encoder import ExampleEncoder, example_encoder
from staffel.data.chat.conversations import TOO_DEEP, ExampleError
from staffel.data.partial_output import (
    Mark,
    Partial,
    last_mark,
    published_files,
    refusal_to_replace,
    sole_writer,
)
from staffel.data.provenance import Provenance
from staffel.data.tokenfile import dtype_for
from staffel.data.tokenize.records import Block, Broken, Reader, json_of, text_of
from staffel.data.tokenizer.documents import DocumentEncoder
from staffel.data.tokenizer.encoding import Tokenizer
from staffel.errors import InputError, StaffelError, StorageError
from staffel.storage import token_header
from staffel.system.permissions import Readers
from staffel.system.processes import die_with_parent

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
        if not (present := published_files(self.prefix)):
            return None
        is_whole, found = len(present) > 1, None
        with suppress(StorageError):
            found = Provenance.read(
                self.prefix, token_header.read_header(self.prefix).fingerprint if is_whole else None
            )
            if found and found.recipe == self.recipes(tokenizer)[-1]:
                # What a purge has left of these very files is made again.
                return found if is_whole else None
        if not overwrite:
            options = self._options_that_made(found, tokenizer) if found else None
            raise refusal_to_replace(present[0], options)
        return None

    def _options_that_made(self, found: Provenance, tokenizer: Tokenizer) -> str | None:
        """Return the options for special tokens with which this order gives the file that is there, if any do."""
        bos, reads = found.tokenizer.bos, found.tokenizer.reads_special_tokens
        identity = dataclasses.replace(tokenizer.identity, bos=bos, reads_special_tokens=reads)
        if self.recipes(dataclasses.replace(tokenizer, identity=identity))[-1] != found.recipe:
            return None
        options = ["--no-bos" if bos is None else f"--bos={bos}"] * (bos != tokenizer.identity.bos)
        return " ".join(options + ["--special-tokens"] * (reads and not tokenizer.identity.reads_special_tokens))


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
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # Under the names of `Provenance`'s fields.


def tokenize(
    order: Order, tokenizer: Tokenizer, workers: int, watcher: Watcher, *, skip_broken: bool = False
) -> Provenance:
    """Replaces what is at the prefix, once the new file is whole."""
    identity, recipes = tokenizer.identity, order.recipes(tokenizer)
    with sole_writer(order.prefix):
        dtype = dtype_of(tokenizer)
        readers = Readers.of(order.inputs, Path(order.prefix).parent)
        had_begun = last_mark(order.prefix).documents > 0
        with closing(Partial(order.prefix, dtype, recipes, readers)) as partial:
            if partial.mark.documents:
                watcher.note(f"Going on after {partial.mark.documents:,} documents that are done already.")
            elif had_begun:
                watcher.note("Starting again: the half-made file came from other inputs or settings.")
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
            provenance = Provenance(
                identity,
                partial.seal().fingerprint,
                recipes[-1],
                *counts,
                order.shards,
                mark.special_tokens,
                mark.unknown_tokens,
            )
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
            if encoded.broken and not skip_broken:
                partial.set_mark()
            report_broken(order.inputs[index], reader, encoded.broken, watcher, skip_broken=skip_broken)
            before, lengths = partial.mark, np.frombuffer(encoded.lengths, "<i4")
            mark = Mark(recipes[index], index, block.records[-1][0], starts[index] + block.read_bytes)
            mark.documents, mark.tokens = before.documents + len(lengths), before.tokens + int(lengths.sum(dtype=int))
            mark.skipped, mark.empty = before.skipped + len(encoded.broken), before.empty + encoded.empty
            mark.special_tokens = before.special_tokens + encoded.counts.get("special_tokens", 0)
            mark.unknown_tokens = before.unknown_tokens + encoded.counts.get("unknown_tokens", 0)
            partial.add(encoded.ids, encoded.lengths, mark)
            watcher.progress(mark.done_bytes, starts[-1])


def report_broken(
    path: str, reader: Reader, broken: list[tuple[int, str]], watcher: Watcher, *, skip_broken: bool
) -> None:
    """Refuse the first broken record, or name each as skipped."""
    for number, reason in broken:
        place = f"{path}:{number}: this {reader.counts}"
        if not skip_broken:
            raise InputError(f"{place} is broken: {reason}. {watcher.way_out}")
        watcher.note(f"{place} is skipped: {reason}.")


def dtype_of(tokenizer: Tokenizer) -> str:
    return token_header.EXAMPLES if tokenizer.chat else dtype_for(tokenizer.identity.vocab - 1)


def block_encoder(tokenizer: Tokenizer) -> Callable[[Block], _Encoded]:
    if tokenizer.chat:
        return functools.partial(_encode_examples, example_encoder(tokenizer))
    return functools.partial(_encode_texts, DocumentEncoder(tokenizer), dtype_of(tokenizer))


def _encoded(order: Order, tokenizer: Tokenizer, workers: int, mark: Mark, watcher: Watcher) -> Iterator[_Piece]:
    """In the inputs' order. Only a few blocks a worker are in memory at a time."""
    global _work
    _work = block_encoder(tokenizer)
    waiting: deque[tuple[int, Reader, Block, Future[_Encoded]]] = deque()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _prepare_worker)
    try:
        # Forks the workers now, before a reader starts any thread.
        pool.submit(int).result()
        for index, reader, block in blocks_of(order, mark, watcher):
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
    next(blocks_of(order, Mark(), watcher), None)


def blocks_of(order: Order, mark: Mark, watcher: Watcher) -> Iterator[tuple[int, Reader, Block]]:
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


def _encode_examples(encode: ExampleEncoder, block: Block) -> _Encoded:
    examples, broken, encode.counts = [], [], Counter()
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
    return _Encoded(b"".join(ids.tobytes() for ids in examples), lengths.tobytes(), empty, broken, encode.counts)


def _encode_texts(encode: DocumentEncoder, dtype: str, block: Block) -> _Encoded:
    records = [(number, text_of(content, block.field)) for number, content in block.records]
    texts = [(number, text) for number, text in records if isinstance(text, str) and text]
    documents = encode([text for _, text in texts])
    broken = [(number, text.reason) for number, text in records if isinstance(text, Broken)]
    broken += [(texts[index][0], reason) for index, reason in documents.broken.items()]
    ids = np.fromiter(itertools.chain.from_iterable(documents.ids), dtype)
    lengths = np.array(list(map(len, documents.ids)), "<i4")
    counts = {"special_tokens": documents.special_tokens, "unknown_tokens": documents.unknown_tokens}
    return _Encoded(ids.tobytes(), lengths.tobytes(), len(records) - len(broken) - len(lengths), sorted(broken), counts)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))
