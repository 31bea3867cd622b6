"""A job's nodes: their agents, and which of them can still train."""

import dataclasses
import hashlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from staffel.cluster.scheduler.slurm import log_pattern
from staffel.run.directory import Submission
from staffel.spec.notation import expand_hosts, parse_seconds
from staffel.spec.schema.trainer import Spec
from staffel.supervise.agents.agent import Agent
from staffel.supervise.agents.agent_server import Switchboard
from staffel.supervise.agents.protocol import Briefing
from staffel.supervise.attempt.placement import arrange

# The more nodes there are, the more rarely each reports, so that the supervisor's work stays the same.
_REPORTS_A_SECOND = 400
_BEATS_A_SILENCE = 6
_SILENCES_UNTIL_STUCK = 5
# From 23.11 on, srun takes the job's --cpus-per-task from these, and would confine an agent to one rank's share. In
# such an overlapping step, releases before 26.05.3 can also hide a GPU, and the node would fail its check.
_CORES_A_TASK = ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK")
USABLE_NODES = "STAFFEL_USABLE_NODES"


class Fleet:
    def __init__(self, submission: Submission, spec: Spec, names: list[str]) -> None:
        self.names = names
        self._submission, self._spec = submission, spec
        self._benched: set[str] = set()
        self._last_choice: set[str] = set()
        silence_seconds = parse_seconds(spec.site.network.silence)
        beat_seconds = max(min(1.0, silence_seconds / _BEATS_A_SILENCE), len(names) / _REPORTS_A_SECOND)
        self.silence_seconds = max(silence_seconds, beat_seconds * _BEATS_A_SILENCE)
        token = secrets.token_hex(16)
        self.board = Switchboard(names, token, self.silence_seconds, "" if spec.on_slurm else "127.0.0.1")
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
        directory = f"{memory}/staffel-{hashlib.sha256(token.encode()).hexdigest()[:16]}"
        host = this_node()
        # The plain name comes second, for a batch host whose fast network is down.
        addresses = list(dict.fromkeys([self.address(host), host])) if spec.on_slurm else ["127.0.0.1"]
        self.briefing = Briefing(addresses, self.board.port, token, directory, beat_seconds, self.silence_seconds)
        self._srun: subprocess.Popen[bytes] | None = None
        self._own_agent: threading.Thread | None = None
        self._is_closed = threading.Event()
        self._pulse: threading.Thread | None = None

    def address(self, name: str) -> str:
        return name + self._spec.site.network.host_suffix if self._spec.on_slurm else "127.0.0.1"

    def usable(self) -> list[str]:
        return [name for name in self.names if name not in self._benched]

    def pick(self) -> list[str]:
        """The nodes of the next attempt, in the order of the ranks."""
        usable = self.usable()
        count = max(self._spec.job.nodes, len(set(usable) - self._last_choice))
        best = set(sorted(usable, key=self._last_choice.__contains__)[:count])
        switches = {name: node.switch for name, node in self.board.nodes.items() if node.switch}
        return arrange([name for name in usable if name in best], switches, self._spec)

    def avoid(self, names: Iterable[str]) -> None:
        """These train only where no other node is left."""
        self._last_choice.update(names)

    def bench(self, names: Iterable[str]) -> None:
        """These train no more. Their agents stay, as deputies."""
        self._benched.update(names)

    def is_told_to_end(self) -> bool:
        """A preemption sends TERM to every node. A single one that gets it is only shutting down."""
        told = {name for name, node in self.board.nodes.items() if "told_to_end" in node.status}
        return bool(told) and len(told) > sum(not self.board.is_silent(name) for name in set(self.usable()) - told)

    def muster(self) -> bool:
        """Start the agents if none runs, and wait for them. Returns whether any has come."""
        if not self._spec.on_slurm and not self._own_agent:
            self._own_agent = threading.Thread(target=Agent(self.briefing, self.names[0]).serve, daemon=True)
            self._own_agent.start()
        elif self._spec.on_slurm and not any(node.line for node in self.board.nodes.values()):
            self._start_agents()
        started, patience = self.board.clock.now, parse_seconds(self._spec.job.start_timeout)
        while missing := [name for name in self.usable() if self.board.nodes[name].heard is None]:
            heard = [node.heard for node in self.board.nodes.values() if node.line]
            if heard and len(missing) <= len(self.names) / 2:
                # A site's prolog may take minutes, but then it takes them on every node.
                patience = min(patience, 2 * (self.board.clock.now - started) + 2 * self.silence_seconds)
            if self.board.clock.now - started > patience or (self._srun and self._srun.poll() is not None):
                break
            time.sleep(0.05)
        return any(node.line for node in self.board.nodes.values())

    def agents_log(self) -> Path:
        return self._submission.run.agents_log(os.environ["SLURM_JOB_ID"])

    def close(self) -> None:
        if self._spec.data.stage == "node":
            # A dismissed agent has only a second.
            self.board.ask("copy", {name: {"step": "leave"} for name in self.names}, self.silence_seconds)
        for name in self.names:
            self.board.dismiss(name)
        if self._own_agent:
            self._own_agent.join(5)
        if self._srun:
            with suppress(subprocess.TimeoutExpired):
                self._srun.wait(1)
            self._srun.terminate()
        self._is_closed.set()
        if self._pulse:
            self._pulse.join(1)
        self.board.close()

    def _start_agents(self) -> None:
        if self._srun:
            self._srun.terminate()
        if not self._pulse:
            self._pulse = threading.Thread(target=self._beat, name="pulse", daemon=True)
            self._pulse.start()
        names = self.usable()
        for name in names:
            self.board.nodes[name].heard = None
        options = [f"--nodes={len(names)}", f"--ntasks={len(names)}", f"--nodelist={','.join(names)}"]
        options += ["--ntasks-per-node=1", "--overlap", "--cpu-bind=none", "--job-name=agents", "--export=ALL"]
        options += ["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--label", "--open-mode=append"]
        program = [
            sys.executable,
            "-B",
            "-S",
            "-u",
            str(Path(__file__).parents[1]),
            "--agent",
            str(self._submission.path),
        ]
        environment = {name: value for name, value in os.environ.items() if name not in _CORES_A_TASK}
        with self.agents_log().open("ab") as log:
            self._srun = subprocess.Popen(
                ["srun", *options, f"--output={log_pattern(self.agents_log())}", *program],
                env={**environment, "STAFFEL_BRIEFING": json.dumps(dataclasses.asdict(self.briefing))},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _beat(self) -> None:
        path = self._submission.run.pulse(os.environ["SLURM_JOB_ID"])
        while True:
            self.board.stuck_from = self.board.clock.now + _SILENCES_UNTIL_STUCK * self.silence_seconds
            # In place, so that it works on a full disk.
            with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
                file.write(f"{time.time():.3f}\n")
            if self._is_closed.wait(self.silence_seconds / _BEATS_A_SILENCE):
                break
        with suppress(OSError):
            path.unlink()


def this_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def allocated_nodes(spec: Spec) -> list[str]:
    """Slurm's own list is stale once the job has lost a node, so a supervisor tells the next one in the same job."""
    if not spec.on_slurm:
        return [socket.gethostname()]
    return expand_hosts(os.environ.get(USABLE_NODES) or os.environ["SLURM_JOB_NODELIST"])
