"""Brings files into a run directory: another run's frozen files, journals and checkpoints, or a model's."""

import os
import shutil
import stat
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from staffel.errors import StorageError
from staffel.run import sharing
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.directory import Run, read_json
from staffel.storage.copier import THREADS, Copier, Report, items_in
from staffel.storage.receipts import BOOKS, Item
from staffel.system import acl, atomic, permissions
from staffel.system.permissions import Readers

_READ = stat.S_IRGRP | stat.S_IROTH
_WRITE = stat.S_IWGRP | stat.S_IWOTH
_SOURCES = ".sources"


class DamagedCheckpointError(StorageError):
    pass


def frozen_files(run: Run) -> list[Item]:
    """Return the files that a resume needs and that never change, such as the submissions."""
    last = run.last_submission()
    # A LoRA run's checkpoints hold only its adapters. The supervisor can read that key only as it is stored.
    base = [run.origin] if last and last.has("spec") and last.read("spec").get("lora", {}).get("rank") else []
    directories = [path for path in (run.submission(1).path.parent, run.own_data, *base) if path.is_dir()]
    return [item for path in directories for item in items_in(path, f"{path.name}/", hidden=False)]


def has_whole_events(run: Run) -> bool:
    """After a purge, the next event starts the journal anew."""
    return any((event["event"], event.get("submission")) == ("submitted", 1) for event in run.events.read())


def protect_archive(run: Run, archive: Run) -> None:
    """Keep an archive from being more open than its run. Only its owner writes to it, also where the run is shared."""
    permissions.make_directory(archive.path)
    found, last = archive.path.stat(), run.last_submission()
    # An archive that Staffel once shared with its run stays open while a colleague's jobs write to it.
    is_lent = found.st_mode & stat.S_IWGRP and last and last.script.exists() and not last.is_ours
    if found.st_uid == os.geteuid() and not is_lent:
        permissions.narrow(archive.path, Readers.of([run.path], archive.path))
        sharing.forbid_writing(archive.path)


def note_sources(prefix: Path, sources: Sequence[Path]) -> None:
    """Record what the token files at `prefix` in submit's temporary directory were made from, for `keep_own_data`."""
    atomic.write_json(prefix.with_name(prefix.name + _SOURCES), list(map(str, sources)))


def keep_own_data(workshop: Path, run: Run) -> None:
    """Copy the token files that `submit` has made into the run, for those who may read what they were made from."""
    for file in sorted(path for path in workshop.iterdir() if path.suffix != _SOURCES):
        note = workshop / (file.name.partition(".")[0] + _SOURCES)
        run.own_data.mkdir(exist_ok=True)
        _join([file], run.own_data / file.name, Readers.of(read_json(note) if note.exists() else [], run.own_data))


def copy_journals(source: Run, target: Run) -> None:
    """Only where the target's are shorter, or lack their beginning. It is a run directory from here on."""
    if not has_whole_events(target) and target.events.path.exists() and has_whole_events(source):
        _join(
            [source.events.path, target.events.path], target.events.path, Readers.of([source.events.path], target.path)
        )
    for ours, theirs in ((source.metrics.path, target.metrics.path), (source.events.path, target.events.path)):
        if ours.exists() and ours.stat().st_size > (theirs.stat().st_size if theirs.exists() else 0):
            _join([ours], theirs, Readers.of([ours], target.path))
    target.create()
    if submission := target.last_submission():
        target.link_to(submission)


def copy_checkpoint(checkpoint: Checkpoint, to: Run, report: Report) -> None:
    """It appears there only once every file has the checksum that it had when it was saved."""
    manifest, incoming = checkpoint.manifest, to.checkpoints / ".incoming"
    draft = incoming / str(manifest.attempt) / checkpoint.path.stem
    if not draft.exists():
        committed.delete([incoming])
    permissions.make_directory(draft, Readers.of([checkpoint.path], draft))
    Copier(draft, [Item.of(str(checkpoint.path / name), name) for name in manifest.files]).run(report)
    with ThreadPoolExecutor(THREADS) as pool:
        faults = pool.map(lambda name: manifest.damage(draft, [name], checksums=True), manifest.files)
        fault = next(filter(None, faults), None)
    if fault:
        committed.delete([incoming])
        raise DamagedCheckpointError(f"{checkpoint.path} is damaged: {fault}.")
    committed.delete([draft / BOOKS])
    manifest.write(draft)
    # The last moment at which whoever follows the copy can call it off.
    report(size := sum(file["bytes"] for file in manifest.files.values()), size)
    committed.install(to, draft)
    committed.delete([incoming])


def link_or_copy(directory: Path, names: Sequence[str], draft: Path, report: Report) -> None:
    """What an interrupted submit has copied stays. A link that it has left may be another model's."""
    draft.mkdir(parents=True, exist_ok=True)
    permissions.narrow(draft, Readers.of([directory], draft))
    for path in draft.glob("*"):
        if path.is_file() and (path.name not in names or path.stat().st_nlink > 1 or not (draft / BOOKS).exists()):
            path.unlink()
    unlinked = [name for name in names if not _link((directory / name).resolve(), draft / name)]
    Copier(draft, [Item.of(str(directory / name), name) for name in unlinked]).run(report)
    committed.delete([draft / BOOKS])


def _link(source: Path, target: Path) -> bool:
    """A link takes no room and no time. It keeps its source's group and rights, so those must be a copy's."""
    new = target.with_name(f".new-{os.urandom(4).hex()}")
    try:
        os.close(permissions.create(new, Readers.of([source], target.parent)))
        if _readers(source) != _readers(new) or source.stat().st_mode & ~new.stat().st_mode & _WRITE:
            return False
        os.link(source, target)
    except OSError:
        return False
    finally:
        new.unlink(missing_ok=True)
    try:
        # A purge goes by timestamps.
        os.utime(target)
    except OSError:
        target.unlink()
    return target.exists()


def _readers(path: Path) -> tuple[int, int, list[acl.Entry]]:
    found = path.stat()
    return found.st_gid, found.st_mode & _READ, acl.read(path, acl.ACCESS)


def _join(parts: list[Path], target: Path, readers: Readers) -> None:
    with atomic.writing(target, readers) as new:
        for part in parts:
            with part.open("rb") as old:
                shutil.copyfileobj(old, new)
