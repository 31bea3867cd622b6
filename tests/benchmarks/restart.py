"""A restart against a cold start, in alternating pairs: python -m benchmarks.restart DIRECTORY [PAIRS]

Cold: from the supervisor's first event to the first finished step. Restart: from a rank's SIGKILL to the next one.
"""

import statistics
import sys
import time
from pathlib import Path

from support import wait_for
from support.cluster import Cluster
from support.cluster_run import Scene
from support.lab import Lab


def first_step_time(scene, attempt):
    return wait_for(
        lambda: next((line["time"] for line in scene.run.metrics.read() if line["attempt"] == attempt), None)
    )


def pair(scene):
    job_id = scene.submit(pause_seconds=0)["job_id"]
    cold = first_step_time(scene, 1) - scene.last("job")["time"]
    scene.await_training()
    rank = scene.rank(1)
    killed = time.time()
    rank.kill()
    restart = first_step_time(scene, 2) - killed
    scene.cluster.run("scancel", job_id)
    scene.await_end()
    print(f"cold {cold:5.2f} s  restart {restart:5.2f} s  ratio {restart / cold:.2f}", flush=True)
    return restart / cold


def main(directory, pairs=7):
    (directory := Path(directory).resolve()).mkdir(parents=True)
    lab, ratios = Lab(directory), []
    with Cluster(directory / "cluster").started() as cluster:
        for number in range(int(pairs)):
            (home := directory / str(number)).mkdir()
            ratios.append(pair(Scene(cluster, lab, home, steps=10_000)))
    print(f"median ratio {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
