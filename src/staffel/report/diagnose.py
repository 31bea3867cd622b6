"""Finds why a run failed, or why any trainer's job failed from its logs."""

import dataclasses
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from staffel.bundled import CONFIGS
from staffel.errors import InputError, StorageError
from staffel.report.submission_status import query_status
from staffel.run import events
from staffel.run.directory import Run
from staffel.run.files.json_files import read_json
from staffel.spec.loading.yaml_documents import FAST_YAML_LOADER
from staffel.supervise.diagnosis.logs.judge import Log, judge_logs
from staffel.supervise.diagnosis.logs.signatures import Signatures
from staffel.supervise.diagnosis.verdict import Verdict
from staffel.system.reuse import reusable

_LINE_END_CHARACTERS = 1 << 20
# Where a node died before its writes arrived, a log holds a run of zeros in place of a line's end.
_HOLE = re.compile("\0{2,}")


@reusable
def bundled_signatures() -> list[dict[str, Any]]:
    return yaml.load((CONFIGS / "log_signatures.yaml").read_bytes(), FAST_YAML_LOADER)


def diagnose_run(run: Run) -> Verdict | None:
    """Return the supervisor's last verdict. If the job ended before it had one, judge by Slurm and by the logs."""
    submission = run.require_submission()
    status, state = query_status(submission), submission.state()
    failure = state.last(events.Failure)
    if status.cause is None:
        return Verdict.from_event(failure) if failure else None
    if failure and status.detail and failure.detail in status.detail and failure.cause == status.cause:
        has_given_up = status.state == "failed" and not state.of_job(status.job_id).has(events.HandedOver)
        return dataclasses.replace(
            Verdict.from_event(failure), detail=status.detail, retry="no" if has_given_up else "yes"
        )
    cause: Any = status.cause
    from_slurm = Verdict(cause, status.detail or "", "no" if cause in ("cancelled", "config", "storage") else "yes")
    if cause not in ("unknown", "hardware"):
        return from_slurm
    start = state.last(events.AttemptStarted)
    paths = [submission.job_log(status.job_id), *(run.attempt_path(start.attempt).glob("*.log") if start else ())]
    return diagnose_logs([path for path in paths if path.exists()]) or from_slurm


def diagnose_logs(paths: Sequence[Path]) -> Verdict | None:
    """Return the verdict on these logs, which must be from one attempt. A directory stands for the files in it."""
    if device := next((path for path in paths if path.is_char_device() or path.is_block_device()), None):
        raise InputError(f"{device} is a device. Name a log, or pipe one in.")
    files: list[Path] = []
    for path in paths:
        files += filter(Path.is_file, sorted(path.iterdir())) if path.is_dir() else [path]
    return judge_logs(list(map(_log, files)), Signatures(bundled_signatures()))


def _log(path: Path) -> Log:
    if not (match := re.fullmatch(r"rank-(\d+)\.log", path.name)):
        return Log(_lines(path))
    rank, host = int(match[1]), None
    # Without ranks.json the host is unknown, but the logs still tell the cause.
    with suppress(OSError, StorageError, KeyError, TypeError):
        ranks = read_json(path.with_name("ranks.json"))
        host = next((str(entry["host"]) for entry in ranks if entry["rank"] == rank), None)
    return Log(_lines(path), host, rank)


def _lines(path: Path) -> Iterator[str]:
    """Yield a log's lines, as far as it can be read. Of a very long line, yield only the start and the end."""
    with path.open("rb") as file, suppress(EOFError, gzip.BadGzipFile, zlib.error):
        content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        text = io.TextIOWrapper(content, "utf-8-sig", errors="ignore")
        while piece := text.readline(_LINE_END_CHARACTERS):
            yield from _HOLE.split(piece.rstrip("\n"))
            end = ""
            while not piece.endswith("\n") and (piece := text.readline(_LINE_END_CHARACTERS)):
                end = (end + piece)[-_LINE_END_CHARACTERS:]
            yield from filter(None, _HOLE.split(end.rstrip("\n")))
