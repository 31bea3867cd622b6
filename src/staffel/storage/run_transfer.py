"""Copies files into a run or an archive: frozen files, journals, checkpoints, token files and a model's files."""

import os
import shutil
import stat
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from staffel.errors import InputError, StorageError
from staffel.run import sharing
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.committed import Checkpoint
from staffel.run.checkpoints.manifest import Manifest
from staffel.run.directory import Run
from staffel.run.events import Submitted
from staffel.run.files.json_files import read_json
from staffel.run.scores import scores_path
from staffel.storage.copier import DEFAULT_THREADS, Copier, ProgressCallback, list_source_files
from staffel.storage.receipts import STATE_DIRECTORY, SourceFile
from staffel.system import acl, atomic, permissions
from staffel.system.permissions import Readers
from staffel.system.reuse import first_given, try_link
from staffel.system.walk import remove_trees

_READ = stat.S_IRGRP | stat.S_IROTH
_WRITE = stat.S_IWGRP | stat.S_IWOTH
_SOURCES = ".sources"


class DamagedCheckpointError(StorageError):
    """A checkpoint's copy does not match the checksums in its manifest."""


def frozen_files(run: Run) -> list[SourceFile]:
    """Return the files that a resume needs and that never change, such as the submissions."""
    last = run.last_submission()
    # A LoRA run's checkpoints hold only adapters. The supervisor lacks the trainer's schema, so this reads raw JSON.
    base = [run.init_from_dir] if last and last.has("spec") and last.read("spec").get("lora", {}).get("rank") else []
    directories = [path for path in (run.submission(1).path.parent, run.data_dir, *base) if path.is_dir()]
    return [item for path in directories for item in list_source_files(path, f"{path.name}/", hidden=False)]


def has_whole_events(run: Run) -> bool:
    """Return whether the run's events go back to its first submit. After a purge, the journal starts anew."""
    return any(event.submission == 1 for event in run.state().all(Submitted))


def protect_archive(run: Run, archive: Run) -> None:
    """Restrict the archive to the run's readers. Only its owner may write to it, even if the run is shared."""
    permissions.make_directory(archive.path)
    found, last = archive.path.stat(), run.last_submission()
    # An archive that Staffel once shared with its run stays open while a colleague's jobs write to it.
    is_in_shared_use = found.st_mode & stat.S_IWGRP and last and last.script.exists() and not last.is_ours
    if found.st_uid == os.geteuid() and not is_in_shared_use:
        permissions.restrict(archive.path, Readers.allowed_by([run.path], archive.path))
        sharing.forbid_writing(archive.path)


def record_sources(prefix: Path, sources: Sequence[Path]) -> None:
    """Record what token files in submit's temporary directory were made from, for `copy_generated_data`."""
    atomic.write_json(prefix.with_name(prefix.name + _SOURCES), list(map(str, sources)))


def copy_generated_data(directory: Path, run: Run) -> None:
    """Copy the token files that `submit` has made into the run. Only their sources' readers may read the copies."""
    for file in sorted(path for path in directory.iterdir() if path.suffix != _SOURCES):
        note = directory / (file.name.partition(".")[0] + _SOURCES)
        run.data_dir.mkdir(exist_ok=True)
        copy = run.data_dir / file.name
        readers = Readers.allowed_by(read_json(note) if note.exists() else [], run.data_dir)
        # The runs of a sweep share one copy, if the same people may read and write them.
        first = first_given((file, readers, run.data_dir.stat().st_mode), copy)
        if first == copy or not try_link(first, copy):
            _concatenate([file], copy, readers)


def copy_journals(source: Run, target: Run) -> None:
    """Copy the events, metrics and scores if the target's are shorter or lack their start, and complete the target."""
    source_events, target_events = source.events.path, target.events.path
    if not has_whole_events(target) and target_events.exists() and has_whole_events(source):
        _concatenate([source_events, target_events], target_events, Readers.allowed_by([source_events], target.path))
    _merge_lines(scores_path(source), scores_path(target))
    for journal, copy in ((source.metrics.path, target.metrics.path), (source_events, target_events)):
        if journal.exists() and journal.stat().st_size > (copy.stat().st_size if copy.exists() else 0):
            _concatenate([journal], copy, Readers.allowed_by([journal], target.path))
    target.create()
    if submission := target.last_submission():
        target.link_to(submission)


def _merge_lines(source: Path, target: Path) -> None:
    """Give the target the whole lines of both files, the newer file's last. Either may have been edited or purged."""
    if not source.exists():
        return
    paths = sorted(filter(Path.exists, (source, target)), key=lambda path: path.stat().st_mtime_ns)
    lines = {path: path.read_bytes().split(b"\n")[:-1] for path in paths}
    newer = set(lines[paths[-1]])
    merged = [*(line for line in lines[paths[0]] if line not in newer), *lines[paths[-1]]]
    if merged != lines.get(target):
        with atomic.writing(target, Readers.allowed_by([source], target.parent)) as file:
            file.writelines(line + b"\n" for line in merged)


def copy_checkpoint(checkpoint: Checkpoint, to: Run, report: ProgressCallback) -> None:
    """Copy a checkpoint into a run. It appears there only once every file has the checksum that it was saved with."""
    manifest, incoming = checkpoint.manifest, to.checkpoints / ".incoming"
    draft = incoming / str(manifest.attempt) / checkpoint.path.stem
    if not draft.exists():
        remove_trees([incoming])
    permissions.make_directory(draft, Readers.allowed_by([checkpoint.path], draft))
    Copier(draft, [SourceFile.from_path(str(checkpoint.path / name), name) for name in manifest.files]).run(report)
    with ThreadPoolExecutor(DEFAULT_THREADS) as pool:
        faults = pool.map(lambda name: manifest.damage(draft, [name], checksums=True), manifest.files)
        fault = next(filter(None, faults), None)
    if fault:
        remove_trees([incoming])
        raise DamagedCheckpointError(f"{checkpoint.path} is damaged: {fault}.")
    remove_trees([draft / STATE_DIRECTORY])
    manifest.write(draft)
    # This is the callback's last chance to cancel the copy, by raising.
    report(size := sum(file["bytes"] for file in manifest.files.values()), size)
    committed.install(to, draft)
    remove_trees([incoming])


def link_checkpoint(source: Path, manifest: Manifest, draft: Path, report: ProgressCallback) -> None:
    """Fill `draft` with the files that `manifest` lists, from another run's checkpoint, which must stay the same."""
    if not source.is_dir():
        raise InputError(f"{source} has gone since this submit looked at it. Nothing was changed. Submit again.")
    link_or_copy(source, list(manifest.files), draft, report)
    # Compare the manifests too: after --from-step, or in another run at that path, names and sizes would still match.
    current = Manifest.read(source)
    is_same = current is not None and manifest.files.items() <= current.files.items()
    fault = manifest.damage(draft, manifest.files, checksums=False) if is_same else "it is another checkpoint"
    if fault:
        remove_trees([draft])
        raise StorageError(f"{source} has changed while it was taken over ({fault}). Submit again.")


def link_or_copy(directory: Path, names: Sequence[str], draft: Path, report: ProgressCallback) -> None:
    """Fill `draft` with hard links to the named files, or with copies of those that cannot be linked."""
    draft.mkdir(parents=True, exist_ok=True)
    permissions.restrict(draft, Readers.allowed_by([directory], draft))
    # Keep the copies that an interrupted submit has made, but delete its links, which may be to another model.
    for path in draft.glob("*"):
        if path.is_file() and (
            path.name not in names or path.stat().st_nlink > 1 or not (draft / STATE_DIRECTORY).exists()
        ):
            path.unlink()
    unlinked = [name for name in names if not _try_link((directory / name).resolve(), draft / name)]
    Copier(draft, [SourceFile.from_path(str(directory / name), name) for name in unlinked]).run(report)
    remove_trees([draft / STATE_DIRECTORY])


def _try_link(source: Path, target: Path) -> bool:
    """Try to make a hard link. A link keeps its source's group and permissions, so those must equal a copy's."""
    new = target.with_name(f".new-{os.urandom(4).hex()}")
    try:
        os.close(permissions.create(new, Readers.allowed_by([source], target.parent)))
        if _read_permissions(source) != _read_permissions(new) or source.stat().st_mode & ~new.stat().st_mode & _WRITE:
            return False
        os.link(source, target)
    except OSError:
        return False
    finally:
        new.unlink(missing_ok=True)
    try:
        # A purge of scratch goes by timestamps, so the link must look new.
        os.utime(target)
    except OSError:
        target.unlink()
    return target.exists()


def _read_permissions(path: Path) -> tuple[int, int, list[acl.Entry]]:
    found = path.stat()
    return found.st_gid, found.st_mode & _READ, acl.read(path, acl.ACCESS)


def _concatenate(parts: list[Path], target: Path, readers: Readers) -> None:
    with atomic.writing(target, readers) as new:
        for part in parts:
            with part.open("rb") as old:
                shutil.copyfileobj(old, new)
