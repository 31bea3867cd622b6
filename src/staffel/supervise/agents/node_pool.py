"""A job's nodes: their agents, which of them can still train, and in what order."""

import dataclasses
import hashlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from staffel.cluster.scheduler import slurm
from staffel.cluster.scheduler.interface import LOOPBACK, Scheduler, this_node
from staffel.run.directory import Submission
from staffel.run.files.journal import tail
from staffel.spec.notation import parse_seconds
from staffel.supervise.agents.agent import Agent
from staffel.supervise.agents.agent_server import AgentServer
from staffel.supervise.agents.placement import arrange
from staffel.supervise.agents.protocol import AgentConfig, CallCopies
from staffel.supervise.job.sizing import allowed_counts
from staffel.workloads.contract import Workload

# The more nodes there are, the more rarely each reports, so that the supervisor's work stays the same.
_REPORTS_PER_SECOND = 400
_BEATS_PER_SILENCE = 6
_SILENCES_UNTIL_STUCK = 5


class NodePool:
    """Manages the nodes' agents: the tasks of one step under Slurm, or a thread of the supervisor in a local run."""

    def __init__(self, submission: Submission, scheduler: Scheduler, workload: Workload) -> None:
        self.names = names = scheduler.allocated_nodes()
        self.address = scheduler.address
        self._submission, self._spec, self._workload = submission, submission.launch_spec(), workload
        self._job_id = scheduler.this_job_id()
        self.counts = allowed_counts(submission)
        self._stages_to_nodes = workload.stages_to_nodes  # `close` needs it also if the run directory is gone.
        self._retired: set[str] = set()
        self._avoided: set[str] = set()
        silence_seconds = parse_seconds(self._spec.site.network.silence)
        beat_seconds = max(min(1.0, silence_seconds / _BEATS_PER_SILENCE), len(names) / _REPORTS_PER_SECOND)
        self.silence_seconds = max(silence_seconds, beat_seconds * _BEATS_PER_SILENCE)
        token = secrets.token_hex(16)
        self.server = AgentServer(names, token, self.silence_seconds, "" if self._job_id else LOOPBACK)
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
        directory = f"{memory}/staffel-{hashlib.sha256(token.encode()).hexdigest()[:16]}"
        # The plain name comes second, for a batch host whose fast network is down.
        addresses = list(dict.fromkeys([self.address(this_node()), this_node()])) if self._job_id else [LOOPBACK]
        self.agent_config = AgentConfig(
            addresses, self.server.port, token, directory, beat_seconds, self.silence_seconds
        )
        self._srun: subprocess.Popen[bytes] | None = None
        self._local_agent: threading.Thread | None = None
        self._heartbeat: threading.Thread | None = None
        self._is_closed = threading.Event()

    def usable(self) -> list[str]:
        return [name for name in self.names if name not in self._retired]

    def best_first(self) -> list[str]:
        return sorted(self.usable(), key=self._avoided.__contains__)

    @property
    def size(self) -> int:
        """The largest allowed count that the usable nodes give, avoided ones included, or else the smallest."""
        usable = len(self.usable())
        return max((count for count in self.counts if count <= usable), default=self.counts[0])

    def pick(self) -> list[str]:
        """Return the nodes of the next attempt, in the order of the ranks."""
        usable, size = self.usable(), self.size
        # `arrange` chooses among all nodes that are not avoided, and among avoided ones only to reach the size.
        best = set(self.best_first()[: max(size, len(set(usable) - self._avoided))])
        switches = {name: node.switch for name, node in self.server.nodes.items() if node.switch}
        candidates = [name for name in usable if name in best]
        return arrange(candidates, size, switches, self._spec, self._workload.replica_layout)

    def avoid(self, names: Iterable[str]) -> None:
        """Use these nodes for training only if too few others are left."""
        self._avoided.update(names)

    def retire(self, names: Iterable[str]) -> None:
        """Stop using these nodes for training. Their agents stay, and still watch the supervisor."""
        self._retired.update(names)

    def keep_only(self, kept: Sequence[str]) -> None:
        """Forget the other nodes, which have left the job."""
        for name in set(self.names) - set(kept):
            self.server.dismiss(name)
        self.names = [name for name in self.names if name in kept]

    def delete_copies(self, names: Iterable[str]) -> None:
        if self._stages_to_nodes:
            requests = {name: CallCopies("leave", {}) for name in names if name in self.names}
            self.server.request(requests, self.silence_seconds)

    def is_told_to_end(self) -> bool:
        """Return whether most nodes got SIGTERM, as in a preemption. On a single node it only means a shutdown."""
        told = {name for name in self.names if "told_to_end" in (self.server.nodes[name].status or ())}
        return bool(told) and len(told) > sum(not self.server.is_silent(name) for name in set(self.usable()) - told)

    def connect_agents(self) -> bool:
        """Start the agents if none runs, and wait for them. Return whether any has connected."""
        if self._job_id and not self._is_any_connected():
            self._start_agents(self._job_id)
        elif not self._job_id and not self._local_agent:
            self._local_agent = threading.Thread(target=Agent(self.agent_config, self.names[0]).serve, daemon=True)
            self._local_agent.start()
        started, timeout = self.server.clock.now, parse_seconds(self._spec.job.start_timeout)
        while missing := [name for name in self.usable() if self.server.nodes[name].heard_at is None]:
            if self._is_any_connected() and len(missing) <= len(self.names) / 2:
                # Most agents have connected, so shorten the timeout: a slow prolog delays every node, not just a few.
                timeout = min(timeout, 2 * (self.server.clock.now - started) + 2 * self.silence_seconds)
            if self.server.clock.now - started > timeout or (self._srun and self._srun.poll() is not None):
                break
            time.sleep(0.05)
        return self._is_any_connected()

    def agents_log_tail(self) -> str:
        return " ".join(tail(self._submission.run.agents_log(self._job_id), 2)) if self._job_id else ""

    def close(self) -> None:
        # Delete the nodes' copies first, since an agent is terminated a second after its dismissal.
        self.delete_copies(self.names)
        for name in self.names:
            self.server.dismiss(name)
        if self._local_agent:
            self._local_agent.join(5)
        if self._srun:
            with suppress(subprocess.TimeoutExpired):
                self._srun.wait(1)
            self._srun.terminate()
        self._is_closed.set()
        if self._heartbeat:
            self._heartbeat.join(1)
        self.server.close()

    def _is_any_connected(self) -> bool:
        return any(node.connection for node in self.server.nodes.values())

    def _start_agents(self, job_id: str) -> None:
        run = self._submission.run
        if self._srun:
            self._srun.terminate()
        if not self._heartbeat:
            self._heartbeat = threading.Thread(
                target=self._beat, args=[run.supervisor_heartbeat_file(job_id)], name="heartbeat", daemon=True
            )
            self._heartbeat.start()
        for name in self.usable():
            self.server.nodes[name].heard_at = None
        package = Path(__file__).parents[1]
        program = [sys.executable, "-B", "-S", "-u", str(package), "--agent", str(self._submission.path)]
        variables = {"STAFFEL_BRIEFING": json.dumps(dataclasses.asdict(self.agent_config))}
        self._srun = slurm.start_on_each_node("agents", program, self.usable(), run.agents_log(job_id), variables)

    def _beat(self, path: Path) -> None:
        """Rewrite the supervisor's heartbeat file until the pool is closed."""
        while True:
            self.server.stuck_from = self.server.clock.now + _SILENCES_UNTIL_STUCK * self.silence_seconds
            # Overwrite the file in place, so that the write also works on a full disk.
            with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
                file.write(f"{time.time():.3f}\n")
            if self._is_closed.wait(self.silence_seconds / _BEATS_PER_SILENCE):
                break
        with suppress(OSError):
            path.unlink()
