"""Brings files into a run directory: another run's frozen files, journals and checkpoints, or a model's."""

import os
import shutil
import stat
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from staffel.data.copier import THREADS, Copier, Report, items_in
from staffel.data.receipts import BOOKS, Item
from staffel.errors import StorageError
from staffel.run import checkpoints
from staffel.run.checkpoints import Checkpoint
from staffel.run.directory import Run

_READ = stat.S_IRGRP | stat.S_IROTH
_WRITE = stat.S_IWGRP | stat.S_IWOTH


class DamagedCheckpointError(StorageError):
    pass


def frozen_files(run: Run) -> list[Item]:
    """What a resume needs and never changes."""
    last = run.last_submission()
    # A LoRA run's checkpoints hold only its adapters.
    base = [run.origin] if last and last.has("spec") and last.spec().lora.rank else []
    directories = [path for path in (run.submission(1).path.parent, run.own_data, *base) if path.is_dir()]
    return [item for path in directories for item in items_in(path, f"{path.name}/", hidden=False)]


def has_whole_events(run: Run) -> bool:
    """After a purge, the next event starts the journal anew."""
    return any((event["event"], event.get("submission")) == ("submitted", 1) for event in run.events.read())


def copy_journals(source: Run, target: Run) -> None:
    """Only where the target's are shorter, or lack their beginning. It is a run directory from here on."""
    if not has_whole_events(target) and target.events.path.exists() and has_whole_events(source):
        _join([source.events.path, target.events.path], target.events.path)
    for ours, theirs in ((source.metrics.path, target.metrics.path), (source.events.path, target.events.path)):
        if ours.exists() and ours.stat().st_size > (theirs.stat().st_size if theirs.exists() else 0):
            _join([ours], theirs)
    target.create()
    if submission := target.last_submission():
        target.link_to(submission)


def copy_checkpoint(checkpoint: Checkpoint, to: Run, report: Report) -> None:
    """It appears there only once every file has the checksum that it had when it was saved."""
    manifest, incoming = checkpoint.manifest, to.checkpoints / ".incoming"
    draft = incoming / str(manifest.attempt) / checkpoint.path.stem
    if not draft.exists():
        checkpoints.delete([incoming])
    draft.mkdir(parents=True, exist_ok=True)
    Copier(draft, [Item.of(str(checkpoint.path / name), name) for name in manifest.files]).run(report)
    with ThreadPoolExecutor(THREADS) as pool:
        faults = pool.map(lambda name: manifest.damage(draft, [name], checksums=True), manifest.files)
        fault = next(filter(None, faults), None)
    if fault:
        checkpoints.delete([incoming])
        raise DamagedCheckpointError(f"{checkpoint.path} is damaged: {fault}.")
    checkpoints.delete([draft / BOOKS])
    manifest.write(draft)
    # The last moment at which whoever follows the copy can call it off.
    report(size := sum(file["bytes"] for file in manifest.files.values()), size)
    checkpoints.install(to, draft)
    checkpoints.delete([incoming])


def link_or_copy(directory: Path, names: Sequence[str], draft: Path, report: Report) -> None:
    """What an interrupted submit has copied stays. A link that it has left may be another model's."""
    draft.mkdir(parents=True, exist_ok=True)
    for path in draft.glob("*"):
        if path.is_file() and (path.name not in names or path.stat().st_nlink > 1 or not (draft / BOOKS).exists()):
            path.unlink()
    (new := draft / ".new").touch()
    unlinked = [name for name in names if not _link((directory / name).resolve(), draft / name, new)]
    new.unlink()
    Copier(draft, [_as_the_runs_own(directory / name) for name in unlinked]).run(report)
    checkpoints.delete([draft / BOOKS])


def _as_the_runs_own(source: Path) -> Item:
    """Whoever may read the run needs it. But someone else's symbolic link may lead to a private file of ours."""
    item = Item.of(str(source), source.name)
    return item if source.is_symlink() else replace(item, mode=0o666)


def _link(source: Path, target: Path, new: Path) -> bool:
    """A link takes no room and no time. It keeps its source's group and rights, so those must be a `new` file's."""
    try:
        if _readers(source) != _readers(new) or source.stat().st_mode & ~new.stat().st_mode & _WRITE:
            return False
        os.link(source, target)
    except OSError:
        return False
    try:
        # A purge goes by timestamps.
        os.utime(target)
    except OSError:
        target.unlink()
    return target.exists()


def _readers(path: Path) -> tuple[int, int, bytes]:
    found, acl = path.stat(), b""
    with suppress(OSError):
        acl = os.getxattr(path, "system.posix_acl_access")
    return found.st_gid, found.st_mode & _READ, acl


def _join(parts: list[Path], target: Path) -> None:
    with (draft := target.with_name(f".{target.name}.draft")).open("wb") as new:
        for part in parts:
            with part.open("rb") as old:
                shutil.copyfileobj(old, new)
        new.flush()
        os.fsync(new.fileno())
    draft.replace(target)
