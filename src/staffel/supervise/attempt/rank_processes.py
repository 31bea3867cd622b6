"""The ranks' processes: started with srun, or as child processes."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from staffel.run.directory import Attempt
from staffel.run.journal import Follower
from staffel.system.processes import die_with_parent

_SIGNALLED = "was ended by a signal"
_TASK_END = re.compile(r"^srun: error: (\S+): tasks? (\d{1,7})((?:[,-]\d{1,7})*): (.{0,200})$")
_EXIT_CODE = re.compile(r"Exited with exit code (\d{1,3})")


@dataclass(frozen=True)
class Exit:
    """How a rank ended badly, as its parent saw it."""

    rank: int
    how: str
    by_signal: bool


class Ranks(Protocol):
    def have_ended(self) -> bool:
        """Whether all have ended, or one has badly."""

    def exits(self) -> list[Exit]:
        """So far, and the earliest first as far as that is known."""

    def complaints(self) -> list[str]:
        """What the launcher has printed."""

    def stop(self) -> None: ...


class Step:
    """One srun."""

    def __init__(self, attempt: Attempt, command: list[str], environment: dict[str, str], nodes: list[str]) -> None:
        """`nodes` are in the order of the ranks. `cluster/entry.py` numbers each rank by that, and opens its log."""
        self._each = attempt.submission.spec().job.ranks_per_node
        self._first_ranks = {node: place * self._each for place, node in enumerate(nodes)}
        srun = [command[0], f"--nodelist={','.join(nodes)}", *command[1:]]
        environment = environment | {
            "STAFFEL_NODES": ",".join(nodes),
            "STAFFEL_RANKS_A_NODE": str(self._each),
            "STAFFEL_LOG": str(attempt.run.rank_log(attempt.number, "*")),
        }
        self._complaints, self._lines = Follower(attempt.launch_log, from_end=True), [""]
        with attempt.launch_log.open("ab") as log:
            self._process = subprocess.Popen(
                srun, env=environment, cwd=attempt.run.path, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def have_ended(self) -> bool:
        return self._process.poll() is not None

    def exits(self) -> list[Exit]:
        exits = [
            exit_of(int(match[2]), int(code[1]))
            if (code := _EXIT_CODE.match(match[4]))
            else Exit(int(match[2]), f"{_SIGNALLED} ({match[4]})", True)
            for match in filter(None, map(_TASK_END.match, self.complaints()))
        ]
        # Slurm sends TERM to the others when one has failed.
        return [each for each in exits if "Terminated" not in each.how]

    def complaints(self) -> list[str]:
        self._lines += [_TASK_END.sub(self._by_rank, line) for line in self._complaints.new_lines()]
        return self._lines

    def _by_rank(self, match: re.Match[str]) -> str:
        if (first := self._first_ranks.get(match[1])) is None:
            return match[0]
        ranks = re.sub(r"\d+", lambda task: str(first + int(task[0]) % self._each), match[2] + match[3])
        return match[0][: match.start(2)] + ranks + match[0][match.end(3) :]

    def stop(self) -> None:
        """With a dead node in the step, srun would stay for minutes, and nothing needs to wait for it."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.3)
        self._process.terminate()


class Children:
    def __init__(self, attempt: Attempt, command: list[str], environment: dict[str, str], ranks: int) -> None:
        pins = attempt.submission.read("pinning")
        self._children: list[subprocess.Popen[bytes]] = []
        for rank in range(ranks):
            with attempt.run.rank_log(attempt.number, rank).open("ab") as log:
                child = subprocess.Popen(
                    command,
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
        return [exit_of(rank, status) for rank, child in enumerate(self._children) if (status := child.poll())]

    def complaints(self) -> list[str]:
        return []

    def stop(self) -> None:
        for child in self._children:
            with suppress(ProcessLookupError):
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def exit_of(rank: int, status: int) -> Exit:
    # A container or a shell passes a signal on as a status above 128.
    status = 128 - status if 128 < status < 128 + signal.SIGRTMIN else status
    how = f"{_SIGNALLED} ({signal.strsignal(-status)})" if status < 0 else f"exited with exit code {status}"
    return Exit(rank, how, status < 0)


def _prepare_child(cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    die_with_parent()
