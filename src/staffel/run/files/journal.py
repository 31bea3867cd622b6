"""Reads and appends to JSON Lines files and logs, which grow while they are read. A crash may cut a line short."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from staffel.errors import StorageError, naming

Record = dict[str, Any]
# A longer line is passed over, so that no file decides how much memory its reader takes.
LONGEST_LINE_BYTES = 1 << 22
_BLOCK_BYTES = 1 << 18
_SMALL_BLOCK_BYTES = 1 << 12
_FINGERPRINT_BYTES = 256
# After a crash, a file may have its new size, and zeros in place of what was written.
_HOLE = re.compile(rb"\n?\0+\n?")


@dataclass(frozen=True)
class Journal:
    """A JSON Lines file. Reading skips partly written lines, and those that `is_record` rejects."""

    path: Path
    is_record: Callable[[Record], bool] = bool

    def append(self, record: Record) -> None:
        line = json.dumps(record).encode() + b"\n"
        with naming(self.path), self.path.open("ab+") as file:
            size = file.tell()
            is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if is_torn else line)

    def read(self) -> list[Record]:
        """Return all records. Within `parsed_once`, only what is new is parsed."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            cache = self.cache()
            size, records = cache.get("size", 0), cache.get("records", [])
            if cache.get("fingerprint") != _fingerprint(file, size):
                size, records = 0, []
            file.seek(size)
            records = records + [record for _, block in _blocks(file) for record in self._records(block)]
            cache.update(size=file.tell(), records=records, fingerprint=_fingerprint(file, file.tell()))
            return records + self._records(file.readline(LONGEST_LINE_BYTES))
        return []

    def cache(self) -> dict[str, Any]:
        """Return a dict for values that are derived from this journal. It persists only within `parsed_once`."""
        caches = _CACHES.get()
        return {} if caches is None else caches.setdefault(self, {})

    def recent(self) -> list[Record]:
        """Return the last few hundred records. The cost grows with the file only where its end is damaged."""
        return next(filter(None, self.blocks_from_end()), [])

    def samples(self, places: int) -> list[Record]:
        """Return a few records from each of `places` evenly spaced offsets, or all records of a short file."""
        with suppress(FileNotFoundError), self.path.open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            gap = max(_SMALL_BLOCK_BYTES, size // places + 1)
            blocks = [os.pread(file.fileno(), _SMALL_BLOCK_BYTES, offset) for offset in range(0, size, gap)]
            lines = (b"" if gap == _SMALL_BLOCK_BYTES else b"\n").join(blocks).split(b"\n")
            return self._only_records(map(_parse, lines))
        return []

    def located(self, offset: int) -> Iterator[tuple[int, int, Record]]:
        """Yield the start offset, the end offset and the record of each complete line from `offset` on."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(offset)
            for end, block in _blocks(file, _SMALL_BLOCK_BYTES):
                lines = block.split(b"\n")[:-1]
                for line, value in zip(lines, _parse_all(lines), strict=True):
                    start, end = end, end + len(line) + 1
                    if type(value) is dict and self.is_record(value):
                        yield start, end, value

    def blocks_from_end(self, block_bytes: int = _BLOCK_BYTES) -> Iterator[list[Record]]:
        """Yield the records in blocks, the last block first. Within a block, they are in the file's order."""
        return map(self._records, _blocks_from_end(self.path, block_bytes))

    def backwards(self, containing: str, most_bytes: int) -> Iterator[Record]:
        """Yield the records near the file's end whose line holds this text, newest first. No others are parsed."""
        wanted = containing.encode()
        for block in _blocks_from_end(self.path, _BLOCK_BYTES, most_bytes):
            start = len(block)
            while (found := block.rfind(wanted, 0, start)) >= 0:
                start, end = block.rfind(b"\n", 0, found) + 1, block.find(b"\n", found)
                yield from self._records(block[start : end if end >= 0 else None])

    def follower(self, *, from_end: bool = False) -> Callable[[], list[Record]]:
        """Return a function that gives each record once, as the file grows."""
        follower = Follower(self.path, from_end=from_end)
        return lambda: [record for block in follower.new_blocks() for record in self._records(block)]

    def damage(self, record: Record, fault: str) -> StorageError:
        """Return the error that names a damaged record's line. Reading keeps no line numbers, so this searches."""
        number, place = 0, "in a line"
        with suppress(OSError), self.path.open("rb") as file:
            for line in iter(lambda: file.readline(LONGEST_LINE_BYTES), b""):
                if _parse(line) == record:
                    place = f"in line {number + 1}"
                    break
                number += line.endswith(b"\n")
        return StorageError(f"{self.path} is damaged {place}, {fault}. Mend or remove that line.")

    def _records(self, text: bytes) -> list[Record]:
        return self._only_records(_parse_all(list(filter(None, text.split(b"\n")))))

    def _only_records(self, values: Iterable[Any]) -> list[Record]:
        return [value for value in values if type(value) is dict and self.is_record(value)]


_CACHES: ContextVar[dict[Journal, dict[str, Any]] | None] = ContextVar("journal_caches", default=None)


@contextmanager
def parsed_once() -> Iterator[None]:
    """Cache this thread's parsed journals within the block. Each read still sees newly appended lines."""
    caches = _CACHES.get()
    token = _CACHES.set({} if caches is None else caches)
    try:
        yield
    finally:
        _CACHES.reset(token)


class Follower:
    """Gives each finished line of a growing file once."""

    def __init__(self, path: Path, *, from_end: bool = False) -> None:
        self.path = path
        self._offset = path.stat().st_size if from_end and path.exists() else 0

    def new_lines(self, *, is_last: bool = False) -> list[str]:
        """Return the lines added since the previous call. With `is_last`, include an unfinished last line."""
        return [line for block in self.new_blocks(is_last=is_last) for line in lines_in(block)]

    def new_blocks(self, *, is_last: bool = False) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            # A shorter file is a new one, as after a purge.
            file.seek(self._offset if self._offset <= file.seek(0, os.SEEK_END) else 0)
            yield from (block for _, block in _blocks(file))
            if is_last:
                yield file.read(LONGEST_LINE_BYTES)
            self._offset = file.tell()


def tail(path: Path, lines: int, most_bytes: int = 1 << 20) -> list[str]:
    """Return the last lines of a log."""
    return lines_in(last_bytes(path, most_bytes))[-lines:]


def last_bytes(path: Path, most_bytes: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        return file.read(size - file.seek(max(0, size - most_bytes)))
    return b""


def lines_in(text: bytes) -> list[str]:
    """Split a log's bytes into lines. A run of zeros, as a crash leaves it, ends a line."""
    whole = _HOLE.sub(b"\n", text.strip(b"\0")) if b"\0" in text else text
    return whole.decode("utf-8-sig", "replace").splitlines()


def _fingerprint(file: BinaryIO, size: int) -> tuple[int, bytes]:
    """Return the inode and the bytes just before `size`, to detect a replaced file. An inode alone may be reused."""
    start = max(0, size - _FINGERPRINT_BYTES)
    return os.fstat(file.fileno()).st_ino, os.pread(file.fileno(), size - start, start)


def _blocks(file: BinaryIO, block_bytes: int = _BLOCK_BYTES) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of finished lines with their offsets, and leave the file where its unfinished line starts."""
    while text := file.read(block_bytes) + file.readline(LONGEST_LINE_BYTES):
        start, whole = file.tell() - len(text), text.rfind(b"\n") + 1
        yield start, text[:whole]
        if len(text) - whole >= LONGEST_LINE_BYTES:
            file.seek(start + (text.rfind(b"\0", whole) + 1 or len(text)))
        elif whole < len(text):
            file.seek(start + whole)
            return


def _blocks_from_end(path: Path, block_bytes: int, most_bytes: int | None = None) -> Iterator[bytes]:
    """Yield blocks of whole lines, the last block first. A line that is too long is left out."""
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        size, cut = file.seek(0, os.SEEK_END), b""
        for end in range(size, max(0, size - (most_bytes or size)), -block_bytes):
            start = max(0, end - block_bytes)
            block = os.pread(file.fileno(), end - start, start) + cut
            cut, _, block = block.partition(b"\n") if start else (b"", b"", block)
            if b"\0" in cut:
                block, cut = cut.rpartition(b"\0")[2] + b"\n" + block, b"\0"
            yield block
            cut = cut if len(cut) < LONGEST_LINE_BYTES else b"\0"


def _parse_all(lines: list[bytes]) -> list[Any]:
    """Parse all lines in one call, which is much faster than one call a line. Halving finds the damaged ones."""
    if len(lines) < 2:
        return list(map(_parse, lines))
    with suppress(ValueError, RecursionError):
        if len(values := json.loads(b"[" + b",".join(lines) + b"]")) == len(lines):
            return values
    half = len(lines) // 2
    return _parse_all(lines[:half]) + _parse_all(lines[half:])


def _parse(line: bytes) -> Any:
    """Return a line's value, or None if it is not JSON. What was written after a run of zeros still counts."""
    try:
        return json.loads(line.rpartition(b"\0")[2])
    except (ValueError, RecursionError):
        return None
