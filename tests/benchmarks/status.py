"""`status` on a run of a million steps, and `logs` on 512 large logs: python -m benchmarks.status DIRECTORY [ROUNDS]"""

import compileall
import os
import resource
import statistics
import sys
from pathlib import Path

from benchmarks.pairs import timed
from support import ROOT, staffel
from support.lab import Lab
from support.synthetic_run import SyntheticRun, lost_peer_traceback, path_with_squeue

STEPS, SAVES, JOBS, RANKS = 1_000_000, 4200, 100, 512
LOG_LINE = "jwb0001:1234:1301 [0] NCCL INFO AllReduce: opCount 1f sendbuff 0x7f1a2c000000 count 50331648 datatype 9\n"


def long_run(directory):
    changes = {"train__steps": 2 * STEPS, "job__ranks_per_node": 4, "checkpoint__archive": str(directory / "tape")}
    it = SyntheticRun(Lab(directory), directory / "big", ago=STEPS * 8, **changes)
    for job in range(1, JOBS + 1):
        steps = range((job - 1) * STEPS // JOBS + 1, job * STEPS // JOBS + 1)
        it.start_job((STEPS - steps[0] + 9) * 8, str(job), [f"jwb{node:04}" for node in range(RANKS // 4)], "999")
        it.train(steps, ago=(STEPS - steps[-1]) * 8, seconds=8.0)
        for step in steps[:: -(STEPS // SAVES)][: SAVES // JOBS][::-1]:
            ago = (STEPS - step) * 8
            it.save(step, ago, files=2 * RANKS if step == STEPS else 1)
            it.record(ago, "archived", step=step, saved_by=job)
            for number in range(10):
                it.record(ago, "warning", attempt=job, message=f"Node jwb{number:04} is slow: it takes {step} ms.")
    for rank in range(RANKS):
        it.log(rank, LOG_LINE * 20_000 + lost_peer_traceback(rank))
    return it.run


def processor_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main(directory, rounds=7):
    (directory := Path(directory)).mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(ROOT / "src", quiet=1)
    os.environ["PATH"] = path_with_squeue(directory)
    run = long_run(directory)
    sizes = f"{run.metrics.path.stat().st_size / 1e6:.0f} MB of metrics, {len(run.events.read()):,} events"
    print(f"{sizes}, {SAVES:,} checkpoints, {RANKS} logs of {run.rank_log(JOBS, 0).stat().st_size / 1e6:.1f} MB")
    for arguments in (["status"], ["status", "--json"], ["status", "--check"], ["logs"], ["logs", "--rank=all"]):
        before = processor_seconds()
        seconds = [timed(lambda words=arguments: staffel(*words, run.path)) for _ in range(int(rounds))]
        used = (processor_seconds() - before) / int(rounds)
        spread = f"from {min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{' '.join(arguments)}: {statistics.median(seconds):.2f} s, {spread} ({used:.2f} s of processor time)")


if __name__ == "__main__":
    main(*sys.argv[1:])
