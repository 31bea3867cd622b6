"""Append-only JSON Lines files, which are read while they are written and outlive a killed writer."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

_TAIL_BYTES = 1 << 18
_SAMPLE_BYTES = 1 << 12
_MARK_BYTES = 256
_LINES_AT_ONCE = 1000


@dataclass(frozen=True)
class Journal:
    path: Path

    def append(self, record: dict[str, Any]) -> None:
        line = json.dumps(record).encode() + b"\n"
        with self.path.open("ab+") as file:
            size = file.tell()
            torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if torn else line)

    def read(self, offset: int = 0) -> list[dict[str, Any]]:
        """The whole records from byte `offset` on."""
        try:
            with self.path.open("rb") as file:
                if not offset and (known := _PARSED.get()) is not None:
                    return known.setdefault(self.path, _Parsed()).brought_up_to(file)
                file.seek(offset)
                return [record for line in file if (record := _parse(line))]
        except FileNotFoundError:
            return []

    def recent(self) -> list[dict[str, Any]]:
        """The last few hundred records, at a cost that does not grow with the run."""
        return self.read(max(0, self.path.stat().st_size - _TAIL_BYTES)) if self.path.exists() else []

    def samples(self, places: int) -> list[dict[str, Any]]:
        """A few records from each of so many evenly spaced places, in order. Of a short file, all."""
        try:
            with self.path.open("rb", buffering=0) as file:
                gap = max(_SAMPLE_BYTES, (size := file.seek(0, os.SEEK_END)) // places + 1)
                blocks = [os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in range(0, size, gap)]
        except FileNotFoundError:
            return []
        lines = (b"" if gap == _SAMPLE_BYTES else b"\n").join(blocks).split(b"\n")
        return [record for line in lines if (record := _parse(line))]

    def backwards(self, containing: str, most_bytes: int) -> Iterator[dict[str, Any]]:
        """Of the file's end, the records whose line holds this text, newest first. No others are parsed."""
        wanted, cut = containing.encode(), b""
        with suppress(FileNotFoundError), self.path.open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            for end in range(size, max(0, size - most_bytes), -_TAIL_BYTES):
                start = max(0, end - _TAIL_BYTES)
                block = os.pread(file.fileno(), end - start, start) + cut
                cut, _, block = block.partition(b"\n") if start else (b"", b"", block)
                lines = reversed(block.split(b"\n")) if wanted in block else ()
                yield from (record for line in lines if wanted in line and (record := _parse(line)))


@dataclass
class _Parsed:
    """A journal's whole lines so far. Its last bytes tell whether it is still that file, since inodes are reused."""

    inode: int = 0
    size: int = 0
    mark: bytes = b""
    records: list[dict[str, Any]] = field(default_factory=list)

    def brought_up_to(self, file: BinaryIO) -> list[dict[str, Any]]:
        inode = os.fstat(file.fileno()).st_ino
        file.seek(self.size - len(self.mark))
        if (inode, file.read(len(self.mark))) != (self.inode, self.mark):
            self.inode, self.size, self.mark, self.records = inode, file.seek(0), b"", []
        *lines, unfinished = (new := file.read()).split(b"\n")
        for start in range(0, len(lines), _LINES_AT_ONCE):
            self.records += _parse_all(lines[start : start + _LINES_AT_ONCE])
        whole = len(new) - len(unfinished)
        self.size += whole
        self.mark = (self.mark + new[max(0, whole - _MARK_BYTES) : whole])[-_MARK_BYTES:]
        return self.records + _parse_all([unfinished])


_PARSED: ContextVar[dict[Path, _Parsed] | None] = ContextVar("parsed", default=None)


@contextmanager
def parsed_once() -> Iterator[None]:
    """Within it, this thread's reads still see all that is new, and parse only that. They share their records."""
    token = _PARSED.set({} if (known := _PARSED.get()) is None else known)
    try:
        yield
    finally:
        _PARSED.reset(token)


def _parse_all(lines: list[bytes]) -> list[dict[str, Any]]:
    """One call of the parser is much faster than one a line."""
    with suppress(ValueError):
        if len(records := json.loads(b"[" + b",".join(lines) + b"]")) == len(lines):
            return [record for record in records if record and isinstance(record, dict)]
    return [record for line in lines if (record := _parse(line))]


def _parse(line: bytes | str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def tail(path: Path, lines: int, most_bytes: int = 1 << 20) -> list[str]:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - most_bytes))
            return file.read().decode(errors="replace").splitlines()[-lines:]
    except FileNotFoundError:
        return []


class Follower:
    """Gives each whole line of a growing file once."""

    def __init__(self, path: Path, *, from_end: bool = False) -> None:
        self.path = path
        self._offset = path.stat().st_size if from_end and path.exists() else 0

    def new_lines(self, *, is_last: bool = False) -> list[str]:
        """The last call also gives a line that was never finished."""
        try:
            with self.path.open("rb") as file:
                # A shorter file is a new one, as after a purge.
                self._offset = file.seek(self._offset if self._offset <= file.seek(0, os.SEEK_END) else 0)
                whole, newline, _ = (file.read(), b"", b"") if is_last else file.read().rpartition(b"\n")
        except FileNotFoundError:
            return []
        self._offset += len(whole) + len(newline)
        return whole.decode(errors="replace").splitlines()

    def new_records(self) -> list[dict[str, Any]]:
        return [record for line in self.new_lines() if (record := _parse(line))]
