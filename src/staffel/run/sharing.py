"""Decides who may write to a run: its owner alone, or with `share: true` also a group.

The run directory's mode says what is in force. `submit` brings it, and all below it, in line with the spec.
"""

import grp
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from staffel.errors import InputError, StorageError
from staffel.run.directory import SECRETS, Run, Submission
from staffel.run.files.json_files import read_json
from staffel.spec.schema.launch import LaunchSpec
from staffel.system import acl, atomic, permissions
from staffel.system.permissions import Readers

# Holds the owner's latest `share`. It outranks the stored spec, since a change that falls back keeps its permissions.
_SHARE_FILE = "sharing.json"
_SHARED = stat.S_ISGID | stat.S_IRWXG
_WRITE = stat.S_IWGRP | stat.S_IWOTH


def shared_with(run: Run) -> int | None:
    """Return the id of the group that may write to the run, or None if the run is not shared."""
    with suppress(OSError):
        if (status := run.path.stat()).st_mode & _SHARED == _SHARED:
            return status.st_gid
    return None


def share_in_force(run: Run) -> bool:
    """Return the run's current value of `share`, which holds until its owner submits a different value."""
    with suppress(OSError, StorageError):
        return read_json(run.path / _SHARE_FILE) is True
    last = run.last_submission()
    stored = last.read("spec").get("share") if last and last.has("spec") else False
    return shared_with(run) is not None if stored is None else stored is True


def fill_in_share(spec: LaunchSpec, *, is_named: bool) -> None:
    """Set an omitted `share` to its current value in a first-release run, where the directory's place decided it."""
    run = Run(Path(spec.run_dir))
    first = run.submission(1)
    if not is_named and first.has("spec") and first.read("spec").get("share") is None:
        spec.share = share_in_force(run)


def group_for(run: Run) -> int:
    """Return the group that `share: true` opens the run to: that of the nearest project directory, or the user's."""
    for directory in (path for path in (run.path, *run.path.parents) if path.exists()):
        status = directory.stat()
        is_groups_own = status.st_mode & _WRITE == stat.S_IWGRP and status.st_gid != os.getegid()
        groups = [status.st_gid] if status.st_mode & stat.S_ISGID or is_groups_own else []
        groups += [
            entry.id for entry in acl.read(directory, acl.DEFAULT) if entry.tag == acl.GROUP and entry.bits & acl.WRITE
        ]
        if (group := next(filter(permissions.is_member, groups), None)) is not None:
            return group
    return os.getegid()


def group_name(group: int) -> str:
    with suppress(KeyError):
        return grp.getgrgid(group).gr_name
    return str(group)


def check_access(run: Run) -> None:
    """Raise an InputError if this user may not write to the run."""
    if any(path.exists() and not os.access(path, os.W_OK) for path in (run.path, run.events.path)):
        raise InputError(
            f"You may not write to {run.path}. Its owner can share it with their group: submit {run.path} share=true"
        )


def check_share(spec: LaunchSpec, live: Submission | None) -> None:
    """Refuse a value of `share` that this user cannot put in force. `live` is the submission that has a job."""
    run = Run(Path(spec.run_dir))
    if not run.path.is_dir():
        return
    if not _is_ours(run.path) and not run.exists():
        is_open = bool(run.path.stat().st_mode & _WRITE)
        if shared_with(run) is None if spec.share else is_open:
            raise InputError(
                f"{run.path} is not yours, so its permissions cannot be set. Set run_dir to a new directory."
            )
    elif spec.share != share_in_force(run):
        if not _is_ours(run.path):
            kept = str(not spec.share).lower()
            raise InputError(f"Only the owner of {run.path} can change `share`. Add share={kept}.")
        if live and not live.is_ours and not spec.share:
            raise InputError("A colleague's job needs the run to be shared. End it with `staffel stop --wait` first.")


def apply_share(spec: LaunchSpec) -> None:
    """Create the run's directory, and set its permissions from `share` unless a colleague owns it."""
    run = Run(Path(spec.run_dir))
    run.path.parent.mkdir(parents=True, exist_ok=True)
    run.path.mkdir(0o755, exist_ok=True)
    if not _is_ours(run.path):
        return
    init_from = getattr(spec, "init_from", None)  # Only the trainer's spec has it.
    parent = Path(init_from.path or "") if init_from and init_from.load == "all" else None
    if parent and Run(parent).exists() and not run.exists():
        # A branch holds its parent's spec and state, so only the parent's readers may read it.
        permissions.restrict(run.path, Readers.allowed_by([parent], run.path))
    if run.last_submission():
        is_open = shared_with(run) is not None if spec.share else bool(run.path.stat().st_mode & _WRITE)
        # A run may have a million files, which are looked at only when there is something to change.
        if is_open == share_in_force(run) == spec.share:
            return
        atomic.write_json(run.path / _SHARE_FILE, spec.share)
    _apply(run, share=spec.share)


@contextmanager
def writing_to(run: Run) -> Iterator[None]:
    """Set the umask within the block, so that this process, its children and its jobs write with the run's rights."""
    check_access(run)
    umask_before, opening_before = permissions.umask(), os.environ.get(permissions.UMASK_VARIABLE)
    set_umask(run)
    try:
        yield
    finally:
        os.umask(umask_before)
        os.environ.pop(permissions.UMASK_VARIABLE, None)
        if opening_before:
            os.environ[permissions.UMASK_VARIABLE] = opening_before


def set_umask(run: Run) -> None:
    """Set this process's umask so that new files have the run's permissions."""
    own = permissions.own_umask()
    if shared_with(run) is None:
        os.umask(own | _WRITE)
        os.environ.pop(permissions.UMASK_VARIABLE, None)
    else:
        os.umask(own & ~stat.S_IRWXG | stat.S_IWOTH)
        os.environ[permissions.UMASK_VARIABLE] = f"{own & stat.S_IRWXG:o}:{os.path.realpath(run.path)}"


def repair_permissions(run: Run) -> None:
    """Repair the permissions of files that an earlier job wrote with its old umask after `share` had changed."""
    with suppress(OSError):
        if (run.path / _SHARE_FILE).exists() and _is_ours(run.path):
            _apply(run, share=share_in_force(run))


def forbid_writing(directory: Path) -> None:
    """Let nobody else write below a directory of ours, whatever its default ACL gives to new files."""
    for path, status in _walk(directory):
        # A live job may prune the file meanwhile, and some file systems have no modes.
        with suppress(FileNotFoundError, PermissionError):
            if status.st_uid == os.geteuid():
                _revoke_write(path, status)
            elif status.st_uid and (stat.S_ISDIR(status.st_mode) or status.st_mode & _WRITE):
                # Only a colleague can change the permissions of their files, so close the whole directory instead.
                permissions.restrict(directory, permissions.NOBODY)


def _apply(run: Run, *, share: bool) -> None:
    if not share:
        _revoke_write(run.path, run.path.stat())
        # If the run was shared when this process began, `restrict` would still admit the group. Reset the umask.
        with writing_to(run):
            return forbid_writing(run.path)
    group = group_for(run)
    for path, status in _walk(run.path):
        with suppress(FileNotFoundError, PermissionError):
            if status.st_uid == os.geteuid():
                _grant_group(path, status, group)


def _walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield a directory and all below it, without the secrets and without following links."""
    with suppress(FileNotFoundError, PermissionError):
        yield path, path.stat()
        for entry in list(os.scandir(path)):
            if entry.is_dir(follow_symlinks=False) and entry.name != SECRETS:
                yield from _walk(Path(entry.path))
            elif entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    yield Path(entry.path), entry.stat(follow_symlinks=False)


def _is_ours(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid()


def _revoke_write(path: Path, status: os.stat_result) -> None:
    if status.st_mode & _WRITE:
        path.chmod(stat.S_IMODE(status.st_mode) & ~_WRITE)
    if stat.S_ISDIR(status.st_mode):
        # Where there is a default ACL, new files ignore the umask.
        default = acl.read(path, acl.DEFAULT)
        closed = [
            entry if entry.tag == acl.OWNER else entry._replace(bits=entry.bits & ~acl.WRITE) for entry in default
        ]
        if closed != default:
            acl.write(path, acl.DEFAULT, closed)


def _grant_group(path: Path, status: os.stat_result, group: int) -> None:
    is_directory = stat.S_ISDIR(status.st_mode)
    if not is_directory and status.st_nlink > 1:
        # A hard link's rights are also those of another run's checkpoint, or of a model. The group only reads it.
        if status.st_mode & (stat.S_IRGRP if status.st_gid == group else stat.S_IROTH):
            return
        with path.open("rb") as linked, atomic.writing(path, permissions.NOBODY) as copy:
            shutil.copyfileobj(linked, copy)
    if path.stat().st_gid != group:
        os.chown(path, -1, group)
    bits = acl.READ | acl.WRITE | (acl.SEARCH if is_directory else 0)
    for kind in (acl.ACCESS, acl.DEFAULT):
        if (entries := acl.read(path, kind)) and (opened := _acl_for_group(entries, bits)) != entries:
            acl.write(path, kind, opened)
    mode = stat.S_IMODE(status.st_mode) & ~stat.S_IWOTH | bits << 3 | (stat.S_ISGID if is_directory else 0)
    if mode != stat.S_IMODE(path.stat().st_mode):
        path.chmod(mode)


def _acl_for_group(entries: list[acl.Entry], bits: int) -> list[acl.Entry]:
    """Return an ACL that gives the owning group these bits. All others keep what they had, less the right to write."""
    kept = dict.fromkeys((acl.USER, acl.GROUP), acl.mask_bits(entries) & ~acl.WRITE) | {acl.OTHER: ~acl.WRITE}
    added = dict.fromkeys((acl.OWNING_GROUP, acl.MASK), bits)
    return [
        entry._replace(bits=entry.bits & kept.get(entry.tag, entry.bits) | added.get(entry.tag, 0)) for entry in entries
    ]
