"""Locks that keep two processes from doing the same work. They end with their process, so none goes stale."""

import errno
import fcntl
import os
import zlib
from contextlib import suppress
from pathlib import Path

from staffel.system import permissions


class Locks:
    """Any number of named locks in one file. They are POSIX's, since GPFS keeps `flock` within a node."""

    def __init__(self, path: Path) -> None:
        permissions.make_directory(path.parent)
        self._descriptor = permissions.create(path, permissions.EVERYONE)

    def take(self, name: str = "") -> bool:
        """False if another process has it. On a file system without locks, everyone gets it."""
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _place(name))
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True

    def release(self, name: str) -> None:
        with suppress(OSError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _place(name))

    def close(self) -> None:
        os.close(self._descriptor)


def _place(name: str) -> int:
    return zlib.crc32(os.fsencode(name)) >> 1
