"""The export's peak memory against the number of layers, experts and averaged steps: tests/benchmarks/run export"""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import STAFFEL
from support.lab import Lab

from staffel.run.checkpoints import committed

WIDE = ("model.hidden=512", "model.ffn=1536", "model.heads=8", "model.vocab=32000", "data.tokenizer=bytes")
ONE_STEP = ("train.steps=1", "train.global_batch=1", "train.micro_batch=1", "validation.every_steps=0")
AVERAGED_STEPS = {(8, 0): (2, 8, 32), (2, 64): (2, 8, 32)}


def measure(run, *options):
    target = run.path.with_name("export")
    # A child starts with its parent's peak, so a small process stands between.
    report = "import os, sys; _, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0); "
    report += "print(used.ru_maxrss, used.ru_utime + used.ru_stime); sys.exit(status)"
    command = [sys.executable, "-c", report, STAFFEL, "export", run.path, target, *options]
    peak_kib, seconds = map(float, subprocess.check_output(command, text=True).splitlines()[-1].split())
    size = sum(map(os.path.getsize, target.iterdir()))
    shutil.rmtree(target)
    return f"{size / 1e6:4.0f} MB written, {peak_kib * 1024 / 1e6:.0f} MB at the peak, {seconds:.2f} s of CPU"


def repeat_checkpoint(run, last_step):
    """Link step 1's files into checkpoints of later steps. An average reads each in full, as it would real ones."""
    first = committed.newest(run)
    for step in range(2, last_step + 1):
        path = shutil.copytree(first.path, committed.checkpoint_path(run, step), copy_function=os.link)
        dataclasses.replace(first.manifest, step=step).write(path)


def main(directory):
    Path(directory).mkdir(parents=True)
    lab = Lab(Path(directory))
    for layers, experts in ((2, 0), (8, 0), (32, 0), (2, 8), (2, 64)):
        shape = (f"model.layers={layers}", *[f"model.experts={{count: {experts}, ffn: 512}}"] * bool(experts))
        run, name = lab.train(*WIDE, *ONE_STEP, *shape), f"{layers:2} layers, {experts:2} experts"
        print(f"{name}: {measure(run)}", flush=True)
        counts = AVERAGED_STEPS.get((layers, experts), ())
        repeat_checkpoint(run, max(counts, default=1))
        for count in counts:
            print(f"{name}, the mean of {count:2} steps: {measure(run, f'--average=last:{count}')}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
