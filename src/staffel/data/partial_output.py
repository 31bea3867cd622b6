"""A token file while it is being written, in a hidden directory. Marks say how far it is sound."""

import dataclasses
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from staffel.data.provenance import SUFFIX, Provenance
from staffel.data.tokenfile import write_index
from staffel.errors import InputError, naming
from staffel.run.journal import Journal
from staffel.storage import token_header
from staffel.system import permissions
from staffel.system.locks import Locks
from staffel.system.permissions import Readers

_MARK_SECONDS = 2.0


@dataclass
class Mark:
    # Of the settings and the inputs up to this one. A later input may be mended, and this still holds.
    recipe: str = ""
    input: int = 0
    record: int = 0
    done_bytes: int = 0
    documents: int = 0
    tokens: int = 0
    skipped: int = 0
    empty: int = 0
    special_tokens: int = 0
    unknown_tokens: int = 0


def workshop_of(prefix: str) -> Path:
    return Path(prefix).with_name(f".{Path(prefix).name}.partial")


@contextmanager
def sole_writer(prefix: str) -> Iterator[None]:
    """Hold the lock on a token file that is being made, or refuse if another process has it."""
    with naming(Path(f"{prefix}.bin")), closing(Locks(workshop_of(prefix) / "lock")) as locks:
        if not locks.take():
            raise InputError(f"Another process is writing {prefix}.bin. Wait for it, or end it.")
        yield


def published_files(prefix: str) -> list[Path]:
    """Return those of the `.bin` and the `.idx` that exist. One that a kill between our renames left does not count."""
    present = [path for suffix in token_header.SUFFIXES if os.path.lexists(path := Path(prefix + suffix))]
    was_being_published = len(present) == 1 and (workshop_of(prefix) / "whole.idx").exists()
    return [] if was_being_published else present


def refusal_to_replace(path: Path, options: str | None = None) -> InputError:
    """`options` are those with which the command would give the file that is there."""
    made = f"as with {options}, which you can add to keep it" if options else "from other inputs or settings"
    return InputError(
        f"{path} exists, and was made {made}. A run may be reading it. Choose another --output, or add --overwrite."
    )


def last_mark(prefix: str) -> Mark:
    return next((Mark(**each) for each in reversed(Journal(workshop_of(prefix) / "marks").recent())), Mark())


class Partial:
    def __init__(self, prefix: str, dtype: str, recipes: Sequence[str], readers: Readers) -> None:
        """Goes back to the last mark that holds for these recipes, one an input. `readers` may read the inputs."""
        self._prefix, self._dtype, self._directory, self._readers = prefix, dtype, workshop_of(prefix), readers
        permissions.narrow(self._directory, readers)
        for name in ("ids", "lengths"):
            os.close(permissions.create(self._directory / name, readers))
        self._marks, self._marked = Journal(self._directory / "marks"), time.monotonic()
        self._ids, self._lengths = ((self._directory / name).open("ab+") for name in ("ids", "lengths"))
        marks = [Mark(**each) for each in self._marks.read()]
        self.mark = next((mark for mark in reversed(marks) if self._holds(mark, recipes)), Mark())
        # The later marks go first, or a kill could leave them standing for what is written next.
        self._marks.path.unlink(missing_ok=True)
        sound = marks[: marks.index(self.mark) + 1] if self.mark.recipe else []
        for mark in {each.input: each for each in sound}.values():
            self._marks.append(dataclasses.asdict(mark))
        self._ids.truncate(self.mark.tokens * token_header.width(dtype))
        self._lengths.truncate(self.mark.documents * 4)

    def add(self, ids: bytes | memoryview, lengths: bytes, mark: Mark) -> None:
        self._ids.write(ids)
        self._lengths.write(lengths)
        self.mark = mark
        if time.monotonic() - self._marked > _MARK_SECONDS:
            self.set_mark()

    def start_writeback(self) -> None:
        """Have Linux write to the disk now and drop what it has written, so that the next mark need not wait."""
        os.posix_fadvise(self._ids.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def set_mark(self) -> None:
        for file in (self._ids, self._lengths):
            file.flush()
            os.fsync(file.fileno())
        self._marks.append(dataclasses.asdict(self.mark))
        self._marked = time.monotonic()

    def seal(self) -> token_header.Header:
        self.set_mark()
        write_index(self._directory / "whole.idx", self._lengths, self._dtype)
        (self._directory / "whole.bin").unlink(missing_ok=True)
        (self._directory / "whole.bin").symlink_to("ids")
        return token_header.read_header(str(self._directory / "whole"))

    def publish(self, provenance: Provenance | None) -> None:
        """Between the last two renames, the pair lacks its index, and so cannot be taken for whole."""
        permissions.narrow(self._directory / "whole.idx", self._readers)
        if provenance:
            provenance.write(str(self._directory / "whole"))
            permissions.narrow(self._directory / f"whole{SUFFIX}", self._readers)
            (self._directory / f"whole{SUFFIX}").replace(self._prefix + SUFFIX)
        else:
            Path(self._prefix + SUFFIX).unlink(missing_ok=True)
        Path(f"{self._prefix}.idx").unlink(missing_ok=True)
        (self._directory / "ids").replace(f"{self._prefix}.bin")
        (self._directory / "whole.idx").replace(f"{self._prefix}.idx")

    def discard(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def close(self) -> None:
        self._ids.close()
        self._lengths.close()

    def _holds(self, mark: Mark, recipes: Sequence[str]) -> bool:
        return (
            mark.recipe in recipes[mark.input : mark.input + 1]
            and mark.tokens * token_header.width(self._dtype) <= os.fstat(self._ids.fileno()).st_size
            and mark.documents * 4 <= os.fstat(self._lengths.fileno()).st_size
        )
