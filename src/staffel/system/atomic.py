"""Writes a file so that readers see all of it or none: under a hidden name first, and then with a rename."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from staffel.errors import naming
from staffel.system import permissions
from staffel.system.permissions import Readers


@contextmanager
def draft_path(path: Path, *, keep_suffix: bool = False) -> Iterator[Path]:
    """Yield an unused hidden path, and rename the file that the caller makes there to `path`. Nothing is flushed.

    `keep_suffix` is for writers that choose a format by the name's ending. Otherwise `*.json` would match a draft.
    """
    unique = os.urandom(4).hex()
    # The name is cut, since `path` may already be as long as a name can be.
    draft = path.with_name(f".{unique}.{path.name[-50:]}" if keep_suffix else f".{path.name[:50]}.{unique}")
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


@contextmanager
def writing(path: Path, readers: Readers | None = None, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a new file, which replaces `path` once it is whole and on the disk.

    With `readers`, the file gets the permissions that `permissions.create` gives. Otherwise it gets the usual ones.
    """
    with draft_path(path) as draft, naming(path):
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = permissions.create(draft, readers, mode) if readers else os.open(draft, flags, mode)
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)


def write_json(path: Path, content: object) -> None:
    with writing(path) as file:
        file.write(json.dumps(content, indent=1).encode() + b"\n")
