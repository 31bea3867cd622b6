"""Makes task sets: freezes the user's task folder, fetches the datasets, and tries the tasks without a network."""

import dataclasses
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from staffel.errors import InputError
from staffel.run.evaluation.request import Request
from staffel.run.evaluation.task_set import DATASETS, OWN_TASKS, TaskSet
from staffel.spec.schema.keys import PathText
from staffel.spec.schema.launch import LaunchSpec
from staffel.system import permissions
from staffel.system.permissions import Readers
from staffel.workloads.megatron.evaluation.launcher import ask_here

_MOST_FILES, _MOST_BYTES = 20_000, 2 * 10**9
# This process's task sets, so that the runs of a sweep fetch theirs once. They are deleted when it exits.
_FETCHED: dict[str, tuple["tempfile.TemporaryDirectory[str]", TaskSet, object]] = {}


def fetch_task_set(spec: LaunchSpec, request: Request) -> tuple[Path, TaskSet]:
    """Return a temporary directory with the request's tasks, and its receipt. Raise InputError if a job would fail."""
    folder = Path(request.task_dir) if request.task_dir else None
    checksum = folder_checksum(folder) if folder else None
    key = repr((request, checksum, spec.container, spec.job.python, spec.job.setup, spec.env))
    if key not in _FETCHED or _FETCHED[key][2] != _stamps(_FETCHED[key][1]):
        temporary = tempfile.TemporaryDirectory(prefix="staffel-tasks-")
        receipt = _fetch(spec, request, Path(temporary.name), checksum)
        _FETCHED[key] = (temporary, receipt, _stamps(receipt))
    return Path(_FETCHED[key][0].name, "set"), _FETCHED[key][1]


def _fetch(spec: LaunchSpec, request: Request, work_dir: Path, checksum: str | None) -> TaskSet:
    (directory := work_dir / "set").mkdir()
    own, original = directory / OWN_TASKS, request.task_dir
    if original:
        copy_files(Path(original), _own_files(Path(original)), own)
        # Tasks often name their data in the original folder, by its absolute path.
        container = dataclasses.replace(spec.container, binds=[*spec.container.binds, PathText(original)])
        spec = dataclasses.replace(spec, container=container)
    online = dataclasses.replace(request, task_dir=original and str(own), copy_datasets_to=str(directory / DATASETS))
    try:
        answer = ask_here(spec, online, work_dir, is_for_a_job=True)
        sizes = {str(path.relative_to(directory)): path.stat().st_size for path in _files(directory)}
        receipt = TaskSet(request.tasks, answer.versions, answer.outside_paths, checksum, sizes)
        receipt.write(directory)
        if answer.used_network:
            offline = dataclasses.replace(request, task_dir=None, task_set=str(directory))
            ask_here(spec, offline, work_dir, is_for_a_job=True)
    except InputError as error:
        raise InputError(str(error).replace(str(own), original or "")) from None
    return receipt


def _stamps(receipt: TaskSet) -> list[tuple[str, int]]:
    """Return when the data outside the set was last changed."""
    paths = [file for path in map(Path, receipt.outside_paths) for file in (path, *_files(path)) if file.exists()]
    return [(str(path), path.stat().st_mtime_ns) for path in paths]


def _files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())


def _own_files(folder: Path) -> list[str]:
    """Return the names of the files in the user's task folder, without hidden ones and Python's caches."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a directory. Name the folder that holds your tasks' YAML files.")
    names, total_bytes = [], 0
    for count, (directory, children, files) in enumerate(os.walk(folder, followlinks=True)):
        children[:] = [name for name in children if not name.startswith(".") and name != "__pycache__"]
        paths = [path for name in files if not name.startswith(".") and (path := Path(directory, name)).is_file()]
        names += [str(path.relative_to(folder)) for path in paths]
        total_bytes += sum(path.stat().st_size for path in paths)
        if count + len(names) > _MOST_FILES or total_bytes > _MOST_BYTES:
            raise InputError(
                f"{folder} holds over {_MOST_FILES:,} files or {_MOST_BYTES // 10**9} GB, and is copied into the run. "
                "Give the tasks a folder of their own, and name large data by its absolute path."
            )
    return sorted(names)


def folder_checksum(folder: Path) -> str:
    found = hashlib.sha256()
    for name in _own_files(folder):
        found.update(os.fsencode(name) + b"\0" + hashlib.sha256((folder / name).read_bytes()).digest())
    return found.hexdigest()[:12]


def copy_files(source: Path, names: list[str], target: Path) -> None:
    """Copy files without their metadata: purges go by timestamps, and the run sets permissions."""
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def copy_task_set(source: Path, receipt: TaskSet, target: Path, original: str | Path | None) -> None:
    """Copy a task set, so that only those can read it who can read every file of the `original` task folder."""
    files = (
        [Path(original, name) for name in _own_files(Path(original))] if original and Path(original).is_dir() else []
    )
    permissions.make_directory(target, Readers.allowed_by(files, target))
    copy_files(source, list(receipt.file_bytes), target)
    receipt.write(target)
