"""Finds the file that makes a run unreadable. It is sought only after a failure, so a sound run pays nothing for it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from staffel.errors import InputError, StaffelError, StorageError
from staffel.run import registry
from staffel.run.directory import Run, Submission, read_json
from staffel.spec.schema import keys
from staffel.spec.schema.trainer import Spec

# A type, a tuple of shapes to choose from, a list with its entries' shape, or a dict of the fields that must be there.
Shape = Any


class _Optional(dict[str, Shape]):
    """Fields that may be absent."""


_NUMBER, _NONE = (int, float), type(None)
_TEXT_OR_NONE, _WHOLE_OR_NONE = (str, _NONE), (int, _NONE)
_OF_JOB, _OF_ATTEMPT = {"submission": int, "job_id": str}, {"submission": int, "attempt": int}
_OF_STEP = _OF_ATTEMPT | {"step": int}
_VERDICT = {"cause": str, "detail": str, "retry": str, "culprits": [str], "ranks": [int], "proven": bool}
# What the commands rely on.
_EVENTS: dict[str, Shape] = {
    **dict.fromkeys(("queued", "job", "left", "handed_over"), _OF_JOB),
    **dict.fromkeys(("resumed", "initialised", "finished", "stopped", "paused"), _OF_STEP),
    "submitted": {"submission": int, "changes": [str], "from_step": _WHOLE_OR_NONE, "user": _TEXT_OR_NONE},
    "inherited": _OF_JOB | {"how": str},
    "process": {"submission": int, "host": str, "pid": int, "started_ticks": int},
    "attempt": _OF_ATTEMPT | {"job_id": _TEXT_OR_NONE},
    "launched": _OF_ATTEMPT | {"nodes": [str]},
    "versions": _OF_ATTEMPT | {"versions": dict},
    "saved": _OF_STEP | {"bytes": _NUMBER, "seconds": _NUMBER},
    "rollback": _OF_STEP | {"to_step": int},
    "setback": _VERDICT | {"submission": int, "job_id": _TEXT_OR_NONE, "attempt": _WHOLE_OR_NONE, "step": int},
    "ended": {"submission": int, "state": str, "cause": _TEXT_OR_NONE, "detail": _TEXT_OR_NONE},
    "warning": {"message": str},
    "excluded": {"hosts": [str], "reason": str},
    "slow": {"hosts": [str], "ranks": [int], "slowdown": _NUMBER},
    "staging": {"side_job_id": str},
    "archived": {"step": int},
    "branched": {"step": int},
    "uploading": {"server": str, "project": str, "entity": _TEXT_OR_NONE, "copy": int, "url": str},
}
_STEP = dict.fromkeys(("loss", "tokens", "time", "step_seconds"), _NUMBER)
_ANY_EVENT = _Optional(submission=int, attempt=_WHOLE_OR_NONE, step=_WHOLE_OR_NONE, blocked_seconds=_NUMBER)
_ANY_STEP = _Optional(dict.fromkeys(("tokens_per_second", "mfu", "validation_loss"), (_NUMBER, _NONE)))
_SPEC_PARTS = dict.fromkeys(("name", "model", "train", "site"), object)
_SHARD = {"file": {"prefix": str}}
_FROZEN: dict[str, Shape] = {
    "origins": {"chosen": [str], "from_site": [str]},
    "data": [{"name": str, "shards": [_SHARD]}],
    "variables": [str],
    "signatures": [dict],
    "source": {"digest": str},
}
_FROZEN_WHERE_THEY_APPLY: dict[str, Shape] = {
    "takeover": {"how": str, "follows": int, "job_id": _TEXT_OR_NONE, "job_submission": int},
    "tokenizer": {"name": str, "fingerprint": str},
    "check": {"nodes": int, "refusal": _TEXT_OR_NONE},
    "staging": {"directory": str, "files": [dict]},
}
_RESTORE = "Put it back from a backup. With checkpoint.archive, `submit RUN` brings back each file that is absent."
_MEND = "Mend or remove that line."


@dataclass(frozen=True)
class Damage:
    path: Path
    fault: str
    way_out: str

    def __str__(self) -> str:
        return f"{self.path} {self.fault}. {self.way_out}"


@contextmanager
def damage_explained(run: Run) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if found := explanation(error, run):
            raise found from None
        raise


def explanation(error: Exception, *runs: Run) -> StorageError | None:
    """None if no damage accounts for the error. One that has a message of its own must name the damaged file."""
    is_bare = not isinstance(error, StaffelError | OSError)
    said = str(error.filename if isinstance(error, OSError) else error)
    with suppress(OSError):
        for damage in (each for run in runs for each in damage_of(run)):
            if is_bare or str(damage.path) in said:
                return StorageError(str(damage))
    return None


def find_run(text: str) -> Run:
    """RUN on the command line. It tells what a purge has left of a run from no run at all."""
    refuse_remains(text)
    return registry.find_run(text)


def refuse_remains(text: str) -> None:
    """Of several runs of one name, the person is asked to choose first."""
    found = registry.runs_called(text)
    runs = [] if len(found) > 1 else found or [Run(Path(text)), *registry.remains(text)]
    if refusal := next(filter(None, map(refusal_of_remains, runs)), None):
        raise refusal


def refusal_of_remains(run: Run) -> InputError | None:
    """For a directory that seems to be no run, or one that was never submitted, though its events know better."""
    if (run.exists() and run.last_submission()) or not run.events.path.is_file():
        return None
    if all(event["event"] != "submitted" for event in run.events.read()):
        return None
    if run.exists():
        return InputError(f"{run.path} has lost submissions/, which holds its spec. {_RESTORE}")
    way_out = "`submit RUN` brings it back from checkpoint.archive. Without one, copy that of another run."
    return InputError(f"{run.path} has lost its run.json, perhaps to a purge. {way_out}")


def damage_of(run: Run) -> Iterator[Damage]:
    yield from _of_file(run.path / "run.json", {"format": int}, "Copy that of another run over it.")
    if last := run.last_submission():
        yield from _of_submission(last)
    if (ranks := run.attempt_path(run.last_attempt()) / "ranks.json").exists():
        yield from _of_file(ranks, [{"rank": int, "host": str}], "Remove it: each attempt writes its own.")
    for path in (path for path in run.trackers.glob("wandb-*.json") if path.is_file()):
        yield from _of_file(path, (dict, list), "Remove it: the server knows how far the upload is.")
    for start, _, event in run.events.located(0):
        if fault := _fault(event, _EVENTS.get(event["event"], dict)) or _fault(event, _ANY_EVENT):
            yield Damage(run.events.path, f"is damaged at byte {start}, in `{event['event']}`: {fault}", _MEND)
    for start, _, line in run.metrics.located(0):
        if fault := _fault(line, _STEP) or _fault(line, _ANY_STEP):
            yield Damage(run.metrics.path, f"is damaged at byte {start}, in step {line['step']}: {fault}", _MEND)
    # These come last, since a purge takes them from runs that work well without.
    for number in range(last.number - 1 if last else 0, 0, -1):
        yield from _of_submission(run.submission(number))


def _of_submission(submission: Submission) -> Iterator[Damage]:
    yield from _of_file(submission.path / "spec.json", _shape_of(Spec), _RESTORE)
    yield from _of_file(submission.path / "spec.json", _SPEC_PARTS, _RESTORE)
    if not submission.script.is_file():
        yield Damage(submission.script, "is missing", _RESTORE)
    for name, shape in (_FROZEN | _FROZEN_WHERE_THEY_APPLY).items():
        if name in _FROZEN or submission.has(name):
            yield from _of_file(submission.path / f"{name}.json", shape, _RESTORE)


def _of_file(path: Path, shape: Shape, way_out: str) -> Iterator[Damage]:
    try:
        if fault := _fault(read_json(path), shape):
            yield Damage(path, f"is damaged: {fault}", way_out)
    except (FileNotFoundError, NotADirectoryError):
        yield Damage(path, "is missing", way_out)
    except (StorageError, RecursionError, IsADirectoryError):
        yield Damage(path, "is damaged: it is not JSON", way_out)


def _shape_of(kind: Any) -> Shape:
    """A stored spec may be older than a key."""
    if keys.is_section(kind):
        return _Optional({name: _shape_of(each) for name, each in keys.keys_of(kind).items()})
    if (options := keys.options(kind)) != (kind,):
        return (*map(_shape_of, options), _NONE)
    if get_origin(kind) is list:
        return [_shape_of(get_args(kind)[0])]
    if get_origin(kind) is Literal:
        return tuple(map(type, get_args(kind)))
    plain = get_origin(kind) or getattr(kind, "__supertype__", kind)
    return {float: _NUMBER, Any: object}.get(plain, plain)


def _fault(value: Any, shape: Shape, place: str = "") -> str | None:
    """How the value differs from the shape."""
    wrong = f"{place or 'it'} has the wrong type"
    if isinstance(shape, tuple):
        return None if any(not _fault(value, each) for each in shape) else wrong
    if isinstance(shape, type):
        return None if isinstance(value, shape) else wrong
    if not isinstance(value, dict if isinstance(shape, dict) else list):
        return wrong
    if isinstance(shape, list):
        return next(filter(None, (_fault(each, shape[0], f"{place}[]") for each in value)), None)
    for name, own in shape.items():
        inner = f"{place}.{name}".lstrip(".")
        if name not in value and not isinstance(shape, _Optional):
            return f"{inner} is missing"
        if name in value and (fault := _fault(value[name], own, inner)):
            return fault
    return None
