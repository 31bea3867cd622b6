"""Writes the documents of token files into one, in a seeded random order. A CPU job runs this as a program."""

import dataclasses
import hashlib
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from staffel.data.partial_output import (
    Mark,
    Partial,
    published_files,
    refusal_to_replace,
    sole_writer,
    workshop_of,
)
from staffel.data.provenance import Provenance
from staffel.data.shuffle import piles
from staffel.data.shuffle.keyed_documents import KeyedDocuments
from staffel.data.tokenfile import TokenFile
from staffel.errors import InputError, StaffelError, StorageError
from staffel.run.directory import read_json, write_json
from staffel.spec.notation import format_bytes
from staffel.storage import token_header
from staffel.system import permissions
from staffel.system.permissions import Readers

SUFFIX = ".shuffle.json"
Progress = Callable[[int, int], None]  # Bytes: done, and in all.
_MARK_SECONDS = 2.0
# A document takes 20 bytes of the index, 4 more until that is written, and 16 in a pile.
_BOOKKEEPING_BYTES = 40
_MUST_AGREE = {
    "fingerprint": "tokenizers",
    "eod": "end tokens",
    "bos": "start tokens",
    "chat_template": "chat templates",
}


@dataclass(frozen=True)
class Shuffle:
    """What decides a shuffled token file's bytes, and where it goes."""

    sources: list[str]
    prefix: str
    seed: int
    recipe: str  # A digest of the seed and of what the documents come from.

    @classmethod
    def of(cls, sources: Sequence[str], prefix: str, seed: int) -> "Shuffle":
        return cls(list(sources), prefix, seed, recipe_of(seed, _versions(sources)))

    def check(self) -> None:
        """Refuse sources that cannot become one file."""
        files = self.files()
        _common_dtype(files)
        _common_record(files)

    def files(self) -> list[TokenFile]:
        """Their names and the order in which they were listed play no part."""
        return sorted(map(TokenFile.open, self.sources), key=lambda file: file.fingerprint)

    def run(self, progress: Progress = lambda *_: None) -> TokenFile:
        """Replace what is at the prefix, once the new file is whole. After a kill, this goes on where it was."""
        workshop = workshop_of(self.prefix)
        with sole_writer(self.prefix):
            try:
                self._write(workshop, progress)
            except piles.LostPileError:
                (workshop / "marks").unlink(missing_ok=True)
                _remove_piles(workshop)
                self._write(workshop, progress)
            shutil.rmtree(workshop, ignore_errors=True)
        return TokenFile.open(self.prefix)

    def _write(self, workshop: Path, progress: Progress) -> None:
        files, versions = self.files(), _versions(self.sources)
        dtype, record = _common_dtype(files), _common_record(files)
        source = KeyedDocuments(files, dtype, self.seed)
        halves = [prefix + suffix for prefix in self.sources for suffix in token_header.SUFFIXES]
        readers = Readers.of(halves, workshop.parent)
        # The same work on files that were made again, or with other piles, must not be mixed into this.
        work = recipe_of(self.seed, [self.recipe, versions, piles.MEMORY_BYTES])
        directory = workshop / f"piles-{work}"
        with closing(Partial(self.prefix, dtype, [work], readers)) as partial:
            if not directory.exists() and not partial.mark.documents:
                _remove_piles(workshop)
                _check_room(workshop, source)
            output = _Output(
                partial, work, token_header.width(dtype), lambda done: progress(source.size + done, 2 * source.size)
            )
            piles.sort_into(output, source, directory, lambda done: progress(done, 2 * source.size))
            written = partial.seal()
            if _versions(self.sources) != versions:
                raise StorageError("A source has changed while it was read. Run this again once it is whole.")
            if (written.sequences, written.tokens) != (source.documents, sum(file.tokens for file in files)):
                raise piles.LostPileError(f"{workshop} has lost documents. Run this again.")
            write_json(
                Path(self.prefix + SUFFIX),
                {"seed": self.seed, "recipe": self.recipe, "fingerprint": written.fingerprint},
            )
            permissions.narrow(Path(self.prefix + SUFFIX), readers)
            facts: dict[str, Any] = {"fingerprint": written.fingerprint, "recipe": self.recipe, "shards": None}
            partial.publish(record and dataclasses.replace(record, **facts))


def recipe_of(seed: int, sources: object) -> str:
    return hashlib.sha256(repr((seed, sources)).encode()).hexdigest()[:20]


def result(prefix: str, recipe: str, *, overwrite: bool) -> TokenFile | None:
    """Return the shuffled file, if it is there already. Refuse to replace another."""
    if not (present := published_files(prefix)):
        return None
    with suppress(OSError, StorageError, LookupError, TypeError):
        note = read_json(Path(prefix + SUFFIX))
        if note["recipe"] == recipe and len(present) == 1:
            return None
        if note["recipe"] == recipe and (file := TokenFile.open(prefix)).fingerprint == note["fingerprint"]:
            return file
    if not overwrite:
        raise refusal_to_replace(present[0])
    return None


class _Output:
    """Appends sorted piles to the partial file, whose marks count in keys."""

    def __init__(self, partial: Partial, recipe: str, width: int, progress: Callable[[int], None]) -> None:
        self._partial, self._recipe, self._width, self._progress = partial, recipe, width, progress
        self._waiting: list[Callable[[], None]] = []
        self._marked = time.monotonic()
        self.first_key = partial.mark.record

    def write(self, chunk: piles.Chunk, next_key: int, when_safe: Callable[[], None]) -> None:
        before, lengths = self._partial.mark, chunk.sizes // self._width
        if lengths.max(initial=0) >= 1 << 31:
            raise InputError(f"A document has {lengths.max():,} tokens, which is more than an index can hold.")
        documents, tokens = before.documents + len(lengths), before.tokens + int(lengths.sum())
        mark = Mark(self._recipe, record=next_key, documents=documents, tokens=tokens, done_bytes=tokens * self._width)
        self._partial.add(chunk.ids, lengths.astype("<i4").tobytes(), mark)
        self._partial.start_writeback()
        self._progress(mark.done_bytes)
        self._waiting.append(when_safe)
        if time.monotonic() - self._marked > _MARK_SECONDS:
            self._partial.set_mark()
            for waiting in self._waiting:
                waiting()
            self._waiting, self._marked = [], time.monotonic()


def _versions(sources: Sequence[str]) -> list[tuple[str, list[int]]]:
    return sorted(
        (
            token_header.read_header(prefix).fingerprint,
            [Path(prefix + it).stat().st_mtime_ns for it in token_header.SUFFIXES],
        )
        for prefix in sources
    )


def _remove_piles(workshop: Path) -> None:
    for directory in workshop.glob("piles-*"):
        shutil.rmtree(directory)


def _check_room(workshop: Path, source: KeyedDocuments) -> None:
    """The piles are deleted as the output grows, so both together take little more than the output alone."""
    needed, free = source.size + source.documents * _BOOKKEEPING_BYTES, shutil.disk_usage(workshop).free
    if needed > free:
        raise StorageError(
            f"The shuffled file needs {format_bytes(needed)}, and {workshop.parent} has {format_bytes(free)} free."
        )


def _common_dtype(files: Sequence[TokenFile]) -> str:
    if len(kinds := {file.has_examples: file.prefix for file in files}) > 1:
        raise InputError(f"{kinds[True]} holds examples, and {kinds[False]} plain text. Shuffle each by itself.")
    return str(np.result_type(*{file.dtype for file in files}))


def _common_record(files: Sequence[TokenFile]) -> Provenance | None:
    """Return the sum of the files' records. Afterwards, nothing could tell their tokenizers apart."""
    records = {file.prefix: Provenance.read(file.prefix, file.fingerprint) for file in files}
    known = {prefix: record for prefix, record in records.items() if record}
    if not known:
        return None
    # If one file read special tokens in its texts, the whole has them.
    first, ours = max(known.items(), key=lambda pair: pair[1].tokenizer.reads_special_tokens)
    for prefix, theirs in known.items():
        for name, words in _MUST_AGREE.items():
            if getattr(ours.tokenizer, name) != getattr(theirs.tokenizer, name):
                raise InputError(f"{first} and {prefix} were made with different {words}. Tokenise one of them again.")
    if len(known) < len(records):
        return None
    counts = [field.name for field in dataclasses.fields(ours) if field.type is int]
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in known.values()) for name in counts}
    return dataclasses.replace(ours, **sums)


if __name__ == "__main__":
    order = Path(sys.argv[1])
    try:
        shuffle = Shuffle(**read_json(order))
        if not result(shuffle.prefix, shuffle.recipe, overwrite=True):
            shuffle.run()
    except (StaffelError, OSError) as error:
        write_json(order.with_name("failure.json"), str(error))
        sys.exit(str(error))
