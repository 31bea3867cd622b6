"""Queues the CPU job that shuffles token files, and waits for it."""

import dataclasses
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from staffel.cluster.scheduler.side_jobs import check_cpu_jobs, live_job, queue_side_jobs
from staffel.data.shuffle.shuffler import Shuffle, result
from staffel.data.tokenfile import TokenFile
from staffel.errors import NoAnswerError, StaffelError
from staffel.run.directory import read_json, write_json
from staffel.spec.schema.trainer import Spec
from staffel.storage import token_header
from staffel.system import permissions
from staffel.system.permissions import Readers

_LONGEST_PAUSE_SECONDS = 30
_JOB_NOTE = "job.json"


def shuffle_on_slurm(shuffle: Shuffle, spec: Spec, note: Callable[[str], None]) -> TokenFile:
    """If an earlier call's job is still in the queue, this waits for that one."""
    output = Path(shuffle.prefix)
    directory = output.with_name(f".{output.name}.jobs")
    check_cpu_jobs(spec, {output.parent, *(Path(source).parent for source in shuffle.sources)})
    if job_id := live_job(directory / _JOB_NOTE):
        note(f"Job {job_id} is still at work on {output}.bin.")
    else:
        note(f"Queued job {_queue(shuffle, spec, directory)} to shuffle the documents.")
    pause_seconds = 0.5
    while True:
        with suppress(NoAnswerError):
            if not live_job(directory / _JOB_NOTE):
                break
        time.sleep(pause_seconds := min(pause_seconds * 1.1, _LONGEST_PAUSE_SECONDS))
    if file := result(shuffle.prefix, shuffle.recipe, overwrite=True):
        shutil.rmtree(directory, ignore_errors=True)
        return file
    failure = directory / "failure.json"
    cause = read_json(failure) if failure.exists() else f"The job has ended without making {output}.bin."
    raise StaffelError(f"{cause}\nRun this again to continue. The job's log is in {directory}.")


def _queue(shuffle: Shuffle, spec: Spec, directory: Path) -> str:
    sources = [source + suffix for source in shuffle.sources for suffix in token_header.SUFFIXES]
    permissions.make_directory(directory.parent)
    permissions.make_directory(directory, Readers.of(sources, directory.parent))
    (directory / "failure.json").unlink(missing_ok=True)
    write_json(directory / "order.json", dataclasses.asdict(shuffle))
    command = [sys.executable, "-u", "-m", "staffel.data.shuffle.shuffler", str(directory / "order.json")]
    job_id = queue_side_jobs(spec, f"shuffle-{Path(shuffle.prefix).name}", directory, [command])
    write_json(directory / _JOB_NOTE, job_id)
    return job_id
