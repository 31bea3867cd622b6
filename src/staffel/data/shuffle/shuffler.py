"""Writes the documents of token files into one, in a seeded random order. A CPU job runs this as a program."""

import dataclasses
import hashlib
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from staffel.data.partial_output import (
    PartialTokenFile,
    WriteProgress,
    is_finished,
    partial_directory,
    sole_writer,
)
from staffel.data.provenance import Provenance, total_counts
from staffel.data.shuffle import piles
from staffel.data.shuffle.keyed_documents import KeyedDocuments
from staffel.data.tokenfile import TokenFile
from staffel.errors import InputError, StaffelError, StorageError
from staffel.run.directory import read_json
from staffel.spec.notation import format_bytes
from staffel.storage import token_header
from staffel.system import permissions
from staffel.system.atomic import write_json
from staffel.system.permissions import Readers

SUFFIX = ".shuffle.json"
Progress = Callable[[int, int], None]  # Bytes: done, and in all.
# A document takes 20 bytes of the index, 4 more until that is written, and 16 in a pile.
_BOOKKEEPING_BYTES = 40
_MUST_AGREE = {
    "fingerprint": "tokenizers",
    "eod": "end tokens",
    "bos": "start tokens",
    "chat_template": "chat templates",
}


@dataclass(frozen=True)
class ShuffleTask:
    """What decides a shuffled token file's bytes, and where it goes."""

    sources: list[str]
    prefix: str
    seed: int
    recipe: str  # A digest of the seed and of what the documents come from.

    @classmethod
    def of(cls, sources: Sequence[str], prefix: str, seed: int) -> "ShuffleTask":
        return cls(list(sources), prefix, seed, shuffle_recipe(seed, _versions(sources)))

    def check(self) -> None:
        """Refuse sources that cannot become one file."""
        files = self.files()
        _common_dtype(files)
        _common_record(files)

    def files(self) -> list[TokenFile]:
        """Their names and the order in which they were listed play no part."""
        return sorted(map(TokenFile.open, self.sources), key=lambda file: file.fingerprint)

    def readers(self) -> Readers:
        """Return who may read all of the sources, and so may read the output."""
        paths = [prefix + suffix for prefix in self.sources for suffix in token_header.SUFFIXES]
        return Readers.of(paths, Path(self.prefix).parent)

    def run(self, progress: Progress = lambda *_: None) -> TokenFile:
        """Replace what is at the prefix, once the new file is whole. After a kill, this goes on where it was."""
        workshop = partial_directory(self.prefix)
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
        readers = self.readers()
        # The same work on files that were made again, or with other piles, must not be mixed into this.
        work = shuffle_recipe(self.seed, [self.recipe, versions, piles.MEMORY_BYTES])
        directory = workshop / f"piles-{work}"
        with closing(PartialTokenFile(self.prefix, dtype, [work], readers)) as partial:
            if not directory.exists() and not partial.progress.documents:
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
            note = Path(self.prefix + SUFFIX)
            write_json(note, {"seed": self.seed, "recipe": self.recipe, "fingerprint": written.fingerprint})
            permissions.narrow(note, readers)
            if record:
                record = dataclasses.replace(record, fingerprint=written.fingerprint, recipe=self.recipe, shards=None)
            partial.publish(record)


def shuffle_recipe(seed: int, sources: object) -> str:
    return hashlib.sha256(repr((seed, sources)).encode()).hexdigest()[:20]


def finished_shuffle(prefix: str, recipe: str, *, overwrite: bool) -> TokenFile | None:
    """Return the shuffled file if it is already made. Without `overwrite`, refuse any other file at the prefix."""
    fingerprint = None
    with suppress(OSError, StorageError, LookupError, TypeError):
        record = read_json(Path(prefix + SUFFIX))
        fingerprint = record["fingerprint"] if record["recipe"] == recipe else None
    return TokenFile.open(prefix) if is_finished(prefix, fingerprint, overwrite=overwrite) else None


class _Output:
    """Appends sorted piles to the partial file, whose marks count in keys."""

    def __init__(self, partial: PartialTokenFile, recipe: str, width: int, progress: Callable[[int], None]) -> None:
        self._partial, self._recipe, self._width, self._progress = partial, recipe, width, progress
        self._waiting: list[Callable[[], None]] = []
        self.first_key = partial.progress.record

    def write(self, chunk: piles.Chunk, next_key: int, when_safe: Callable[[], None]) -> None:
        before, lengths = self._partial.progress, chunk.sizes // self._width
        if lengths.max(initial=0) >= 1 << 31:
            raise InputError(f"A document has {lengths.max():,} tokens, which is more than an index can hold.")
        documents, tokens = before.documents + len(lengths), before.tokens + int(lengths.sum())
        mark = WriteProgress(
            self._recipe, record=next_key, documents=documents, tokens=tokens, done_bytes=tokens * self._width
        )
        is_saved = self._partial.add(chunk.ids, lengths.astype("<i4").tobytes(), mark)
        self._partial.start_writeback()
        self._progress(mark.done_bytes)
        self._waiting.append(when_safe)
        while is_saved and self._waiting:
            self._waiting.pop(0)()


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
    return dataclasses.replace(ours, **total_counts(known.values()))


if __name__ == "__main__":
    order = Path(sys.argv[1])
    try:
        shuffle = ShuffleTask(**read_json(order))
        if not finished_shuffle(shuffle.prefix, shuffle.recipe, overwrite=True):
            shuffle.run()
    except (StaffelError, OSError) as error:
        write_json(order.with_name("failure.json"), str(error))
        sys.exit(str(error))
