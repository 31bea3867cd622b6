"""Append-only JSON Lines files and logs, which are read while they are written and outlive a killed writer."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from staffel.errors import naming

Record = dict[str, Any]
# A longer line is passed over, so that no file decides how much memory its reader takes.
LONGEST_LINE_BYTES = 1 << 22
_BLOCK_BYTES = 1 << 18
_SMALL_BLOCK_BYTES = 1 << 12
_MARK_BYTES = 256
_LAST_EPOCH_SECONDS, _MOST_STEPS = 1e11, 1 << 53
# After a crash, a file may have its new size, and zeros in place of what was written.
_HOLE = re.compile(rb"\n?\0+\n?")


def _is_event(record: Record) -> bool:
    time = record.get("time")
    return type(record.get("event")) is str and isinstance(time, int | float) and 0 <= time < _LAST_EPOCH_SECONDS


def _is_step(record: Record) -> bool:
    step = record.get("step")
    return type(step) is int and type(record.get("attempt")) is int and 0 < step < _MOST_STEPS


def _is_run(record: Record) -> bool:
    return type(record.get("name")) is str and type(record.get("run_dir")) is str


# By a journal's name, which lines are its own. Others may be any program's, and are passed over like torn ones.
_SHAPES: dict[str, Callable[[Record], bool]] = {
    "events.jsonl": _is_event,
    "metrics.jsonl": _is_step,
    "runs.jsonl": _is_run,
}


@dataclass(frozen=True)
class Journal:
    path: Path

    def append(self, record: Record) -> None:
        line = json.dumps(record).encode() + b"\n"
        with naming(self.path), self.path.open("ab+") as file:
            size = file.tell()
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if torn else line)

    def read(self, offset: int = 0) -> list[Record]:
        """The whole records from byte `offset` on."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            if not offset and (known := _PARSED.get()) is not None:
                records = known.setdefault(self.path, _Parsed()).brought_up_to(file, self)
            else:
                file.seek(offset)
                records = self.rest_of(file)
            return records + self.records_in(file.readline(LONGEST_LINE_BYTES))
        return []

    def recent(self) -> list[Record]:
        """The last few hundred records, at a cost that grows with the run only where its end is damaged."""
        if not self.path.exists():
            return []
        last = self.read(max(0, self.path.stat().st_size - _BLOCK_BYTES))
        return last or next(filter(None, self.blocks_from_end()), [])

    def samples(self, places: int) -> list[Record]:
        """A few records from each of so many evenly spaced places, in order. Of a short file, all."""
        with suppress(FileNotFoundError), self.path.open("rb", buffering=0) as file:
            gap = max(_SMALL_BLOCK_BYTES, (size := file.seek(0, os.SEEK_END)) // places + 1)
            blocks = [os.pread(file.fileno(), _SMALL_BLOCK_BYTES, offset) for offset in range(0, size, gap)]
            lines = (b"" if gap == _SMALL_BLOCK_BYTES else b"\n").join(blocks).split(b"\n")
            return self._own(list(map(_parse, lines)))
        return []

    def located(self, offset: int) -> Iterator[tuple[int, int, Record]]:
        """With where each starts and ends. A last line without its end is still being written."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(offset)
            has_shape = _SHAPES.get(self.path.name, bool)
            for end, block in _blocks(file, _SMALL_BLOCK_BYTES):
                lines = block.split(b"\n")[:-1]
                for line, value in zip(lines, _parse_all(lines), strict=True):
                    start, end = end, end + len(line) + 1
                    if type(value) is dict and has_shape(value):
                        yield start, end, value

    def blocks_from_end(self, block_bytes: int = _BLOCK_BYTES) -> Iterator[list[Record]]:
        """The last block first. Within a block, the records are in the file's order."""
        return map(self.records_in, _blocks_from_end(self.path, block_bytes))

    def backwards(self, containing: str, most_bytes: int) -> Iterator[Record]:
        """Of the file's end, the records whose line holds this text, newest first. No others are parsed."""
        wanted = containing.encode()
        for block in _blocks_from_end(self.path, _BLOCK_BYTES, most_bytes):
            for line in reversed(block.split(b"\n")) if wanted in block else ():
                yield from self._own([_parse(line)]) if wanted in line else ()

    def rest_of(self, file: BinaryIO) -> list[Record]:
        """Leaves the file where its unfinished line starts."""
        return [record for _, block in _blocks(file) for record in self.records_in(block)]

    def records_in(self, text: bytes) -> list[Record]:
        return self._own(_parse_all(list(filter(None, text.split(b"\n")))))

    def _own(self, values: list[Any]) -> list[Record]:
        has_shape = _SHAPES.get(self.path.name, bool)
        return [value for value in values if type(value) is dict and has_shape(value)]


@dataclass
class _Parsed:
    """A journal's whole lines so far. Its last bytes tell whether it is still that file, since inodes are reused."""

    inode: int = 0
    size: int = 0
    mark: bytes = b""
    records: list[Record] = field(default_factory=list)

    def brought_up_to(self, file: BinaryIO, journal: Journal) -> list[Record]:
        inode = os.fstat(file.fileno()).st_ino
        if (inode, self._mark_of(file)) != (self.inode, self.mark):
            self.inode, self.size, self.records = inode, 0, []
        file.seek(self.size)
        self.records += journal.rest_of(file)
        self.size = file.tell()
        self.mark = self._mark_of(file)
        return self.records

    def _mark_of(self, file: BinaryIO) -> bytes:
        return os.pread(file.fileno(), min(self.size, _MARK_BYTES), max(0, self.size - _MARK_BYTES))


_PARSED: ContextVar[dict[Path, _Parsed] | None] = ContextVar("parsed", default=None)


@contextmanager
def parsed_once() -> Iterator[None]:
    """Within it, this thread's reads still see all that is new, and parse only that. They share their records."""
    token = _PARSED.set({} if (known := _PARSED.get()) is None else known)
    try:
        yield
    finally:
        _PARSED.reset(token)


class Follower:
    """Gives each whole line of a growing file once."""

    def __init__(self, path: Path, *, from_end: bool = False) -> None:
        self.path = path
        self._offset = path.stat().st_size if from_end and path.exists() else 0

    def new_lines(self, *, is_last: bool = False) -> list[str]:
        """The last call also gives a line that was never finished."""
        return [line for block in self._new_blocks(is_last=is_last) for line in lines_in(block)]

    def new_records(self) -> list[Record]:
        return [record for block in self._new_blocks() for record in Journal(self.path).records_in(block)]

    def _new_blocks(self, *, is_last: bool = False) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            # A shorter file is a new one, as after a purge.
            file.seek(self._offset if self._offset <= file.seek(0, os.SEEK_END) else 0)
            yield from (block for _, block in _blocks(file))
            if is_last:
                yield file.read(LONGEST_LINE_BYTES)
            self._offset = file.tell()


def tail(path: Path, lines: int, most_bytes: int = 1 << 20) -> list[str]:
    return lines_in(last_bytes(path, most_bytes))[-lines:]


def last_bytes(path: Path, most_bytes: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        return file.read(size - file.seek(max(0, size - most_bytes)))
    return b""


def lines_in(text: bytes) -> list[str]:
    """Of a log. A hole ends a line."""
    whole = _HOLE.sub(b"\n", text.strip(b"\0")) if b"\0" in text else text
    return whole.decode("utf-8-sig", "replace").splitlines()


def _blocks(file: BinaryIO, block_bytes: int = _BLOCK_BYTES) -> Iterator[tuple[int, bytes]]:
    """Whole lines, with where they start. In the end, the file stands where its unfinished line starts."""
    while text := file.read(block_bytes) + file.readline(LONGEST_LINE_BYTES):
        start, whole = file.tell() - len(text), text.rfind(b"\n") + 1
        yield start, text[:whole]
        if len(text) - whole >= LONGEST_LINE_BYTES:
            file.seek(start + (text.rfind(b"\0", whole) + 1 or len(text)))
        elif whole < len(text):
            file.seek(start + whole)
            return


def _blocks_from_end(path: Path, block_bytes: int, most_bytes: int | None = None) -> Iterator[bytes]:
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
    """One call of the parser is much faster than one a line. Halving finds those that are damaged."""
    if len(lines) < 2:
        return list(map(_parse, lines))
    with suppress(ValueError, RecursionError):
        if len(values := json.loads(b"[" + b",".join(lines) + b"]")) == len(lines):
            return values
    half = len(lines) // 2
    return _parse_all(lines[:half]) + _parse_all(lines[half:])


def _parse(line: bytes) -> Any:
    """None if it is no JSON. What was written after a hole still counts."""
    try:
        return json.loads(line.rpartition(b"\0")[2])
    except (ValueError, RecursionError):
        return None
