"""Writes one file's copy under a hidden name, piece by piece in any order, and renames it when it is complete."""

import hashlib
import os
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from staffel.errors import StorageError
from staffel.run.files.journal import Journal
from staffel.storage.receipts import STATE_DIRECTORY, Receipts, SourceFile
from staffel.system import permissions
from staffel.system.checksum import crc32
from staffel.system.locks import Locks
from staffel.system.permissions import Readers

PIECE_BYTES = 1 << 25
_BLOCK_BYTES = 1 << 19  # Small enough to stay in the CPU's cache between the checksum and the write.
# Receives a block's offset in the file, and the block.
Sink = Callable[[int, memoryview], None]
# Passes a piece to the sink, and returns the piece's checksum.
Fetch = Callable[["Piece", Sink], int]


class Piece(NamedTuple):
    """A part of a file that is copied and checksummed as one unit."""

    item: SourceFile
    number: int
    offset: int
    size: int

    def receive(self, stream: Any, sink: Sink | None = None) -> int | None:
        """Pass the piece from a stream to the sink. Return its checksum, or None if the stream ends too early."""
        block, done, checksum = memoryview(bytearray(min(_BLOCK_BYTES, self.size))), 0, 0
        while done < self.size:
            if not (count := stream.readinto(block[: self.size - done])):
                return None
            checksum = crc32(block[:count], checksum)
            if sink:
                sink(self.offset + done, block[:count])
            done += count
        return checksum

    def read(self, path: Path | str, sink: Sink | None = None) -> int | None:
        """Pass the piece from a file to the sink. Return its checksum, or None if the file ends too early."""
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(self.offset)
            return self.receive(file, sink)


def split_into_pieces(item: SourceFile) -> list[Piece]:
    """Return a file's pieces. An empty file has one empty piece, so that it is copied too."""
    offsets = enumerate(range(0, max(1, item.size), PIECE_BYTES))
    return [Piece(item, number, offset, min(PIECE_BYTES, item.size - offset)) for number, offset in offsets]


class PartialCopy:
    """The draft of one copy. Two processes without locks may write the same draft, but they write the same bytes."""

    def __init__(self, receipts: Receipts, item: SourceFile, readers: Readers | None = None) -> None:
        self.item, self.piece_count = item, max(1, -(-item.size // PIECE_BYTES))
        self.checksums: dict[int, int] = {}  # Of the pieces that are written, by number.
        self.is_ours: bool | None = None  # Unknown until `claim`.
        self._target, self._final, self._readers = receipts.target, receipts.target / item.name, readers
        self._stem = hashlib.sha256(os.fsencode(item.name)).hexdigest()[:20]
        self.path = self._target / STATE_DIRECTORY / "drafts" / f"{self._stem}-{item.size}-{item.modified_ns}"
        self._journal = Journal(self.path.with_suffix(".pieces"))
        self._earlier_checksums: dict[int, int] = {}
        self._version_to_replace = receipts.copy_version(item.name)
        self._claiming = threading.Lock()
        self._descriptor = -1

    def bytes_on_disk(self) -> int:
        with suppress(FileNotFoundError):
            return min(self.item.size, self.path.stat().st_blocks * 512)
        return 0

    def claim(self, locks: Locks, receipts: Receipts) -> bool:
        """Lock and open the draft on the first call. Return False if another process copies or has copied the file."""
        name = self.item.name
        with self._claiming:
            if self.is_ours is None:
                self.is_ours = False
                if locks.take(name) and receipts.copy_version(name) == self._version_to_replace:
                    self._open()
                    self.is_ours = True
                else:
                    locks.release(name)
            return self.is_ours

    def earlier_checksum(self, piece: Piece) -> int | None:
        """Return the piece's checksum if an interrupted copy wrote it and it is still sound."""
        checksum = self._earlier_checksums.get(piece.number)
        return checksum if checksum is not None and self._read_back(piece) == checksum else None

    def write(self, piece: Piece, fetch: Fetch, *, fsync: bool) -> int:
        """Fetch a piece, write it, and read it back. Return its checksum."""
        checksum = fetch(piece, self._write_block)
        if fsync:
            os.fsync(self._descriptor)
            # Drop the cached pages, so that what is read back comes from the disk.
            os.posix_fadvise(self._descriptor, piece.offset, PIECE_BYTES, os.POSIX_FADV_DONTNEED)
        if self._read_back(piece) != checksum:
            raise StorageError(f"{self._final} does not read back as it was written. Its disk may be failing.")
        if self.piece_count > 1:
            self._journal.append({"piece": piece.number, "crc32": checksum})
        return checksum

    def publish(self, receipts: Receipts) -> None:
        """Write the receipt and rename the draft, unless it was purged or a process without locks was faster."""
        written, found = os.fstat(self._descriptor), None
        self.close()
        with suppress(FileNotFoundError):
            found = self.path.stat()
        if not (found and os.path.samestat(written, found)):
            self.is_ours = False
            return
        receipts.add(self.item, [found.st_size, found.st_mtime_ns], [crc for _, crc in sorted(self.checksums.items())])
        if not self._final.parent.is_dir():
            # The names in a private directory are private too.
            pairs = zip(Path(self.item.name).parents[:-1], Path(self.item.source).absolute().parents, strict=False)
            for name, source in reversed(list(pairs)):
                permissions.make_directory(self._target / name, self._allowed_readers(source))
        with suppress(FileNotFoundError):
            self.path.replace(self._final)
        self._journal.path.unlink(missing_ok=True)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _open(self) -> None:
        if not all(map(permissions.may_write, (self.path, self._journal.path))):
            # A colleague began this draft.
            for path in (self.path, self._journal.path):
                path.unlink(missing_ok=True)
        if self.piece_count > 1:
            for draft in self.path.parent.glob(f"{self._stem}-*"):
                if draft.stem != self.path.name:
                    draft.unlink(missing_ok=True)
            self._earlier_checksums = {record["piece"]: record["crc32"] for record in self._journal.read()}
            os.close(permissions.create(self._journal.path, permissions.EVERYONE))
        self._descriptor = permissions.create(self.path, self._allowed_readers(self.item.source), self._mode())

    def _allowed_readers(self, source: Path | str) -> Readers:
        return self._readers or Readers.allowed_by([source], self._target)

    def _mode(self) -> int:
        """Return the source's mode. Its group's right to write does not pass to another group."""
        mode = self.item.mode | stat.S_IRUSR | stat.S_IWUSR
        if self._readers or Path(self.item.source).stat().st_gid != permissions.group_of_new_files(self.path.parent):
            return mode & ~stat.S_IWGRP
        return mode

    def _read_back(self, piece: Piece) -> int | None:
        # Read by descriptor: where locks do not work, another process may have renamed the draft.
        return piece.read(f"/proc/self/fd/{self._descriptor}")

    def _write_block(self, offset: int, block: memoryview) -> None:
        while block:
            written = os.pwrite(self._descriptor, block, offset)
            offset, block = offset + written, block[written:]
