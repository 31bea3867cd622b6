"""Seeded random faults on the test cluster: python -m benchmarks.soak DIRECTORY [FAULTS] [SEED]

Half hit a run with a spare node, and half one without. Both must finish with an undisturbed run's losses.
"""

import random
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from support import faults
from support.cluster import Cluster
from support.cluster_run import ClusterRun
from support.lab import Lab

NODE_CRASHES = (faults.crash_worker, faults.crash_batch_host)
OF_A_RANK = (
    faults.kill_rank,
    faults.freeze_rank,
    faults.kill_during_save,
    faults.kill_while_starting,
    faults.damage_newest_checkpoint,
)
OTHERS = (*OF_A_RANK, faults.kill_supervisor, faults.preempt, faults.cut_time_limit, faults.silence_controller)
# Without the spare, a worker's crash is the other run's kind. And Slurm 22.05 will not update a job that lost a node.
NEED_A_WHOLE_JOB = (faults.crash_worker, faults.cut_time_limit)
REPAIR_SECONDS = 25
STEPS_A_FAULT = 30


def decks(count, chance):
    """For each number of spares, its faults. Each kind has a twentieth for sure, and the rest is drawn."""
    sure = max(1, count // 20)
    others = [*OTHERS * sure, *chance.choices(OTHERS, k=max(0, count - sure * (len(OTHERS) + 4)))]
    chance.shuffle(others)
    halves = [[*NODE_CRASHES * sure, *others[spares::2]] for spares in (0, 1)]
    return [chance.sample(half, len(half)) for half in halves]


def has_its_spare(cluster_run):
    since = cluster_run.last("job")["time"]
    return all(event["time"] < since for event in cluster_run.events("excluded"))


def soak(cluster_run, deck, spares, chance, injected):
    cluster_run.submit(f"job.spare_nodes={spares}", "job.exclude_for=3m", "checkpoint.keep_last=3")
    while deck:
        cluster_run.await_training()
        fit = [each for each in deck if each not in NEED_A_WHOLE_JOB or not spares or has_its_spare(cluster_run)]
        if not fit:
            deck.append(faults.preempt)
            continue
        deck.remove(fault := fit[0])
        time.sleep(chance.uniform(0, 2))
        name = fault.__name__ + (f", {spares} spare" if fault in NODE_CRASHES else "")
        repair = threading.Timer(REPAIR_SECONDS * (fault in NODE_CRASHES), cluster_run.cluster.control, ["up"])
        began = time.monotonic()
        repair.start()
        proof = fault(cluster_run, chance.randrange(2)) if fault in OF_A_RANK else fault(cluster_run)
        repair.join()
        cluster_run.await_training()
        if fault is faults.crash_worker:
            assert (cluster_run.last("job")["job_id"] == proof["job_id"]) == bool(spares)
        injected[name] += 1
        print(f"{injected.total():3}  {name:28} step {proof['step']:4}  {time.monotonic() - began:3.0f} s", flush=True)
    status = cluster_run.finish()
    print(f"finished with the undisturbed losses: {status['attempt']} attempts, {len(cluster_run.events('job'))} jobs")


def main(directory, count=100, seed=0):
    (directory := Path(directory).resolve()).mkdir(parents=True)
    chance, injected, lab = random.Random(int(seed)), Counter(), Lab(directory)
    with Cluster(directory / "cluster").started() as cluster:
        for spares, deck in enumerate(decks(int(count), chance)):
            (home := directory / f"spares-{spares}").mkdir()
            soak(ClusterRun(cluster, lab, home, 500 + STEPS_A_FAULT * int(count) // 2), deck, spares, chance, injected)
    for name, times in sorted(injected.items()):
        print(f"{times:3}  {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
