"""Side jobs, which tokenise, shuffle, stage or export without GPUs. The supervisor queues them too."""

import math
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staffel.cluster.scheduler import slurm
from staffel.cluster.scheduler.inherited_variables import without_job_variables
from staffel.errors import InputError
from staffel.run.directory import read_json
from staffel.spec.notation import parse_seconds
from staffel.spec.schema.launch import LaunchSpec

LOWEST_PRIORITY = 19
_LONGEST_MINUTES = 365 * 24 * 60
# A site's JobRequeue=0 would refuse the requeue.
_RESUMABLE_OPTIONS = {"requeue": True, "signal": "USR2@90", "open-mode": "append"}
_RESUMABLE_SCRIPT = """\
work() {
  # USR2 warns of the time limit. The job is then queued again, up to 20 times, and the command goes on where it was.
  job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
  trap '((${SLURM_RESTART_COUNT:-0} >= 20)) || scontrol requeue "$job"' USR2
  for _ in 1 2 3; do
    (trap "" USR2 && exec "$@") &
    wait $!
    status=$?
    # Only a SIGKILL is worth another try, such as one for memory. TERM is Slurm's own end of the job.
    ((status == 137)) || break
  done
  exit "$status"
}
# srun 22.05 does not inherit --cpus-per-task.
exec srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --export=ALL \\
  bash -c "$(declare -f work)"'; work "$@"' work "${command[@]}"
"""


@dataclass(frozen=True)
class SideJob:
    name: str  # What squeue shows.
    commands: Sequence[Sequence[str]]  # Several make a job array.
    stem: Path  # The script is STEM.sbatch, and the log STEM-JOB.log.
    is_resumable: bool = True  # Whether a command is run again after a kill or a time limit.
    directory: Path | None = None  # Where it runs. None is the current directory.


@dataclass(frozen=True)
class StartedSideJob:
    job_id: str | None  # Slurm's id of the job or the array.
    processes: Sequence["subprocess.Popen[bytes]"] = ()  # Without Slurm, one for each command.


def has_cpu_jobs(spec: LaunchSpec) -> bool:
    """Return whether the site has nodes for side jobs. In a partition of GPU nodes, one would hold GPUs idle."""
    return spec.on_slurm and bool(spec.site.cpu_jobs.partition or not spec.on_gpus)


def check_cpu_jobs(spec: LaunchSpec, directories: Iterable[Path]) -> None:
    """Refuse a command's `--slurm` if the site has no CPU jobs that could work in these directories."""
    if not spec.on_slurm:
        raise InputError(f"--slurm needs a cluster, and the site is {spec.site.name}. Leave it out, or name a --site.")
    if not has_cpu_jobs(spec):
        raise InputError(f"{spec.site.name}'s usual partition has GPUs, which would idle. Name one with --partition.")
    if spec.site.needs_account and not spec.job.account:
        raise InputError(f"{spec.site.name} needs an account. Name it with --account.")
    for directory in directories:
        if spec.site.is_login_only(directory):
            raise InputError(f"The compute nodes do not see {directory}. `staffel stage` copies it elsewhere.")


def sbatch_options(spec: LaunchSpec, own: Mapping[str, Any] = {}) -> list[str]:
    """Return a side job's options. Those in `site.cpu_jobs.sbatch` beat Staffel's, and the job's `own`."""
    jobs = spec.site.cpu_jobs
    options = {
        "account": spec.job.account,
        "partition": jobs.partition or spec.job.partition,
        "time": jobs.time,
        "cpus-per-task": jobs.cores,
        "ntasks-per-node": 1,
        "nodes": 1,
        # Without a partition for side jobs, it runs in the run's partition, which may insist on a GPU.
        "gres": None if has_cpu_jobs(spec) else "gpu:1",
        "export": "ALL",
        **own,
    }
    options |= {name.lstrip("-").replace("_", "-"): slurm.option_value(value) for name, value in jobs.sbatch.items()}
    try:
        options["time"] = math.ceil(min(parse_seconds(str(options["time"])) / 60, _LONGEST_MINUTES))
    except ValueError as error:
        raise InputError(f"site.cpu_jobs.sbatch.time {error}.") from None
    return [
        slurm.option_word(name, value) for name, value in options.items() if value is not None and value is not False
    ]


def queue(spec: LaunchSpec, job: SideJob) -> str:
    """Queue a side job with sbatch, and return its id."""
    if flaw := re.search(r"[\\\r\n]", str(job.stem)):
        raise InputError(f"Slurm cannot keep logs in {job.stem.parent}, for the {flaw[0]!r}. Choose another place.")
    job.stem.parent.mkdir(parents=True, exist_ok=True)
    script = Path(f"{job.stem}.sbatch")
    script.write_bytes(os.fsencode(_script(job)))
    is_array = len(job.commands) > 1
    log = f"{str(job.stem).replace('%', '%%')}-{'%A_%a' if is_array else '%j'}.log"
    options = {
        "job-name": job.name,
        "chdir": job.directory,
        "output": log,
        "array": f"0-{len(job.commands) - 1}" if is_array else None,
        **(_RESUMABLE_OPTIONS if job.is_resumable else {}),
    }
    # A job's own TMPDIR goes when that job does.
    dropped = "TMPDIR" if "SLURM_JOB_ID" in os.environ else None
    environment = {name: value for name, value in os.environ.items() if name != dropped}
    return slurm.queue(script, sbatch_options(spec, options), environment)


def start_here(job: SideJob) -> list["subprocess.Popen[bytes]"]:
    """Start a side job's commands on this machine, at the lowest priority."""
    job.stem.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{job.stem}.log").open("ab") as log:
        return [
            subprocess.Popen(
                ["nice", "-n", str(LOWEST_PRIORITY), *command],
                env=without_job_variables(os.environ, for_slurm=False),
                cwd=job.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for command in job.commands
        ]


def queue_side_jobs(spec: LaunchSpec, name: str, folder: Path, commands: Sequence[list[str]]) -> str:
    """Queue resumable commands, and return the id of the job or the array. `folder` gets their logs."""
    return queue(spec, SideJob(name, commands, folder / f"side-{os.urandom(3).hex()}"))


def live_job(note: Path) -> str | None:
    """Return the id that an earlier command wrote into `note`, if that job is still in the queue."""
    job_id = read_json(note) if note.exists() else None
    return job_id if job_id and slurm.is_in_queue(job_id, note.stat().st_uid) else None


def _script(job: SideJob) -> str:
    cases = [f"  {index}) command=({shlex.join(words)}) ;;" for index, words in enumerate(job.commands)]
    choice = "\n".join(["case ${SLURM_ARRAY_TASK_ID:-0} in", *cases, "esac"])
    return f"#!/bin/bash\n{choice}\n" + (_RESUMABLE_SCRIPT if job.is_resumable else 'exec "${command[@]}"\n')
