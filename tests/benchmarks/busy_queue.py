"""A rigid against a flexible run, among other people's jobs: python -m benchmarks.busy_queue DIRECTORY [SEED]

Each run has a test cluster of its own, and all see the same jobs arrive at the same times. All jobs only sleep, since
their nodes share the machine's cores. Two minutes stand for the longest job that a site allows.
"""

import math
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from support.cluster import Cluster
from support.paced_run import PacedRun

NODES = 4
# The others ask for this share of the cluster, so with the run it is overbooked.
LOAD = 0.75
SHARE_OF_JOBS_BY_NODES = {1: 0.55, 2: 0.3, 3: 0.1, 4: 0.05}
MEDIAN_SECONDS, SIGMA, LONGEST_SECONDS = 30, 0.8, 120
# The others have the cluster to themselves for this long, so that the run does not find it empty.
LEAD_SECONDS = 60
GIVE_UP_SECONDS = 900
# On four nodes, the steps take 150 seconds, which is more than one job.
STEPS, PACE = 300, {"work": 2, "start": 2, "save": 1}
RIGID = ("job.time=2m", "workload.save_time=4s")
ARMS = {
    "rigid": RIGID,
    "flexible": (*RIGID, "job.min_nodes=2", "job.min_time=1m"),
    "min_nodes": (*RIGID, "job.min_nodes=2"),
}


@dataclass(frozen=True)
class OtherJob:
    arrival_seconds: float
    nodes: int
    seconds: float
    limit_minutes: int


def other_jobs(seed):
    """Yield jobs with Poisson arrivals, log-normal lengths, and limits of up to twice the length."""
    draw, now = random.Random(seed), 0.0
    mean_nodes = sum(nodes * share for nodes, share in SHARE_OF_JOBS_BY_NODES.items())
    jobs_per_second = LOAD * NODES / (mean_nodes * MEDIAN_SECONDS * math.exp(SIGMA**2 / 2))
    while True:
        (nodes,) = draw.choices(list(SHARE_OF_JOBS_BY_NODES), list(SHARE_OF_JOBS_BY_NODES.values()))
        seconds = min(draw.lognormvariate(math.log(MEDIAN_SECONDS), SIGMA), LONGEST_SECONDS)
        yield OtherJob(now, nodes, seconds, math.ceil(min(seconds * draw.uniform(1, 2), LONGEST_SECONDS) / 60))
        now += draw.expovariate(jobs_per_second)


def replay(cluster, seed, began, is_over):
    for job in other_jobs(seed):
        while time.time() < began + job.arrival_seconds and not is_over():
            time.sleep(0.2)
        if is_over():
            return
        size = (f"--nodes={job.nodes}", f"--time={job.limit_minutes}", "--exclusive")
        cluster.run("sbatch", *size, "--output=/dev/null", f"--wrap=sleep {job.seconds:.1f}")


def seconds_to_finish(directory, overrides, seed):
    """Return the time from the submit to the last step, and print the run's jobs."""
    directory.mkdir(parents=True)
    with Cluster(directory / "cluster").started() as cluster, ThreadPoolExecutor() as pool:
        paced, began = PacedRun(cluster, directory, STEPS), time.time()

        def is_over():
            return bool(paced.events("ended")) or time.time() > began + LEAD_SECONDS + GIVE_UP_SECONDS

        load = pool.submit(replay, cluster, seed, began, is_over)
        time.sleep(LEAD_SECONDS)
        paced.submit(*overrides, **PACE)
        load.result()
    submitted, ends = paced.last("submitted")["time"], {end["attempt"]: end for end in paced.events("paused")}
    assert paced.events("finished"), f"The {directory.name} run did not finish."
    for launch in paced.events("launched"):
        end = ends.get(launch["attempt"]) or paced.last("finished")
        period = f"from {launch['time'] - submitted:3.0f} s to {end['time'] - submitted:3.0f} s"
        print(f"{directory.name:9}  {len(launch['nodes'])} nodes {period}, until step {end['step']}")
    print(f"{directory.name:9}  {len(paced.events('ending_early'))} early hand-overs")
    return paced.last("finished")["time"] - submitted


def main(directory, seed=23):
    with ThreadPoolExecutor(len(ARMS)) as pool:
        times = pool.map(lambda name: seconds_to_finish(Path(directory).resolve() / name, ARMS[name], int(seed)), ARMS)
        seconds = dict(zip(ARMS, times, strict=True))
    for name, taken in seconds.items():
        print(f"{name:9}  {taken:.0f} s  {seconds['rigid'] / taken:.2f} times as soon as the rigid run")


if __name__ == "__main__":
    main(*sys.argv[1:])
