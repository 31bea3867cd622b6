"""Records a receipt for each copied file. A receipt is valid while source and copy keep their sizes and times."""

import os
import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.run.files.journal import Journal
from staffel.system import permissions
from staffel.system.permissions import Readers

STATE_DIRECTORY = ".staffel-copies"  # The directory in a target that holds receipts, drafts and locks.


@dataclass(frozen=True)
class SourceFile:
    """A file to copy. `name` is the copy's path under the target."""

    source: str
    name: str
    size: int
    modified_ns: int
    mode: int

    @classmethod
    def from_path(cls, source: str, name: str) -> "SourceFile":
        found = os.stat(source)  # noqa: PTH116
        return cls(source, name, found.st_size, found.st_mtime_ns, found.st_mode & 0o777)

    @property
    def version(self) -> list[int]:
        return [self.size, self.modified_ns]


class Receipts:
    """The receipts in a target directory, as they were when this object was made."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self._by_name: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for path in (target / STATE_DIRECTORY).glob("*.jsonl"):
            # A colleague's receipts may be private.
            with suppress(PermissionError):
                for receipt in Journal(path).read():
                    self._by_name[receipt.get("name", "")].append(receipt)
        # Each host has its own file, since appends from two hosts can overwrite each other.
        self._journal = Journal(target / STATE_DIRECTORY / f"{socket.gethostname()}-{os.getuid()}.jsonl")

    def copy_version(self, name: str) -> list[int] | None:
        """Return the size and modification time that a copy has now, or None if it is missing."""
        try:
            found = os.stat(f"{self.target}/{name}")  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            return None
        return [found.st_size, found.st_mtime_ns]

    def checksums(self, name: str, source_version: list[int] | None = None) -> list[int] | None:
        """Return the checksums of a copy's pieces, if it is untouched and was made from that version of the source."""
        now = self.copy_version(name)
        for receipt in reversed(self._by_name.get(name, ())):
            if receipt["copy"] == now:
                return receipt["crc32"] if source_version in (None, receipt["original"]) else None
        return None

    def is_current(self, item: SourceFile) -> bool:
        return self.checksums(item.name, item.version) is not None

    def is_altered(self, name: str) -> bool:
        return name in self._by_name and self.checksums(name) is None

    def add(self, item: SourceFile, copy_version: list[int], checksums: list[int]) -> None:
        receipt = {"name": item.name, "original": item.version, "copy": copy_version, "crc32": checksums}
        if not self._journal.path.exists():
            self.restrict_to(permissions.EVERYONE)
        self._journal.append(receipt)
        self._by_name[item.name].append(receipt)

    def restrict_to(self, readers: Readers) -> None:
        """Let only `readers` read this user's receipts, which hold file names and checksums."""
        permissions.make_directory(self._journal.path.parent)
        os.close(permissions.create(self._journal.path, readers))
