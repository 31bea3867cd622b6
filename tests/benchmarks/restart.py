"""A restart against a cold start, in alternating pairs: python -m benchmarks.restart DIRECTORY [PAIRS]

Cold: from the supervisor's first event to the first finished step. Restart: from a rank's SIGKILL to the next one.
"""

import statistics
import sys
import time
from pathlib import Path

from support import wait_for
from support.cluster import Cluster
from support.cluster_run import ClusterRun
from support.lab import Lab


def first_step_time(cluster_run, attempt):
    return wait_for(
        lambda: next((line["time"] for line in cluster_run.run.metrics.read() if line["attempt"] == attempt), None)
    )


def pair(cluster_run):
    job_id = cluster_run.submit(pause_seconds=0)["job_id"]
    cold = first_step_time(cluster_run, 1) - cluster_run.last("job")["time"]
    cluster_run.await_training()
    rank = cluster_run.rank(1)
    killed = time.time()
    rank.kill()
    restart = first_step_time(cluster_run, 2) - killed
    cluster_run.cluster.run("scancel", job_id)
    cluster_run.await_end()
    print(f"cold {cold:5.2f} s  restart {restart:5.2f} s  ratio {restart / cold:.2f}", flush=True)
    return restart / cold


def main(directory, pairs=7):
    (directory := Path(directory).resolve()).mkdir(parents=True)
    lab, ratios = Lab(directory), []
    with Cluster(directory / "cluster").started() as cluster:
        for number in range(int(pairs)):
            (home := directory / str(number)).mkdir()
            ratios.append(pair(ClusterRun(cluster, lab, home, steps=10_000)))
    print(f"median ratio {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
