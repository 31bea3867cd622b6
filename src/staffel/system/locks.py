"""Provides locks against two processes doing the same work. A lock ends with its process, so none goes stale."""

import errno
import fcntl
import os
import zlib
from contextlib import suppress
from pathlib import Path

from staffel.system import permissions


class Locks:
    """Any number of named locks in one file. They are POSIX locks, since on GPFS `flock` holds only within a node."""

    def __init__(self, path: Path) -> None:
        permissions.make_directory(path.parent)
        self._descriptor = permissions.create(path, permissions.EVERYONE)

    def take(self, name: str = "") -> bool:
        """Try to take a lock, and return False if another process has it. Where locks do not work, all succeed."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_offset(name))
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True

    def release(self, name: str) -> None:
        with suppress(OSError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _byte_offset(name))

    def close(self) -> None:
        os.close(self._descriptor)


def _byte_offset(name: str) -> int:
    return zlib.crc32(os.fsencode(name)) >> 1
