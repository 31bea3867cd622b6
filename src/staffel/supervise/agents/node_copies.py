"""An agent's copying: its share of a repair on scratch, and the copies on its node's own disk."""

import fcntl
import functools
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from staffel.errors import StaffelError, StorageError, explained, is_lasting
from staffel.run.directory import read_json
from staffel.spec.notation import format_bytes
from staffel.storage.copier import Copier, from_file
from staffel.storage.partial_copy import Sink
from staffel.storage.receipts import Item, Receipts
from staffel.supervise.agents.peer_transfer import Borrower, Lender
from staffel.supervise.agents.protocol import Message
from staffel.system import permissions

_SHARE_OF_MEMORY = 0.25


class NodeCopies:
    def __init__(self, token: str, patience_seconds: float) -> None:
        self._token, self._patience_seconds = token, patience_seconds
        self._items: list[Item] = []
        self._copier: Copier | None = None
        self._lender: Lender | None = None
        self._borrower: Borrower | None = None
        self._result: Message = {}
        self._disk: _Disk | None = None

    def repair(self, listing: str, share: int, shares: int, target: str) -> Message:
        def copy() -> None:
            self._copier = Copier(Path(target), _read(listing)[share::shares])
            self._copier.run()

        return self._begin(copy)

    def prepare(self, listing: str, target: str) -> Message:
        """Find out what the node lacks, and offer what it has."""
        try:
            self._disk = self._disk or _Disk(Path(target))
            self._items = _read(listing)
            self._copier = self._disk.make_room(self._items)
            self._lender = Lender(self._copier, self._items, self._token, self._patience_seconds)
        except (StaffelError, OSError) as error:
            return _failure(error)
        return {"missing_bytes": self._copier.missing_bytes, "port": self._lender.server_address[1]}

    def fill(self, lenders: Sequence[tuple[str, int]], scratch: str) -> Message:
        receipts = functools.cache(lambda: Receipts(Path(scratch)))

        def from_scratch(item: Item, index: int, sink: Sink) -> int:
            checksum, expected = from_file(item, index, sink), receipts().checksums(item.name)
            if expected and item.source.startswith(scratch) and checksum != expected[index]:
                raise _DamagedCopyError(item.source)
            return checksum

        copier, addresses = self._copier, [(host, port) for host, port in lenders]
        assert copier is not None
        borrower = self._borrower = Borrower(addresses, self._items, self._token, self._patience_seconds, from_scratch)
        return self._begin(lambda: copier.run(fetch=borrower.fetch))

    def state(self) -> Message:
        # Read first: once it is set, the counts are final.
        result, copier = dict(self._result), self._copier
        counts = {"done_bytes": copier.done_bytes, "copied_bytes": copier.copied_bytes} if copier else {}
        return result | counts | {"shared_bytes": self._borrower.shared_bytes if self._borrower else 0}

    def end(self) -> Message:
        if self._copier:
            self._copier.is_cancelled = True
        if self._lender:
            self._lender.shutdown()
            self._lender.server_close()
        self._copier = self._lender = self._borrower = None
        return {}

    def leave(self) -> Message:
        self.end()
        disk, self._disk = self._disk, None
        if disk:
            disk.leave()
        return {}

    def _begin(self, copy: Callable[[], None]) -> Message:
        result = self._result = {}

        def run() -> None:
            try:
                copy()
            except (StaffelError, OSError) as error:
                result.update(_failure(error))
            result["has_ended"] = True

        threading.Thread(target=run, daemon=True).start()
        return {}


class _Disk:
    """A user's jobs on one node share a directory. The last to leave removes it, with what a killed one left."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def make_room(self, items: Sequence[Item]) -> Copier:
        try:
            return self._copier(items)
        except StorageError:
            self._remove_if_alone()
            return self._copier(items)

    def leave(self) -> None:
        self._remove_if_alone()
        os.close(self._lock)

    def _copier(self, items: Sequence[Item]) -> Copier:
        self._path.mkdir(mode=0o700, exist_ok=True)
        if self._path.lstat().st_uid != os.geteuid():
            raise StorageError(f"{self._path} belongs to someone else.")
        permissions.narrow(self._path, permissions.NOBODY)
        copier = Copier(self._path, items, readers=permissions.NOBODY)
        # If the new copy fails, the ranks must not find the old one.
        for item in copier.missing:
            (self._path / item.name).unlink(missing_ok=True)
        copier.check_space()
        memory_bytes, size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), sum(it.size for it in items)
        if size > _SHARE_OF_MEMORY * memory_bytes and _is_in_memory(self._path):
            raise StorageError(f"{self._path} is in memory, and {format_bytes(size)} would leave the ranks too little.")
        return copier

    def _remove_if_alone(self) -> None:
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self._path, ignore_errors=True)
        fcntl.flock(self._lock, fcntl.LOCK_SH)


class _DamagedCopyError(StorageError):
    pass


def _is_in_memory(path: Path) -> bool:
    device = f"{os.major(number := path.stat().st_dev)}:{os.minor(number)}"
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    return any(line.split()[2] == device and " - tmpfs " in line for line in mounts)


def _read(listing: str) -> list[Item]:
    return [Item(**each) for each in read_json(Path(listing))]


def _failure(error: StaffelError | OSError) -> Message:
    if isinstance(error, _DamagedCopyError):
        return {"failure": f"{error} has a wrong checksum.", "damaged": str(error)}
    return {"failure": explained(error), "is_lasting": is_lasting(error)}
