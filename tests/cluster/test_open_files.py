"""Ranks start under really lowered limits on open files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, staffel_json

ENTRY = [sys.executable, "-S", ROOT / "src/staffel/cluster/entry.py"]
RANK_0 = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "200"}
# Counts the connections that stay open. A store that has no descriptor left resets the others.
CLIENTS = """
import resource, select, socket, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
ranks = [socket.create_connection(("127.0.0.1", int(sys.argv[1]))) for _ in range(200)]
time.sleep(1)
print(len(ranks) - len(select.select(ranks, [], [], 0)[0]))
"""
SERVER = f"""
import subprocess, sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
subprocess.run([sys.executable, "-c", {CLIENTS!r}, str(store.port)], check=True)
"""


def under_limits(soft, hard, command, **variables):
    limited = ["prlimit", f"--nofile={soft}:{hard}", *command]
    done = subprocess.run(limited, env=os.environ | RANK_0 | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.strip()


@pytest.mark.slow
def test_rank_0_serves_more_ranks_than_its_soft_limit_allowed():
    assert under_limits(64, 1024, [*ENTRY, sys.executable, "-c", SERVER]) == "200"


@pytest.mark.slow
def test_the_raised_limit_holds_inside_apptainer(cannot_run, tmp_path):
    """The image is an empty directory with the machine's own programs bound into it."""
    if not shutil.which("apptainer"):
        cannot_run("needs Apptainer, which is on conda-forge")
    system = [path for path in ("/usr", "/bin", "/lib", "/lib64", str(ROOT / "launch")) if Path(path).exists()]
    for path in (*system, "/etc", "/proc", "/sys", "/dev", "/tmp"):
        Path(f"image{path}").mkdir(parents=True, exist_ok=True)
    container = ["apptainer", "exec", "--cleanenv", "--no-home", "--bind", ",".join(system), tmp_path / "image"]
    wrapper = ["bash", ROOT / "launch/rank.sh", "--variables-on-stdin", tmp_path]
    command = [*ENTRY, *container, *wrapper, "bash", "-c", "echo $APPTAINER_NAME $(ulimit -Sn)"]
    assert under_limits(64, 2000, command, STAFFEL_CONTAINER_GETS="") == "image 2000"


@pytest.mark.slow
@pytest.mark.parametrize(("hard", "holder"), [(257, "rank 0 needs 258"), (100, "the supervisor needs 257")])
def test_too_low_a_hard_limit_fails_the_run_without_a_retry(lab, hard, holder):
    settings = ("job.ranks_per_node=2", "job.retries=3", f"job.setup=ulimit -n {hard}")
    status = staffel_json("submit", lab.spec, *settings, status=1)
    assert (status["state"], status["cause"]) == ("failed", "config")
    assert status["attempt"] <= 1
    assert f"(ulimit -Hn) is {hard}, and {holder}" in status["detail"]


@pytest.mark.slow
def test_on_slurm_too_low_a_hard_limit_of_the_ranks_ends_the_chain(cluster, lab):
    """Slurm gives each task slurmd's hard limit, so a wrapper of srun lowers it for the steps."""
    lowered = "for word; do [[ $word != */python* || $done ]] || { words+=(prlimit --nofile=200); done=1; }; "
    lowered += f'words+=("$word"); done; exec {shutil.which("srun")} "${{words[@]}}"'
    Path("srun").write_text(f"#!/bin/bash\n{lowered}\n")
    Path("srun").chmod(0o755)
    settings = ("site=testcluster", "job.nodes=2", "job.retries=3", f"job.setup=PATH={Path.cwd()}:$PATH")
    status = cluster.json("submit", lab.spec, *settings, "--wait", status=1)
    assert (status["state"], status["cause"], status["attempt"], status["excluded"]) == ("failed", "config", 1, [])
    assert "is 200, and rank 0 needs 258" in status["detail"]
    cluster.await_idle()
