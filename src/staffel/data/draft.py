"""One file while it is being copied: hidden, written piece by piece in any order, and renamed when it is whole."""

import hashlib
import os
from pathlib import Path

from staffel.data.receipts import BOOKS, Item
from staffel.errors import StorageError
from staffel.run.checksum import crc32
from staffel.run.journal import Journal

PIECE_BYTES = 1 << 25
_BLOCK_BYTES = 1 << 19


def piece_sizes(item: Item) -> list[int]:
    """An empty file has one piece too."""
    return [min(PIECE_BYTES, item.size - start) for start in range(0, max(1, item.size), PIECE_BYTES)]


def read_piece(path: Path | str, index: int, into: memoryview) -> None:
    with open(path, "rb") as file:  # noqa: PTH123
        file.seek(index * PIECE_BYTES)
        if file.readinto(into) != len(into):
            raise StorageError(f"{path} has become shorter while it was copied. Copy it when it is finished.")


class Draft:
    """Two processes without locks may write the same draft. That does no harm, since they write the same bytes."""

    def __init__(self, target: Path, item: Item) -> None:
        self.item, self._final = item, target / item.name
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
        # As far as the umask allows, a colleague who may read it may also finish it.
        mode = self.item.mode | 0o600 | (self.item.mode & 0o040) >> 1
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, mode)

    def left_from_before(self, index: int, into: memoryview) -> int | None:
        """The piece's checksum, if an earlier copier wrote it and it is still sound."""
        if index not in self._noted or os.preadv(self._open(), [into], index * PIECE_BYTES) != len(into):
            return None
        return self._noted[index] if crc32(into) == self._noted[index] else None

    def write(self, index: int, content: memoryview, checksum: int, *, fsync: bool) -> None:
        descriptor, start, written = self._open(), index * PIECE_BYTES, 0
        while written < len(content):
            written += os.pwrite(descriptor, content[written:], start + written)
        if fsync:
            os.fsync(descriptor)
            # So that what is read back comes from the disk.
            os.posix_fadvise(descriptor, start, len(content), os.POSIX_FADV_DONTNEED)
        block = bytearray(min(_BLOCK_BYTES, len(content)))
        for at in range(0, len(content), _BLOCK_BYTES):
            expected = content[at : at + _BLOCK_BYTES]
            if os.preadv(descriptor, [block], start + at) < len(expected) or not block.startswith(expected):
                raise StorageError(f"{self._final} does not read back as it was written. Its disk may be failing.")
        if self.item.size > PIECE_BYTES:
            self._notes.append({"piece": index, "crc32": checksum})

    def publish(self) -> bool:
        """False if the draft was purged, or another process was faster."""
        is_ours = self.path.exists() and os.path.samestat(os.fstat(self._open()), self.path.stat())
        self.close()
        if is_ours:
            self._final.parent.mkdir(parents=True, exist_ok=True)
            self.path.replace(self._final)
            self._notes.path.unlink(missing_ok=True)
        return is_ours

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _open(self) -> int:
        assert self._descriptor is not None
        return self._descriptor
