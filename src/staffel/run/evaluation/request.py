"""Passes a request to `staffel.convert.harness`, which runs in the ranks' Python, and takes its answer."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from staffel.errors import InputError, StaffelError
from staffel.run.files.json_files import read_json
from staffel.system.atomic import write_json

PROGRAM = "staffel.convert.harness"  # Its only argument is a work directory, which holds the request.
_REQUEST, _ANSWER = "request.json", "answer.json"


@dataclass(frozen=True)
class Request:
    """Asks to score a run's weights. Without `steps`, it asks only to load and check the tasks."""

    tasks: list[str]
    fewshot: int | None = None
    context_tokens: int | None = None  # The model's context length, where it is known before the export.
    task_set: str | None = None  # With a task set, nothing is fetched.
    task_dir: str | None = None  # The user's own tasks, if there is no task set.
    copy_datasets_to: str | None = None
    run_dir: str | None = None
    steps: list[int] = field(default_factory=list)  # Several steps are averaged.
    tokenizer_dir: str | None = None  # None takes the run's own copy.
    limit: int | None = None
    batch_size: int | None = None
    chat_template: bool = False
    gpus: int | None = None  # None takes one if there is one.

    def write(self, work_dir: Path) -> None:
        (work_dir / _ANSWER).unlink(missing_ok=True)
        write_json(work_dir / _REQUEST, dataclasses.asdict(self))

    @classmethod
    def read(cls, work_dir: Path) -> "Request":
        return cls(**read_json(work_dir / _REQUEST, cls))


@dataclass(frozen=True)
class Answer:
    error: str | None = None
    is_refusal: bool = False  # Whether the error is a fault of the input.
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)  # As in `TaskSet`.
    outside_paths: list[str] = field(default_factory=list)
    used_network: bool = False  # Whether any task's data may have come from another machine.
    scores: list[dict[str, Any]] = field(default_factory=list)
    lm_eval_arguments: list[str] = field(default_factory=list)  # With these, `lm_eval` gives the same scores.

    def write(self, work_dir: Path) -> None:
        write_json(work_dir / _ANSWER, dataclasses.asdict(self))

    @classmethod
    def read(cls, work_dir: Path, if_missing: str) -> "Answer":
        """Return the answer, or raise its error. `if_missing` is the error of a program that has left no answer."""
        # The directory is listed, since a network file system remembers that a name was missing.
        if work_dir / _ANSWER not in work_dir.iterdir():
            raise StaffelError(if_missing)
        answer = cls(**read_json(work_dir / _ANSWER, cls))
        if answer.error:
            raise (InputError if answer.is_refusal else StaffelError)(answer.error)
        return answer
