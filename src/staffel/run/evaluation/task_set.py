"""Describes a task set: a directory with all that some tasks need, so that a job can run them without a network."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from staffel.errors import StorageError
from staffel.run.directory import Run
from staffel.run.files.json_files import is_plain_name, known_fields, read_json
from staffel.run.identity import digest
from staffel.system.atomic import write_json

OWN_TASKS = "own"  # In a task set, the copy of the user's task folder.
DATASETS = "datasets"  # In a task set, the tasks' part of the cache of Hugging Face's `datasets`.
_RECEIPT = "tasks.json"


@dataclass(frozen=True)
class TaskSet:
    """The receipt of a task set."""

    tasks: list[str]
    versions: dict[str, str]  # Of each of the user's own tasks, a checksum of its definition and its data.
    outside_paths: list[str]  # The data that own tasks name by an absolute path, and that is read in its place.
    folder_checksum: str | None  # Of the user's task folder.
    file_bytes: dict[str, int]  # The size of each file in the set.

    @property
    def name(self) -> str:
        return f"tasks-{digest(repr(self))}"

    def write(self, directory: Path) -> None:
        write_json(directory / _RECEIPT, dataclasses.asdict(self))

    @classmethod
    def read(cls, directory: Path) -> "TaskSet | None":
        """Return the receipt in this directory, or None if it or any of the set's files is lost, as after a purge."""
        try:
            found = cls(**known_fields(cls, read_json(directory / _RECEIPT, cls)))
            is_whole = all((directory / name).stat().st_size == size for name, size in found.file_bytes.items())
        except (FileNotFoundError, NotADirectoryError, StorageError):
            return None
        return found if is_whole else None


@dataclass(frozen=True)
class EvaluationPlan:
    """What `submit` has worked out for a run's evaluations. It is the submission's evaluation.json."""

    task_set: str  # The name of its directory.
    chat_template: bool
    gpus: int

    def task_set_path(self, run: Run) -> Path:
        if not is_plain_name(self.task_set):
            raise StorageError(f"An evaluation.json in {run.path} is damaged: task_set is not a directory's name.")
        return evaluation_directory(run) / self.task_set


def evaluation_directory(run: Run) -> Path:
    """Return the directory of the run's task sets, and of the temporary files of evaluations."""
    return run.path / "evaluation"
