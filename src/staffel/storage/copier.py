"""Copies files in parallel, with checksums. It goes on after a kill, and shares the work with other processes."""

import filecmp
import os
import shutil
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

from staffel.errors import StorageError
from staffel.spec.notation import format_bytes
from staffel.storage.partial_copy import PIECE_BYTES, Draft, Sink, piece_size, pieces_of, read_piece
from staffel.storage.receipts import BOOKS, Item, Receipts
from staffel.system import permissions
from staffel.system.locks import Locks
from staffel.system.permissions import Readers
from staffel.system.walk import Walk

THREADS = 8
_TICK_SECONDS = 0.2
_MOST_TRIES = 3
# Gives a piece of an item to the sink, and returns its checksum.
Fetch = Callable[[Item, int, Sink], int]
# Is told the bytes that are done, and those of all the work.
Report = Callable[[int, int], None]


def from_file(item: Item, index: int, sink: Sink) -> int:
    checksum = read_piece(item.source, item, index, sink)
    if checksum is None or Item.of(item.source, item.name).version != item.version:
        raise StorageError(f"{item.source} has changed while it was copied. Copy it when it is finished.")
    return checksum


def check_space(target: Path, needed_bytes: int) -> None:
    nearest = next(path for path in (target, *target.parents) if path.exists())
    if needed_bytes > (free := shutil.disk_usage(nearest).free):
        raise StorageError(f"{target} has {format_bytes(free)} free, and the copies need {format_bytes(needed_bytes)}.")


@dataclass
class _Copy:
    draft: Draft
    found: list[int] | None  # The version that lay at its place when the work began.
    is_ours: bool | None = None  # Unknown until its first piece comes up.
    checksums: dict[int, int] = field(default_factory=dict)
    guard: threading.Lock = field(default_factory=threading.Lock)


class Copier:
    def __init__(
        self,
        target: Path,
        items: Sequence[Item],
        *,
        threads: int = THREADS,
        fsync: bool = True,
        readers: Readers | None = None,
    ) -> None:
        """Finds out what is missing, from sizes and times alone. Without `readers`, a copy has those of its source."""
        self.target, self._threads, self._fsync, self._readers = target, threads, fsync, readers
        self._receipts = Receipts(target)
        self.missing = [item for item in items if not self._receipts.is_current(item)]
        self.missing_bytes = sum(item.size for item in self.missing)
        self.copied_bytes = 0
        self.is_cancelled = False
        self._done_bytes = dict.fromkeys((item.name for item in self.missing), 0)
        self._copies: dict[str, _Copy] = {}
        self._errors: list[BaseException] = []
        self._has_ended = False
        self._news = threading.Condition()

    @property
    def done_bytes(self) -> int:
        """With those that an earlier copier left, or another one made."""
        return sum(self._done_bytes.values())

    def check_space(self) -> None:
        begun = sum(Draft(self.target, item).bytes_on_disk() for item in self.missing if item.size > PIECE_BYTES)
        check_space(self.target, self.missing_bytes - begun)

    def run(self, report: Report = lambda *_: None, fetch: Fetch = from_file) -> None:
        try:
            if self.missing:
                self.check_space()
                self._copy_all(report, fetch)
        finally:
            with self._news:
                self._has_ended = True
                self._news.notify_all()

    def hand_out(self, item: Item, index: int) -> tuple[BinaryIO, int]:
        """Our copy and a piece's checksum, as soon as it has that piece."""
        with self._news:
            self._news.wait_for(lambda: self._checksum(item, index) is not None or self._has_ended)
            if (checksum := self._checksum(item, index)) is None:
                raise StorageError(f"{item.name} could not be copied.")
        try:
            return Draft(self.target, item).path.open("rb"), checksum
        except FileNotFoundError:
            return (self.target / item.name).open("rb"), checksum

    def _checksum(self, item: Item, index: int) -> int | None:
        if (copy := self._copies.get(item.name)) and copy.is_ours:
            return copy.checksums.get(index)
        whole = self._receipts.checksums(item.name, item.version)
        return whole[index] if whole else None

    def _copy_all(self, report: Report, fetch: Fetch) -> None:
        made: Counter[str] = Counter()
        with closing(Locks(self.target / BOOKS / "lock")) as locks:
            left = self._still_missing(self.missing)
            while left:
                if self.is_cancelled:
                    raise StorageError(f"The copy to {self.target} was cut short.")
                if restless := next((name for name in left if made[name] >= _MOST_TRIES), None):
                    raise StorageError(
                        f"{self.target / restless} changes whenever it has been copied. Who writes to it?"
                    )
                self._round(left, locks, report, fetch)
                made.update(name for name, copy in left.items() if copy.is_ours)
                if others := [copy.draft for copy in left.values() if not copy.is_ours]:
                    self._done_bytes |= {draft.item.name: draft.bytes_on_disk() for draft in others}
                    time.sleep(_TICK_SECONDS)
                left = self._still_missing([copy.draft.item for copy in left.values()])
                report(self.done_bytes, self.missing_bytes)

    def _still_missing(self, items: Sequence[Item]) -> dict[str, _Copy]:
        """A receipt comes before its file, so whatever another process has published by now has one."""
        copies = {
            item.name: _Copy(Draft(self.target, item, self._readers), self._receipts.version(item.name))
            for item in items
        }
        self._receipts = Receipts(self.target)
        for item in filter(self._receipts.is_current, items):
            self._done_bytes[item.name] = item.size
            del copies[item.name]
        return copies

    def _round(self, copies: dict[str, _Copy], locks: Locks, report: Report, fetch: Fetch) -> None:
        """Copies all that no other process is copying."""
        permissions.make_directory(self.target / BOOKS / "drafts")
        self._copies = copies
        pieces = deque((copy, index) for copy in copies.values() for index in pieces_of(copy.draft.item))
        arguments = (pieces, locks, fetch)
        # Daemons, so that a hung disk or peer cannot keep the process from ending.
        threads = [threading.Thread(target=self._work, args=arguments, daemon=True) for _ in range(self._threads)]
        for thread in threads:
            thread.start()
        try:
            for thread in threads:
                while thread.is_alive():
                    thread.join(_TICK_SECONDS)
                    report(self.done_bytes, self.missing_bytes)
        finally:
            pieces.clear()
        for copy in self._copies.values():
            copy.draft.close()
        if self._errors:
            raise self._errors[0]

    def _work(self, pieces: deque[tuple[_Copy, int]], locks: Locks, fetch: Fetch) -> None:
        while not (self.is_cancelled or self._errors):
            try:
                copy, index = pieces.popleft()
            except IndexError:
                return
            try:
                if self._begin(copy, locks):
                    self._copy_piece(copy, index, locks, fetch)
            except BaseException as error:
                if isinstance(error, OSError) and not error.filename:
                    error.filename = str(self.target / copy.draft.item.name)
                self._errors.append(error)

    def _begin(self, copy: _Copy, locks: Locks) -> bool:
        name = copy.draft.item.name
        with copy.guard:
            if copy.is_ours is None:
                copy.is_ours = False
                if locks.take(name) and self._receipts.version(name) == copy.found:
                    copy.draft.open()
                    self._done_bytes[name], copy.is_ours = 0, True
                else:
                    locks.release(name)
            return copy.is_ours

    def _copy_piece(self, copy: _Copy, index: int, locks: Locks, fetch: Fetch) -> None:
        draft, item = copy.draft, copy.draft.item
        if is_new := (checksum := draft.left_from_before(index)) is None:
            draft.confirm(index, checksum := fetch(item, index, partial(draft.write, index)), fsync=self._fsync)
        assert checksum is not None
        with self._news:
            copy.checksums[index] = checksum
            self.copied_bytes += piece_size(item, index) * is_new
            self._done_bytes[item.name] += piece_size(item, index)
            is_last = len(copy.checksums) == len(pieces_of(item))
            self._news.notify_all()
        if is_last:
            if version := draft.seal():
                self._receipts.add(item, version, [checksum for _, checksum in sorted(copy.checksums.items())])
                draft.publish()
            else:
                copy.is_ours = False
            locks.release(item.name)


def items_in(directory: Path, prefix: str = "", *, hidden: bool = True) -> list[Item]:
    """Every file below a directory. Links count as what they lead to."""
    bounds = Walk(str(directory))

    def walk(path: str, name: str, above: tuple[str, ...]) -> list[Item]:
        if (real := os.path.realpath(path)) in above:
            raise StorageError(f"{path} is a link to a directory above it, so there is no end to copy. Remove it.")
        bounds.count_directory()
        found = []
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            bounds.count_entry()
            if entry.name == BOOKS or (entry.name.startswith(".") and not hidden):
                continue
            if entry.is_dir():
                found += walk(entry.path, f"{name}{entry.name}/", (*above, real))
            elif entry.is_file():
                found.append(Item.of(entry.path, name + entry.name))
            else:
                raise StorageError(f"{entry.path} is a broken link, a pipe or a device. It cannot be copied.")
        return found

    return walk(str(directory), prefix, ())


def foreign_files(target: Path, items: Sequence[Item]) -> list[Path]:
    """Return the files that copying would replace, and that are not as an earlier copy left them."""
    # Looked at first: a receipt comes before its file, so whatever another process has published by then has one.
    present = [item for item in items if os.path.lexists(target / item.name)]
    receipts = Receipts(target)

    def is_ours(item: Item) -> bool:
        if receipts.checksums(item.name) is not None:
            return True
        # People touch copies to keep them from a purge.
        path = target / item.name
        return receipts.is_altered(item.name) and path.is_file() and filecmp.cmp(item.source, path, shallow=False)

    return [target / item.name for item in present if not is_ours(item)]


def remove_damaged(target: Path, items: Sequence[Item], threads: int = THREADS) -> list[str]:
    """Reads the copies whole, and returns the names of those that no longer have their checksums."""
    receipts = Receipts(target)

    def is_damaged(item: Item) -> bool:
        if (checksums := receipts.checksums(item.name, item.version)) is None:
            return False
        return any(read_piece(target / item.name, item, index) != checksums[index] for index in pieces_of(item))

    with ThreadPoolExecutor(threads) as pool:
        damaged = [item.name for item, found in zip(items, pool.map(is_damaged, items), strict=True) if found]
    for name in damaged:
        (target / name).unlink()
    return damaged
