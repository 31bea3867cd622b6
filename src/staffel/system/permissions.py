"""Keeps a copy from being more open than its source, and a shared run's umask from opening what lies outside it."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from operator import and_
from pathlib import Path

from staffel.system import acl

# `BITS:RUN`: the bits that were taken out of the user's umask for a shared run, in octal, and that run's directory.
# It is an environment variable because child processes and Slurm jobs inherit the umask, and need these bits too.
UMASK_VARIABLE = "STAFFEL_UMASK_OPENED_FOR"
_UID_SUFFIX = re.compile(r"[/-]uid-\d+$")
# A user or a group: acl.USER or acl.GROUP, and its id.
_Principal = tuple[int, int]


@dataclass(frozen=True)
class Readers:
    """The users and groups that may read something, besides this user. None stands for everyone."""

    principals: frozenset[_Principal] | None

    @classmethod
    def allowed_by(cls, sources: Iterable[Path | str], place: Path) -> "Readers":
        """Return who may read all the sources, for a copy in directory `place`.

        Each source's parent directories restrict its readers too, except those that are also `place` or its parents.
        """
        real_place = Path(os.path.realpath(place))
        real_sources = [Path(os.path.realpath(source)) for source in sources]
        on_the_way = {path for source in real_sources for path in (source, *source.parents)}
        return reduce(and_, map(_readers_of, on_the_way - {real_place, *real_place.parents}), EVERYONE)

    def __and__(self, other: "Readers") -> "Readers":
        if self.principals is None or other.principals is None:
            return other if self.principals is None else self
        return Readers(self.principals & other.principals)


EVERYONE, NOBODY = Readers(None), Readers(frozenset())


def create(path: Path, readers: Readers, mode: int = 0o666) -> int:
    """Open a file for writing. A new one gets the usual permissions of its directory, as far as `readers` allow."""
    if _shared_run_around(path):
        mode |= stat.S_IRGRP | stat.S_IWGRP
    mode = _without_opened_bits(path, mode)
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode if readers == EVERYONE else mode & 0o700)
    except FileExistsError:
        restrict(path, readers)
        return os.open(path, os.O_RDWR | os.O_CREAT, mode & 0o700)
    if readers != EVERYONE:
        default = acl.read(path.parent, acl.DEFAULT)
        _chmod_for(path, mode & (acl.mode_bits(default) if default else ~umask()), readers)
    return descriptor


def make_directory(path: Path, readers: Readers = EVERYONE) -> None:
    """Make a directory and its parents. If the directory is new, only `readers` may enter it."""
    if path.is_dir():
        return
    make_directory(path.parent)
    path.mkdir(_without_opened_bits(path, 0o777), exist_ok=True)
    restrict(path, readers)


def restrict(path: Path, readers: Readers) -> None:
    """Remove the permissions of all who are not among `readers` from a file or directory of this user's."""
    if readers != EVERYONE:
        _chmod_for(path, stat.S_IMODE(path.stat().st_mode), readers)


def group_of_new_files(directory: Path) -> int:
    found = directory.stat()
    return found.st_gid if found.st_mode & stat.S_ISGID else os.getegid()


def is_member(group: int) -> bool:
    return group in (*os.getgroups(), os.getegid()) or not os.geteuid()


def may_write(path: Path) -> bool:
    """Return whether this user may write to the path, or create it."""
    return os.access(next(filter(os.path.lexists, (path, *path.parents))), os.W_OK)


def belongs_to_a_colleague(directory: Path) -> bool:
    """Return whether this is another user's directory, to which this user may not write."""
    with suppress(OSError):
        return directory.stat().st_uid != os.geteuid() and not may_write(directory)
    return False


def per_user_directory(directory: Path) -> Path:
    """Return this user's own directory in place of a colleague's: inside it if that is allowed, or else beside it."""
    name = f"uid-{os.geteuid()}"
    return directory / name if may_write(directory / name) else Path(f"{directory}-{name}")


def shared_directory(directory: Path) -> Path:
    """Undo `per_user_directory`. Any other directory is returned unchanged."""
    return Path(_UID_SUFFIX.sub("", str(directory)))


def umask() -> int:
    """Return the umask without setting it, which would disturb other threads."""
    if found := re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE):
        return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def own_umask() -> int:
    """Return the user's own umask, with the bits restored that were cleared for a shared run."""
    return umask() | _umask_opening()[0]


@contextmanager
def using_own_umask() -> Iterator[None]:
    """Restore the user's own umask, for code that writes elsewhere. No other thread may write to the run meanwhile."""
    before = os.umask(own_umask())
    try:
        yield
    finally:
        os.umask(before)


def _umask_opening() -> tuple[int, Path | None]:
    """Return the bits that were cleared in the umask for a shared run, and that run's directory."""
    bits, _, run = os.environ.get(UMASK_VARIABLE, "").partition(":")
    return (int(bits, 8), Path(run)) if run else (0, None)


def _shared_run_around(path: Path) -> Path | None:
    run = _umask_opening()[1]
    return run if run and Path(os.path.realpath(path)).is_relative_to(run) else None


def _without_opened_bits(path: Path, mode: int) -> int:
    return mode if _shared_run_around(path) else mode & ~_umask_opening()[0]


def _group_permissions(path: Path, found: os.stat_result) -> dict[_Principal, int]:
    """Return the rights of the owning group, and of the users and groups that an ACL names, before its mask."""
    entries = acl.read(path, acl.ACCESS) or [acl.Entry(acl.OWNING_GROUP, acl.READ | acl.WRITE | acl.SEARCH)]
    principals: dict[_Principal, int] = {}
    for entry in entries:
        principal = (acl.GROUP, found.st_gid) if entry.tag == acl.OWNING_GROUP else (entry.tag, entry.id)
        if principal[0] in (acl.USER, acl.GROUP) and principal != (acl.USER, os.geteuid()):
            principals[principal] = principals.get(principal, 0) | entry.bits
    return principals


def _readers_of(path: Path) -> Readers:
    """Return who may read a file, or pass through a directory."""
    found = path.stat()
    needed = acl.SEARCH if stat.S_ISDIR(found.st_mode) else acl.READ
    principals = _group_permissions(path, found)
    admitted = frozenset(principal for principal, bits in principals.items() if bits & found.st_mode >> 3 & needed)
    if found.st_mode & needed and len(admitted) == len(principals):
        return EVERYONE
    # A user who is refused by name may be in any of the groups.
    return NOBODY if any(tag == acl.USER for tag, _ in principals.keys() - admitted) else Readers(admitted)


def _chmod_for(path: Path, mode: int, readers: Readers) -> None:
    """Set the mode, less the permissions of all who are not among `readers`."""
    allowed = set(readers.principals or ())
    # The group that shares a run must be able to read all of it.
    if run := _shared_run_around(path):
        allowed.add((acl.GROUP, run.stat().st_gid))
    # Some file systems have no modes, and a process without locks may have published a draft.
    with suppress(PermissionError, FileNotFoundError):
        if mode & stat.S_IRWXG and _take_source_group(path, allowed) and path.is_dir():
            mode |= stat.S_ISGID
        admitted = {principal for principal, bits in _group_permissions(path, path.stat()).items() if bits}
        path.chmod(mode & ~stat.S_IRWXO & ~(0 if admitted <= allowed else stat.S_IRWXG))


def _take_source_group(path: Path, allowed: set[_Principal]) -> bool:
    """Give a copy its source's group, and return whether it changed. A setgid directory's group stays, for quotas."""
    groups = sorted(group for tag, group in allowed if tag == acl.GROUP and is_member(group))
    if groups and path.stat().st_gid not in groups and not path.parent.stat().st_mode & stat.S_ISGID:
        with suppress(OSError):
            os.chown(path, -1, groups[0])
            return True
    return False
