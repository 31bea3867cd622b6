"""Jobs without GPUs, through submitit. Each runs one command that can go on from where it was."""

import math
import os
import re
import signal
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.cluster.scheduler import slurm
from staffel.cluster.scheduler.inherited_variables import scrubbed
from staffel.errors import InputError, StaffelError
from staffel.run.directory import read_json
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.trainer import Spec

_TRIES = 3
_MOST_TIME_LIMITS = 20
_LONGEST_MINUTES = 365 * 24 * 60


def has_cpu_jobs(spec: Spec) -> bool:
    """A side job in a partition of GPU nodes would hold their GPUs idle."""
    return spec.on_slurm and bool(spec.site.cpu_jobs.partition or not spec.on_gpus)


def check_cpu_jobs(spec: Spec, directories: Iterable[Path]) -> None:
    """Refuse a command's `--slurm` if the site has no CPU jobs that could work in these directories."""
    if not spec.on_slurm:
        raise InputError(f"--slurm needs a cluster, and the site is {spec.site.name}. Leave it out, or name a --site.")
    if not has_cpu_jobs(spec):
        raise InputError(f"{spec.site.name}'s usual partition has GPUs, which would idle. Name one with --partition.")
    if spec.site.needs_account and not spec.job.account:
        raise InputError(f"{spec.site.name} needs an account. Name it with --account.")
    for directory in directories:
        if spec.site.hides(directory):
            raise InputError(f"The compute nodes do not see {directory}. `staffel stage` copies it elsewhere.")


def _resources(spec: Spec, **more: Any) -> dict[str, Any]:
    """By sbatch's names. Without a partition for such jobs, it is one node of the run's, which may insist on a GPU."""
    jobs = spec.site.cpu_jobs
    options = {
        "account": spec.job.account,
        "partition": jobs.partition or spec.job.partition,
        "time": jobs.time,
        "cpus-per-task": jobs.cores,
        "ntasks-per-node": 1,
        "gres": None if has_cpu_jobs(spec) else "gpu:1",
        "export": "ALL",
        **more,
    }
    options |= {name.lstrip("-").replace("_", "-"): slurm.option_value(value) for name, value in jobs.sbatch.items()}
    try:
        options["time"] = math.ceil(min(parse_seconds(str(options["time"])) / 60, _LONGEST_MINUTES))
    except ValueError as error:
        raise InputError(f"site.cpu_jobs.sbatch.time {error}.") from None
    return {name: value for name, value in options.items() if value is not None and value is not False}


def sbatch_options(spec: Spec) -> list[str]:
    """For a side job that is queued without submitit."""
    return [slurm.option_word(name, value) for name, value in _resources(spec, nodes=1).items()]


@dataclass(frozen=True)
class _Task:
    command: list[str]

    def __call__(self) -> None:
        for _ in range(_TRIES):
            # submitit's warning of the time limit is for this process alone.
            status = subprocess.call(self.command, preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN))
            # Only a kill is worth another try, such as one for memory. TERM is Slurm's own end of the job.
            if status != -signal.SIGKILL:
                break
        if status:
            raise StaffelError(f"The command ended with status {status}.")

    def checkpoint(self) -> Any:
        """With this, submitit queues the job again at its time limit."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def queue_side_jobs(spec: Spec, name: str, folder: Path, commands: Sequence[list[str]]) -> str:
    """The id of the job, or of the array if there are several commands. `folder` gets their logs."""
    import submitit

    if flaw := re.search(r"[%\\\r\n]", str(folder)):
        raise InputError(f"submitit cannot keep its logs in {folder}, for the {flaw[0]!r}. Choose another place.")
    # At the time limit submitit calls `scontrol requeue`, which a site's JobRequeue=0 would refuse.
    resources = _resources(spec, requeue=True)
    try:
        executor = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_TIME_LIMITS)
    except RuntimeError:
        raise InputError("There is no Slurm on this machine.") from None
    executor.update_parameters(
        job_name=name,
        time=resources.pop("time"),
        array_parallelism=len(commands),
        stderr_to_stdout=True,
        # submitit's own is refused where a site checks them.
        wckey=None,
        additional_parameters=resources,
        # srun 22.05 does not inherit --cpus-per-task.
        srun_args=[f"--cpus-per-task={resources.get('cpus-per-task', 1)}", "--export=ALL"],
    )
    try:
        with _scrubbed_environment():
            queued = executor.submit_array([_Task(command) for command in commands])
    except submitit.core.utils.FailedJobError as error:
        raise slurm.failure(str(error)) from None
    return str(queued[0].job_id).partition("_")[0]


def live_job(note: Path) -> str | None:
    """Return the id that an earlier command wrote into `note`, if that job is still in the queue."""
    job_id = read_json(note) if note.exists() else None
    return job_id if job_id and slurm.is_in_queue(job_id, note.stat().st_uid) else None


@contextmanager
def _scrubbed_environment() -> Iterator[None]:
    """submitit gives sbatch our own."""
    leaks = {name: os.environ.pop(name) for name in os.environ.keys() - scrubbed(os.environ, for_slurm=True).keys()}
    try:
        yield
    finally:
        os.environ.update(leaks)
