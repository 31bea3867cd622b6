"""The real job script and supervisor over simulated nodes: python -m benchmarks.supervisor_cost DIRECTORY [SECONDS]

srun and squeue are stand-ins. Each node has a TCP connection of its own, and reports what a real agent makes of real
heartbeat files. Run it in a network namespace of its own: `tests/benchmarks/run` does.
"""

import json
import os
import resource
import selectors
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from support import wait_for
from support.lab import Lab

from staffel.run.events import Launched
from staffel.run.heartbeat import Heartbeat, HeartbeatFiles
from staffel.spec.notation import expand_hosts
from staffel.supervise.agents.local_ranks import LocalRanks
from staffel.supervise.agents.protocol import AgentConfig, Connection

SHAPES = ((4096, 4), (2048, 8), (2048, 1), (128, 4))
SRUN = '#!/bin/sh\ncase "$*" in *--agent*) PYTHONPATH={tests} exec {python} -m benchmarks.supervisor_cost --agents {each};; esac\nexec sleep 900\n'  # noqa: E501


def be_agents(ranks_per_node):
    config = AgentConfig(**json.loads(os.environ["STAFFEL_BRIEFING"]))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    directory, selector, lines = Path(config.directory, "0"), selectors.DefaultSelector(), []
    heartbeats = [Heartbeat(HeartbeatFiles(directory, rank)) for rank in range(ranks_per_node)]
    ranks, run_opens = LocalRanks(directory, range(ranks_per_node)), []
    sys.addaudithook(lambda name, args: name == "open" and run_opens.append(str(args[0]).startswith(os.getcwd())))  # noqa: PTH109
    for node in expand_hosts(os.environ["SLURM_JOB_NODELIST"]):
        lines.append(line := Connection(socket.create_connection(("127.0.0.1", config.port))))
        line.send({"token": config.token, "node": node})
        selector.register(line.socket, selectors.EVENT_READ, line)
    began, sent = time.monotonic(), 0
    while True:
        for key, _ in selector.select(0.01):
            for message in key.data.receive():
                if "dismissed" in message:
                    print(f"{sum(run_opens)}")
                    return subprocess.call(["rm", "-r", config.directory])
                if "do" in message:
                    checks = message["with"].get("checks")
                    key.data.send(
                        {"request": message["request"], "answer": {name: {} for name in checks} if checks else 1}
                    )
        for heartbeat in heartbeats:
            heartbeat.enter("step", sent // len(lines))
        status = ranks.status()
        while sent < (time.monotonic() - began) / config.beat_seconds * len(lines):
            lines[sent % len(lines)].send(status)
            sent += 1


def measure(lab, nodes, each, seconds):
    (tools := lab.root / f"bin-{nodes}-{each}").mkdir()
    (tools / "srun").write_text(SRUN.format(tests=Path(__file__).parents[1], python=sys.executable, each=each))
    (tools / "squeue").write_text('#!/bin/sh\ncase "$*" in *%L*) echo UNLIMITED;; esac\n')
    for tool in tools.iterdir():
        tool.chmod(0o755)
    job = (f"job.nodes={nodes}", f"job.ranks_per_node={each}", "job.successors=0", "job.partition=null")
    sizes = (
        f"train.global_batch={nodes * each}",
        "train.micro_batch=1",
        "site.node.cores=8",
        "site.network.silence=45s",
    )
    submission = lab.freeze(lab.spec, "site=testcluster", f"run_dir={lab.new_run_dir()}", *job, *sizes)
    slurm = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": f"n[1-{nodes}]", "SLURMD_NODENAME": "localhost"}
    environment = os.environ | slurm | {"PATH": f"{tools}:{os.environ['PATH']}"}
    supervisor = psutil.Popen(["bash", submission.script], env=environment, stdout=subprocess.DEVNULL)
    wait_for(lambda: submission.state().has(Launched))
    time.sleep(2)
    cpu, io, step = supervisor.cpu_times(), supervisor.io_counters(), supervisor.children()
    time.sleep(seconds)
    cpu_seconds = sum(supervisor.cpu_times()[:4]) - sum(cpu[:4])
    calls = sum(supervisor.io_counters()[:2]) - sum(io[:2])
    assert isinstance(submission.state().events[-1], Launched), submission.state().events
    supervisor.terminate()
    supervisor.wait()
    psutil.wait_procs(step, 10)
    agents_opens = submission.run.agents_log("1").read_text().split()[-1]
    print(
        f"{nodes:4} nodes x {each} ranks: {cpu_seconds / seconds:5.1%} of a core, "
        f"{calls * 60 / seconds:3.0f} file reads and writes a minute; an agent opened {agents_opens} run files",
        flush=True,
    )


def main(directory, seconds=60):
    (directory := Path(directory).resolve()).mkdir(parents=True)
    lab = Lab(directory)
    for nodes, each in SHAPES:
        measure(lab, nodes, each, int(seconds))


if __name__ == "__main__":
    be_agents(int(sys.argv[2])) if sys.argv[1] == "--agents" else main(*sys.argv[1:])
