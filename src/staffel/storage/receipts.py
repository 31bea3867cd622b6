"""What was copied into a directory. A receipt counts only while both the original and the copy are as it says."""

import os
import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.run.journal import Journal
from staffel.system import permissions
from staffel.system.permissions import Readers

BOOKS = ".staffel-copies"


@dataclass(frozen=True)
class Item:
    """A file to copy. `name` is the copy's path under the target."""

    source: str
    name: str
    size: int
    modified_ns: int
    mode: int

    @classmethod
    def of(cls, source: str, name: str) -> "Item":
        found = os.stat(source)  # noqa: PTH116
        return cls(source, name, found.st_size, found.st_mtime_ns, found.st_mode & 0o777)

    @property
    def version(self) -> list[int]:
        return [self.size, self.modified_ns]


class Receipts:
    def __init__(self, target: Path) -> None:
        self._target = target
        self._by_name: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for path in (target / BOOKS).glob("*.jsonl"):
            # A colleague's may be private.
            with suppress(PermissionError):
                for receipt in Journal(path).read():
                    self._by_name[receipt.get("name", "")].append(receipt)
        # One file a host, since appends from two can overwrite each other.
        self._own = Journal(target / BOOKS / f"{socket.gethostname()}-{os.getuid()}.jsonl")

    def version(self, name: str) -> list[int] | None:
        """Of the copy, as it is now."""
        try:
            found = os.stat(f"{self._target}/{name}")  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            return None
        return [found.st_size, found.st_mtime_ns]

    def checksums(self, name: str, original: list[int] | None = None) -> list[int] | None:
        """Of each piece. None unless the copy is untouched, and was made from that version of the original."""
        now = self.version(name)
        for receipt in reversed(self._by_name.get(name, ())):
            if receipt["copy"] == now:
                return receipt["crc32"] if original in (None, receipt["original"]) else None
        return None

    def is_current(self, item: Item) -> bool:
        return self.checksums(item.name, item.version) is not None

    def is_altered(self, name: str) -> bool:
        return name in self._by_name and self.checksums(name) is None

    def add(self, item: Item, copy: list[int], checksums: list[int]) -> None:
        receipt = {"name": item.name, "original": item.version, "copy": copy, "crc32": checksums}
        if not self._own.path.exists():
            self.restrict_to(permissions.EVERYONE)
        self._own.append(receipt)
        self._by_name[item.name].append(receipt)

    def restrict_to(self, readers: Readers) -> None:
        """Keep our receipts, which hold names and checksums, from all others."""
        permissions.make_directory(self._own.path.parent)
        os.close(permissions.create(self._own.path, readers))
