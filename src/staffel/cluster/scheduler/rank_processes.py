"""Starts and stops the ranks of one launch, as an srun step or as child processes."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from staffel.cluster.rank_command import RankCommand
from staffel.run.directory import Attempt
from staffel.run.files.journal import Follower
from staffel.system.processes import die_with_parent

_SIGNALLED = "was ended by a signal"
_TASK_END = re.compile(r"^srun: error: (\S+): tasks? (\d{1,7})((?:[,-]\d{1,7})*): (.{0,200})$")
_EXIT_CODE = re.compile(r"Exited with exit code (\d{1,3})")


@dataclass(frozen=True)
class Exit:
    """How a failed rank exited, as its parent process saw it."""

    rank: int
    how: str
    by_signal: bool


class Ranks(Protocol):
    def have_ended(self) -> bool:
        """Return whether all ranks have ended, or one has failed."""

    def exits(self) -> list[Exit]:
        """Return the ranks that have failed so far, the earliest first as far as that is known."""

    def launcher_output(self) -> list[str]:
        """Return the lines that srun has printed."""

    def stop(self) -> None: ...


class SrunStep:
    """The ranks of a Slurm job, as the tasks of one srun."""

    def __init__(
        self, attempt: Attempt, command: RankCommand, environment: dict[str, str], nodes: list[str], ranks_per_node: int
    ) -> None:
        """Start srun. `cluster/entry.py` numbers the ranks in the order of `nodes`, and opens their logs."""
        self._ranks_per_node = ranks_per_node
        self._first_ranks = {node: index * ranks_per_node for index, node in enumerate(nodes)}
        environment = environment | {
            "STAFFEL_NODES": ",".join(nodes),
            "STAFFEL_RANKS_A_NODE": str(ranks_per_node),
            "STAFFEL_LOG": str(attempt.run.rank_log(attempt.number, "*")),
        }
        self._log, self._lines = Follower(attempt.launch_log, from_end=True), [""]
        with attempt.launch_log.open("ab") as log:
            self._process = subprocess.Popen(
                command.on_nodes(nodes, ranks_per_node).words,
                env=environment,
                cwd=attempt.run.path,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def have_ended(self) -> bool:
        return self._process.poll() is not None

    def exits(self) -> list[Exit]:
        exits = [
            exit_from_status(int(match[2]), int(code[1]))
            if (code := _EXIT_CODE.match(match[4]))
            else Exit(int(match[2]), f"{_SIGNALLED} ({match[4]})", True)
            for match in filter(None, map(_TASK_END.match, self.launcher_output()))
        ]
        # Slurm sends SIGTERM to the other tasks when one task has failed.
        return [ended for ended in exits if "Terminated" not in ended.how]

    def launcher_output(self) -> list[str]:
        self._lines += [_TASK_END.sub(self._renumber_tasks, line) for line in self._log.new_lines()]
        return self._lines

    def _renumber_tasks(self, match: re.Match[str]) -> str:
        """Return srun's line with our ranks in place of Slurm's task numbers."""
        if (first := self._first_ranks.get(match[1])) is None:
            return match[0]
        ranks = re.sub(r"\d+", lambda task: str(first + int(task[0]) % self._ranks_per_node), match[2] + match[3])
        return match[0][: match.start(2)] + ranks + match[0][match.end(3) :]

    def stop(self) -> None:
        """End srun without waiting for it, since with a dead node in the step it would stay for minutes."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.3)
        self._process.terminate()


class ChildProcesses:
    """The ranks of a local run, each a child of the supervisor."""

    def __init__(self, attempt: Attempt, command: RankCommand, environment: dict[str, str], ranks: int) -> None:
        pins = attempt.submission.read("pinning")
        self._children: list[subprocess.Popen[bytes]] = []
        for rank in range(ranks):
            with attempt.run.rank_log(attempt.number, rank).open("ab") as log:
                child = subprocess.Popen(
                    command.words,
                    env={**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=partial(_prepare_child, pins[rank % len(pins)]["cores"]),
                )
            self._children.append(child)

    def have_ended(self) -> bool:
        statuses = [child.poll() for child in self._children]
        return any(statuses) or None not in statuses

    def exits(self) -> list[Exit]:
        return [exit_from_status(rank, status) for rank, child in enumerate(self._children) if (status := child.poll())]

    def launcher_output(self) -> list[str]:
        return []

    def stop(self) -> None:
        for child in self._children:
            with suppress(ProcessLookupError):
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def exit_from_status(rank: int, status: int) -> Exit:
    # A container or a shell passes a signal on as a status above 128.
    status = 128 - status if 128 < status < 128 + signal.SIGRTMIN else status
    how = f"{_SIGNALLED} ({signal.strsignal(-status)})" if status < 0 else f"exited with exit code {status}"
    return Exit(rank, how, status < 0)


def _prepare_child(cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    die_with_parent()
