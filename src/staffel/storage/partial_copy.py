"""One file while it is being copied: hidden, written piece by piece in any order, and renamed when it is whole."""

import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from staffel.errors import StorageError
from staffel.run.journal import Journal
from staffel.storage.receipts import BOOKS, Item
from staffel.system import permissions
from staffel.system.checksum import crc32
from staffel.system.permissions import Readers

PIECE_BYTES = 1 << 25
_BLOCK_BYTES = 1 << 19
# Takes a block, and its place within the piece.
Sink = Callable[[int, memoryview], None]


def pieces_of(item: Item) -> range:
    """An empty file has one too."""
    return range(max(1, -(-item.size // PIECE_BYTES)))


def piece_size(item: Item, index: int) -> int:
    return min(PIECE_BYTES, item.size - index * PIECE_BYTES)


def pump(source: Any, size: int, sink: Sink | None = None) -> int | None:
    """Passes so many bytes on, in blocks that stay in the cache. Returns their checksum, or None if there are fewer."""
    block, done, checksum = memoryview(bytearray(min(_BLOCK_BYTES, size))), 0, 0
    while done < size:
        if not (count := source.readinto(block[: size - done])):
            return None
        checksum = crc32(block[:count], checksum)
        if sink:
            sink(done, block[:count])
        done += count
    return checksum


def read_piece(path: Path | str, item: Item, index: int, sink: Sink | None = None) -> int | None:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        file.seek(index * PIECE_BYTES)
        return pump(file, piece_size(item, index), sink)


class Draft:
    """Two processes without locks may write the same draft. That does no harm, since they write the same bytes."""

    def __init__(self, target: Path, item: Item, readers: Readers | None = None) -> None:
        """Without `readers`, the copy is for those who may read its source."""
        self.item, self._target, self._final, self._readers = item, target, target / item.name, readers
        self._stem = hashlib.sha256(os.fsencode(item.name)).hexdigest()[:20]
        self.path = target / BOOKS / "drafts" / f"{self._stem}-{item.size}-{item.modified_ns}"
        self._notes = Journal(self.path.with_suffix(".pieces"))
        self._noted: dict[int, int] = {}
        self._descriptor: int | None = None

    def bytes_on_disk(self) -> int:
        try:
            return min(self.item.size, self.path.stat().st_blocks * 512)
        except FileNotFoundError:
            return 0

    def open(self) -> None:
        if self.item.size > PIECE_BYTES:
            for older in self.path.parent.glob(f"{self._stem}-*"):
                if older.stem != self.path.name:
                    older.unlink(missing_ok=True)
            self._noted = {note["piece"]: note["crc32"] for note in self._notes.read()}
        if not all(map(permissions.may_write, (self.path, self._notes.path))):
            # A colleague began it.
            for path in (self.path, self._notes.path):
                path.unlink(missing_ok=True)
            self._noted = {}
        self._descriptor = permissions.create(self.path, self._readers_of(self.item.source), self._mode())
        if self.item.size > PIECE_BYTES:
            os.close(permissions.create(self._notes.path, permissions.EVERYONE))

    def left_from_before(self, index: int) -> int | None:
        """The piece's checksum, if an earlier copier wrote it and it is still sound."""
        return noted if (noted := self._noted.get(index)) is not None and self._read_back(index) == noted else None

    def write(self, index: int, at: int, block: memoryview) -> None:
        while block:
            written = os.pwrite(self._open(), block, index * PIECE_BYTES + at)
            at, block = at + written, block[written:]

    def confirm(self, index: int, checksum: int, *, fsync: bool) -> None:
        if fsync:
            os.fsync(self._open())
            # So that what is read back comes from the disk.
            os.posix_fadvise(self._open(), index * PIECE_BYTES, PIECE_BYTES, os.POSIX_FADV_DONTNEED)
        if self._read_back(index) != checksum:
            raise StorageError(f"{self._final} does not read back as it was written. Its disk may be failing.")
        if self.item.size > PIECE_BYTES:
            self._notes.append({"piece": index, "crc32": checksum})

    def seal(self) -> list[int] | None:
        """Its size and time. None if it was purged, or a process without locks was faster."""
        ours = os.fstat(self._open())
        self.close()
        with suppress(FileNotFoundError):
            if os.path.samestat(ours, found := self.path.stat()):
                return [found.st_size, found.st_mtime_ns]
        return None

    def publish(self) -> None:
        if not self._final.parent.is_dir():
            # The names in a private directory are private too.
            pairs = zip(Path(self.item.name).parents[:-1], Path(self.item.source).absolute().parents, strict=False)
            for name, source in reversed(list(pairs)):
                permissions.make_directory(self._target / name, self._readers_of(source))
        with suppress(FileNotFoundError):
            self.path.replace(self._final)
        self._notes.path.unlink(missing_ok=True)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _readers_of(self, source: Path | str) -> Readers:
        return self._readers or Readers.of([source], self._target)

    def _mode(self) -> int:
        """Return the source's mode. Its group's right to write does not pass to another group."""
        mode = self.item.mode | stat.S_IRUSR | stat.S_IWUSR
        is_same_group = not self._readers and Path(self.item.source).stat().st_gid == permissions.group_of_new_files(
            self.path.parent
        )
        return mode if is_same_group else mode & ~stat.S_IWGRP

    def _read_back(self, index: int) -> int | None:
        """Not by its path: a process without locks may have published the draft."""
        return read_piece(f"/proc/self/fd/{self._open()}", self.item, index)

    def _open(self) -> int:
        assert self._descriptor is not None
        return self._descriptor
