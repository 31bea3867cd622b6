"""Checks each read of a token file against what the file held at the submit. Jobs use this too, without numpy.

If a file's size, times and inode are unchanged, nothing has written to it, and a read costs one extra `fstat`. In any
other file, such as a touched file or a copy, the blocks that are read are compared with their checksums.
"""

import base64
import dataclasses
import os
import struct
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from staffel.errors import StorageError
from staffel.run.directory import Submission
from staffel.storage.token_header import SUFFIXES, has_fingerprint
from staffel.system.checksum import crc32

# The most that one command reads of a run's token files, to take or to compare checksums.
LOGIN_NODE_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 24
_BACKGROUND_BYTES_PER_SECOND = 1 << 28
_CHECKSUM = struct.Struct("<I")
# No block has this checksum, so the zeros that a crash leaves in a file of checksums are not taken for checksums.
_UNKNOWN = 0


class ChangedDataError(StorageError):
    """A token file differs from what was submitted, or Staffel cannot show that it is the same."""


class ChangedCopyError(ChangedDataError):
    """A staged copy has changed. The next attempt copies the file again."""

    retry = "yes"


@dataclass(frozen=True)
class OriginalFile:
    """A `.bin` or an `.idx` as the submit found it."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int
    # A CRC-32 for each block, in Base64. None for a large file, whose checksums a job writes into the run directory.
    checksums: str | None = field(default=None, repr=False)

    @classmethod
    def from_stat(cls, found: os.stat_result) -> "OriginalFile":
        return cls(found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)

    @property
    def version(self) -> list[int]:
        """The size and modification time, by which a copy's receipt names its source."""
        return [self.size, self.modified_ns]

    def is_untouched(self, found: os.stat_result) -> bool:
        return _stamp(found) == (self.size, self.modified_ns, self.changed_ns, self.inode)


@dataclass(frozen=True)
class ReadGuard:
    """Reads a `.bin` or an `.idx`, or its copy, and raises if the bytes differ from those at the submit."""

    prefix: str
    suffix: str
    fingerprint: str
    original: OriginalFile
    directory: Path  # Holds the checksums of large files.
    # Set only for a copy. Given the copy's size and time, it says whether receipts trace the copy to the original.
    has_receipt: Callable[[list[int]], bool] | None = field(default=None, compare=False)
    _unwritten: set[tuple[int, ...]] = field(default_factory=set, compare=False)

    @property
    def path(self) -> str:
        return self.prefix + self.suffix

    @property
    def has_all_checksums(self) -> bool:
        return self.original.checksums is not None or self._expected_checksums(self._block_count - 1, 1) != [_UNKNOWN]

    def read(self, start: int, size: int) -> bytes:
        with Path(self.path).open("rb", buffering=0) as file:
            content = os.pread(file.fileno(), size, start)
            # A write changes the file's times before its bytes, so the times are asked for after the read.
            if self.original.is_untouched(os.fstat(file.fileno())):
                return content
            first = start // _BLOCK_BYTES
            blocks = self._read_verified(file.fileno(), first, _count_blocks(start + size) - first, notes_damage=True)
        return blocks[start - first * _BLOCK_BYTES :][:size]

    def check(self, most_bytes: int) -> None:
        """Raise ChangedDataError if the file has changed. Beyond `most_bytes`, compare evenly spread blocks only."""
        count = min(self._block_count, max(2, most_bytes // _BLOCK_BYTES))
        spread = [number * (self._block_count - 1) // max(1, count - 1) for number in range(count)]
        with Path(self.path).open("rb", buffering=0) as file:
            for block in [*self._noted_damage(), *spread] or [0]:
                self._read_verified(file.fileno(), block, min(1, self._block_count))

    def is_known_unchanged(self) -> bool:
        """Return whether the file's times, or a copy's receipts, show that it is sound without any reading."""
        found = Path(self.path).stat()
        if self.has_receipt:
            return not self._noted_damage() and self.has_receipt(OriginalFile.from_stat(found).version)
        return self.original.is_untouched(found)

    def compute_checksums(self) -> None:
        """Compute the checksums that a large file still lacks, slowly enough to leave the file system to training."""
        if self.has_all_checksums:
            return
        self.directory.mkdir(exist_ok=True)
        with os.fdopen(os.open(self._checksum_file, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0) as store:
            done_blocks = store.seek(0, os.SEEK_END) // _CHECKSUM.size
            # A crash may have left the last chunk's checksums unwritten.
            first_chunk = max(0, done_blocks - 1) * _BLOCK_BYTES // _CHUNK_BYTES
            for start in range(first_chunk * _CHUNK_BYTES, self.original.size, _CHUNK_BYTES):
                chunk = self.read(start, min(_CHUNK_BYTES, self.original.size - start))
                os.pwrite(store.fileno(), _packed_checksums(chunk), start // _BLOCK_BYTES * _CHECKSUM.size)
                os.fsync(store.fileno())
                time.sleep(len(chunk) / _BACKGROUND_BYTES_PER_SECOND)

    def _read_verified(self, descriptor: int, first: int, count: int, *, notes_damage: bool = False) -> bytes:
        content = os.pread(descriptor, count * _BLOCK_BYTES, first * _BLOCK_BYTES)
        found = os.fstat(descriptor)
        if found.st_size != self.original.size or _count_blocks(len(content)) != count:
            raise self._changed_error("has changed since the submit: it has another size")
        expected = self._expected_checksums(first, count)
        for block, (actual, wanted) in enumerate(zip(_checksums(content), expected, strict=True), first):
            if wanted not in (actual, _UNKNOWN):
                if notes_damage:
                    self._note_damage(block)
                raise self._changed_error(f"has changed since the submit, near byte {block * _BLOCK_BYTES:,}")
        if _UNKNOWN in expected and not self._is_unwritten(found):
            raise self._changed_error("was written or touched since the submit, before its checksums were complete")
        return content

    def _is_unwritten(self, found: os.stat_result) -> bool:
        """Return whether a file without checksums has kept its size, modification time and fingerprint."""
        if _stamp(found) not in self._unwritten:
            version = OriginalFile.from_stat(found).version
            is_same_version = self.has_receipt(version) if self.has_receipt else version == self.original.version
            if not (is_same_version and has_fingerprint(self.prefix, self.fingerprint)):
                return False
            self._unwritten.add(_stamp(found))
        return True

    def _expected_checksums(self, first: int, count: int) -> list[int]:
        start, size = first * _CHECKSUM.size, count * _CHECKSUM.size
        packed = b""
        if self.original.checksums is not None:
            # Four characters of Base64 hold three bytes.
            characters = self.original.checksums[start // 3 * 4 : -(-(start + size) // 3) * 4]
            packed = base64.b64decode(characters)[start % 3 :][:size]
        else:
            with suppress(FileNotFoundError), self._checksum_file.open("rb", buffering=0) as store:
                packed = os.pread(store.fileno(), size, start)
        known = len(packed) // _CHECKSUM.size
        return [*struct.unpack_from(f"<{known}I", packed), *[_UNKNOWN] * (count - known)]

    def _note_damage(self, block: int) -> None:
        """Record a changed block for the login node, which compares only some blocks of a large file."""
        with suppress(OSError):
            self.directory.mkdir(exist_ok=True)
            Path(f"{self._checksum_file}.changed").write_text(str(block))

    def _noted_damage(self) -> list[int]:
        with suppress(OSError, ValueError):
            return [int(Path(f"{self._checksum_file}.changed").read_text())]
        return []

    def _changed_error(self, fault: str) -> ChangedDataError:
        if self.has_receipt:
            return ChangedCopyError(f"The copy {self.path} {fault}. If that happens again, delete the copy.")
        return ChangedDataError(f"{self.path} {fault}. Restore it, or submit again with --accept-changes.")

    @property
    def _block_count(self) -> int:
        return _count_blocks(self.original.size)

    @property
    def _checksum_file(self) -> Path:
        return self.directory / f"{self.fingerprint}-{self.original.changed_ns}{self.suffix}.crc32"


class OriginalFiles:
    """A submission's `checksums.json`. It is empty for a submission of a release that did not write one."""

    def __init__(self, submission: Submission | None) -> None:
        content = submission.read("checksums") if submission and submission.has("checksums") else {}
        self._directory = submission.run.path / "checksums" if submission else Path()
        try:
            self._by_name = {name: OriginalFile(**fields) for name, fields in content.items()}
        except (TypeError, AttributeError):
            raise StorageError(f"The checksums.json of {self._directory.parent} is damaged. Delete it.") from None

    def guards(self, prefix: str, fingerprint: str) -> tuple[ReadGuard, ...]:
        """Return the guards of the `.bin` and the `.idx`, or none for a token file that is not recorded."""
        found = [(suffix, self._by_name.get(fingerprint + suffix)) for suffix in SUFFIXES]
        return tuple(ReadGuard(prefix, suffix, fingerprint, file, self._directory) for suffix, file in found if file)

    def guards_from_now(self, prefix: str, fingerprint: str) -> tuple[ReadGuard, ...]:
        """Return guards that accept the token file's current state, for a submission that has no record of the file."""
        try:
            found = {suffix: OriginalFile.from_stat(Path(prefix + suffix).stat()) for suffix in SUFFIXES}
        except FileNotFoundError:
            return ()
        return tuple(ReadGuard(prefix, suffix, fingerprint, found[suffix], self._directory) for suffix in SUFFIXES)

    def for_next_submission(
        self, fingerprints: Mapping[str, str], changed: Collection[str], own_data: Path
    ) -> dict[str, object]:
        """Return the next submission's `checksums.json`. `fingerprints` maps token files' prefixes to fingerprints.

        A file keeps its record, unless its path is in `changed`. New files get checksums, the smallest first.
        """
        paths = {fingerprint + end: prefix + end for prefix, fingerprint in fingerprints.items() for end in SUFFIXES}
        kept = {name: file for name, file in self._by_name.items() if name in paths and paths[name] not in changed}
        new = {name: OriginalFile.from_stat(Path(path).stat()) for name, path in paths.items() if name not in kept}
        left_bytes = LOGIN_NODE_BYTES
        for name, original in sorted(new.items(), key=lambda pair: pair[1].size):
            left_bytes -= original.size
            # Data inside the run is always read: an archive restores it with new times, and without `checksums/`.
            if left_bytes >= 0 or Path(paths[name]).parent == own_data:
                new[name] = dataclasses.replace(original, checksums=_encoded_checksums(paths[name], original))
        return {name: dataclasses.asdict(original) for name, original in (kept | new).items()}


def find_changed_files(guards: Iterable[ReadGuard], most_bytes: int | None = None) -> dict[ReadGuard, ChangedDataError]:
    """Return the files that have changed. A file that is absent or cannot be read is not among them."""
    to_compare = []
    for guard in guards:
        with suppress(OSError):
            if not guard.is_known_unchanged():
                to_compare.append(guard)
    found, left_bytes = {}, most_bytes or LOGIN_NODE_BYTES
    for done, guard in enumerate(sorted(to_compare, key=lambda guard: guard.original.size)):
        share_bytes = left_bytes // (len(to_compare) - done)
        # Small files leave their unused share to larger ones, so all are compared in full if the total fits.
        left_bytes -= min(share_bytes, guard.original.size)
        try:
            guard.check(share_bytes + _BLOCK_BYTES)
        except ChangedDataError as error:
            found[guard] = error
        except OSError:
            continue
    return found


def _encoded_checksums(path: str, original: OriginalFile) -> str:
    with Path(path).open("rb") as file:
        packed = b"".join(map(_packed_checksums, iter(lambda: file.read(_CHUNK_BYTES), b"")))
        if OriginalFile.from_stat(os.fstat(file.fileno())).version != original.version:
            raise StorageError(f"{path} is being written. Submit when it is finished.")
    return base64.b64encode(packed).decode()


def _checksums(content: bytes) -> Sequence[int]:
    view = memoryview(content)
    return [crc32(view[start : start + _BLOCK_BYTES]) or 1 for start in range(0, len(view), _BLOCK_BYTES)]


def _packed_checksums(content: bytes) -> bytes:
    return b"".join(map(_CHECKSUM.pack, _checksums(content)))


def _count_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES)


def _stamp(found: os.stat_result) -> tuple[int, ...]:
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino
