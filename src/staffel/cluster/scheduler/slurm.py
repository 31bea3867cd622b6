"""Runs Slurm's commands. A controller that does not answer raises NoAnswerError, which never counts as a refusal."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from staffel.cluster.scheduler.inherited_variables import without_job_variables
from staffel.errors import InputError, NoAnswerError, StaffelError
from staffel.spec.notation import expand_hosts, parse_seconds

Result = TypeVar("Result")
_TIMEOUT_SECONDS = 90
_NO_ANSWER = re.compile(
    r"timed out|unable to contact|zero bytes|connection (refused|reset)|temporarily un", re.IGNORECASE
)
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
# The time is in the daemon's SLURM_TIME_FORMAT, which may hold spaces. From 25.05 on, scancel adds "DUE to SIGNAL".
_END_IN_LOG = re.compile(r"\*{3} JOB \d+ ON \S{1,255} CANCELLED AT .{1,99}?(?: DUE TO ([A-Z ]+)[^*]{0,99})? \*{3}")
_LOG_REASONS = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL"}
# ParaStation's psslurm, which JSC runs in place of slurmd, has its own lines, and writes none for a scancel.
_PSSLURM_NODE_FAILURE = re.compile(r"job \d+ terminated due to failure of node ([\w.-]{0,254}\w)")
_PSSLURM_ENDS = {
    "TIMEOUT": re.compile(r"\*{3} job \d+ CANCELLED DUE TO TIME LIMIT \*{3}"),
    "PREEMPTED": re.compile(r"\*{3} PREEMPTION for job \d+ \*{3}"),
    "NODE_FAIL": _PSSLURM_NODE_FAILURE,
}
# From 23.11 on, srun takes the job's --cpus-per-task from these, and would confine an agent to one rank's share. In
# such an overlapping step, releases before 26.05.3 can also hide a GPU, and the node would fail its check.
_CORES_A_TASK = ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK")
# A scancel and a preemption are the only ends of a running job for which the controller sets no reason.
_STATE_BY_REASON = {"None": "CANCELLED", "TimeLimit": "TIMEOUT", "NodeDown": "NODE_FAIL"}


@dataclass(frozen=True)
class Job:
    """A job as squeue lists it."""

    id: str
    state: str
    reason: str
    start_time: float | None = None  # When it started, or when Slurm expects it to.
    script: str = ""

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def is_live(self) -> bool:
        return not self.has_ended and self.state != "COMPLETING"


class AnswerCache:
    """Caches Slurm's answers for a command that looks at many runs. A command that changes runs must not use it."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, ...], str | StaffelError] = {}
        self._unanswered: dict[str, NoAnswerError] = {}
        self.results: dict[Hashable, Any] = {}  # Of `once_for_these_answers`.

    @contextmanager
    def reused(self) -> Iterator[None]:
        """Answer this thread's queries from the cache. A program that gave no answer once is not asked again."""
        token = _ANSWERS.set(self)
        try:
            yield
        finally:
            _ANSWERS.reset(token)

    def answer(self, *command: str) -> str:
        if command not in self._answers:
            try:
                self._answers[command] = self._unanswered.get(command[0]) or _ask(list(command)).stdout
            except StaffelError as error:
                self._answers[command] = error
                if isinstance(error, NoAnswerError):
                    self._unanswered[command[0]] = error
        if isinstance(answer := self._answers[command], StaffelError):
            raise answer
        return answer


_ANSWERS: ContextVar[AnswerCache | None] = ContextVar("answers", default=None)


def once_for_these_answers(function: Callable[..., Result], *arguments: Hashable) -> Result:
    """Call the function, or return its earlier result if Slurm's answers are being reused."""
    results, key = (_ANSWERS.get() or AnswerCache()).results, (function, *arguments)
    if key not in results:
        results[key] = function(*arguments)
    return results[key]


def test_only(script: str, options: Sequence[str] = ()) -> str | None:
    """Ask whether Slurm would take the script. Return when it expects the job to start."""
    answer = _ask(["sbatch", "--test-only", *options], script)
    return match[1] if (match := re.search(r"to start at (\S+)", answer.stderr)) else None


def queue(script: Path, options: Sequence[str], environment: Mapping[str, str], own: Mapping[str, str] = {}) -> str:
    """Run sbatch and return the job id. The job gets `own`, and `environment` without job variables."""
    command = ["sbatch", "--parsable", *options, str(script)]
    answer = _ask(command, environment={**without_job_variables(environment, for_slurm=True), **own})
    if not (match := re.search(r"^(\d+)(;\S+)?$", answer.stdout, re.MULTILINE)):
        raise NoAnswerError(f"sbatch gave no job id: {answer.stdout.strip()} {answer.stderr.strip()}")
    return match[1]


def run(arguments: Sequence[str], text: str) -> str:
    """Run srun, however long the queue takes, and return its output. Its errors go to our standard error."""
    environment = without_job_variables(os.environ, for_slurm=True)
    return subprocess.run(["srun", *arguments], input=text, env=environment, stdout=subprocess.PIPE, text=True).stdout


def start_on_each_node(
    name: str, program: Sequence[str], nodes: Sequence[str], log: Path, variables: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
    """Start a step with one task on each of `nodes`, beside the ranks. The step goes on if a task dies."""
    options = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    options += ["--ntasks-per-node=1", "--overlap", "--cpu-bind=none", f"--job-name={name}", "--export=ALL"]
    options += ["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--label", "--open-mode=append"]
    environment = {key: value for key, value in os.environ.items() if key not in _CORES_A_TASK} | dict(variables)
    with log.open("ab") as file:
        command = ["srun", *options, f"--output={log_pattern(log)}", *program]
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)


def jobs_with_script(script: Path, owner: int) -> list[Job]:
    """Return the jobs of `script` that Slurm still knows, oldest first. This finds jobs with unrecorded ids too."""
    return list(once_for_these_answers(_jobs_by_script, owner).get(os.path.realpath(script), ()))


def jobs_under(directory: Path, owner: int) -> list[Job]:
    """Return the jobs that Slurm still knows whose scripts were below `directory` when they were queued."""
    return [job for job in _jobs(owner) if Path(job.script).is_relative_to(directory)]


def waiting_for(job_id: str, owner: int) -> list[str]:
    """Return the ids of the jobs that depend on `job_id`."""
    rows = (line.partition("|") for line in _squeue("-a", "-o", "%i|%E", f"--user={owner}").splitlines())
    return [other for other, _, dependency in rows if job_id in re.findall(r"\d+", dependency)]


def is_in_queue(job_id: str, owner: int) -> bool:
    """Return whether the job, or any task of the array, waits or runs."""
    return job_id in _squeue("-a", "-o", "%F", f"--user={owner}").split()


def seconds_left(job_id: str) -> float | None:
    answer = _squeue("-o", "%L", f"--jobs={job_id}").strip()
    try:
        # `parse_seconds` would read "0:00" as a time limit, where it means unlimited.
        return 0.0 if answer == "0:00" else parse_seconds(answer)
    except ValueError:
        return None


def ending_state(job_id: str) -> str | None:
    """Return the state in which Slurm is ending a job whose script still runs, or None if Slurm is not ending it.

    squeue shows only COMPLETING until the script has ended, so the state is inferred from the job's other fields.
    The result is COMPLETING if those fields do not tell.
    """
    row = _squeue("-t", "all", "-O", "State:|,PreemptTime:|,Reason:|", f"--jobs={job_id}")
    if len(fields := [field.strip() for field in row.split("|")]) < 3:
        raise NoAnswerError(f"squeue does not list job {job_id}.")
    state, preempt_time, reason = fields[:3]
    if state != "COMPLETING":
        return state if state in _ENDED else None
    return "PREEMPTED" if _time(preempt_time) else _STATE_BY_REASON.get(reason, state)


def state_in_accounts(job_id: str) -> str | None:
    """Return the job's final state from sacct, which many sites lack. squeue forgets a job after five minutes."""
    return next((word for word in _accounted(job_id)[0].split() if word in _ENDED), None)


def was_cancelled_by_root(job_id: str) -> bool:
    """Return whether Slurm's daemons cancelled the job. A cancel by root before the job had nodes is a person's."""
    state, nodes = _accounted(job_id)
    return state == "CANCELLED by 0" and nodes != "None assigned"


def drained_by_prolog(job_id: str) -> list[str]:
    """Return the job's nodes that Slurm drained because the site's prolog failed there."""
    nodes = _squeue("-t", "all", "-o", "%N", f"--jobs={job_id}").strip()
    rows = _inquire("sinfo", "-h", "-a", "-N", "-o", "%N|%E", f"--nodes={nodes}").splitlines() if nodes else []
    return list(dict.fromkeys(row.partition("|")[0] for row in rows if "prolog" in row.lower()))


def update(job_id: str, setting: str) -> None:
    _ask(["scontrol", "update", f"JobId={job_id}", setting])


def nodes_of(job_id: str) -> list[str]:
    """Return the nodes that a running job holds now."""
    return expand_hosts(_squeue("-o", "%N", f"--jobs={job_id}").strip())


def shrink(job_id: str, kept: Sequence[str]) -> None:
    """Give back all of a running job's nodes but `kept`, which must include its batch host."""
    # scontrol writes two scripts with the new variables into its working directory.
    with tempfile.TemporaryDirectory() as directory:
        _ask(["scontrol", "update", f"JobId={job_id}", f"NodeList={','.join(kept)}"], directory=directory)


def release(job_id: str) -> None:
    _ask(["scontrol", "release", job_id])


def cancel(job_id: str) -> None:
    _ask(["scancel", job_id])


def cancel_if_waiting(job_id: str) -> None:
    _ask(["scancel", "--state=PENDING", job_id])


def option_value(text: str | None) -> str | bool | None:
    """Return an sbatch option's value from a spec, where true stands for a bare flag and false removes the option."""
    return {"true": True, "false": False}.get((text or "").lower(), text)


def option_word(name: str, value: object) -> str:
    return f"--{name}" if value is True else f"--{name}={value}"


def log_pattern(path: Path) -> str:
    """Return a log's path for `--output`. Only its name is a pattern, so a % in its directory is escaped."""
    return f"{str(path.parent).replace('%', '%%')}/{path.name}"


def state_in_log(log: str) -> str | None:
    """Return the state in which Slurm ended a job, from the line that it leaves in the job's log."""
    if match := _END_IN_LOG.search(log):
        return _LOG_REASONS.get(match[1], "FAILED") if match[1] else "CANCELLED"
    return next((state for state, line in _PSSLURM_ENDS.items() if line.search(log)), None)


def failed_node_in_log(log: str) -> str | None:
    """Return the node whose death ended the job. Only psslurm names it in the job's log."""
    match = _PSSLURM_NODE_FAILURE.search(log)
    return match[1] if match else None


def error_from(stderr: str, *, was_killed: bool = False) -> StaffelError:
    """Return the error for a command that failed: either Slurm refused it, or its controller did not answer."""
    complaint = "; ".join(stderr.strip().splitlines())
    if _NO_ANSWER.search(complaint) or was_killed:
        return NoAnswerError(f"Slurm's controller did not answer ({complaint}).")
    return InputError(f"Slurm refuses: {complaint}")


def _jobs(owner: int) -> list[Job]:
    answer = _squeue("-a", "-t", "all", "-o", "%i|%T|%r|%S|%o", "--sort=V,i", f"--user={owner}")
    rows = [line.split("|", 4) for line in answer.splitlines()]
    return [Job(row[0], row[1], row[2], _time(row[3]), row[4]) for row in rows if row[4:]]


def _squeue(*options: str) -> str:
    """Run squeue. Our queries give it no reason to refuse, so every error counts as no answer from the controller."""
    try:
        return _inquire("squeue", "-h", *options)
    except InputError as error:
        raise NoAnswerError(str(error)) from None


def _accounted(job_id: str) -> tuple[str, str]:
    """Return the job's state and nodes from sacct. Both are empty for a job that the accounts do not know."""
    row = _inquire("sacct", "--noheader", "--allocations", "--parsable2", "--format=State,NodeList", f"--jobs={job_id}")
    state, _, nodes = row.strip().partition("|")
    return state, nodes


def _inquire(*command: str) -> str:
    return (_ANSWERS.get() or AnswerCache()).answer(*command)


def _time(text: str) -> float | None:
    """Parse a time that Slurm printed, which is local time or N/A."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        return None


def _jobs_by_script(owner: int) -> dict[str, list[Job]]:
    found: dict[str, list[Job]] = {}
    for job in _jobs(owner):
        found.setdefault(os.path.realpath(job.script), []).append(job)
    return found


def _ask(
    command: list[str], text: str = "", environment: Mapping[str, str] | None = None, directory: str | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        answer = subprocess.run(
            [shutil.which(command[0]) or command[0], *command[1:]],
            input=text,
            env=without_job_variables(os.environ, for_slurm=True) if environment is None else environment,
            cwd=directory,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise InputError(f"There is no {command[0]} on this machine.") from None
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"{command[0]} did not answer in {_TIMEOUT_SECONDS} seconds.") from None
    if answer.returncode == 0:
        return answer
    raise error_from(answer.stderr, was_killed=answer.returncode < 0)
