"""Reads and writes POSIX ACLs in the kernel's own form, since `setfacl` is often not installed."""

import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHER = 0x01, 0x02, 0x04, 0x08, 0x10, 0x20
READ, WRITE, SEARCH = 4, 2, 1
_HEADER, _ENTRY = struct.pack("<I", 2), struct.Struct("<HHI")


class Entry(NamedTuple):
    tag: int
    bits: int
    id: int = 0  # The uid or gid, for a named user or group.


def read(path: Path, kind: str) -> list[Entry]:
    """Return the entries, or none where the file or its file system has no such ACL."""
    with suppress(OSError):
        return [Entry(*fields) for fields in _ENTRY.iter_unpack(os.getxattr(path, kind)[len(_HEADER) :])]
    return []


def write(path: Path, kind: str, entries: list[Entry]) -> None:
    os.setxattr(path, kind, _HEADER + b"".join(_ENTRY.pack(*entry) for entry in entries))


def mask_bits(entries: list[Entry]) -> int:
    """Return the ACL's mask, which limits the permissions of the owning group and the named users and groups."""
    return next((entry.bits for entry in entries if entry.tag == MASK), READ | WRITE | SEARCH)


def mode_bits(entries: list[Entry]) -> int:
    """Return the permission bits that `ls` shows for these entries."""
    bits = {entry.tag: entry.bits for entry in entries}
    return bits[OWNER] << 6 | bits.get(MASK, bits[OWNING_GROUP]) << 3 | bits[OTHER]
