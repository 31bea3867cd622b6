"""What `staffel sync` takes for a long run, to TensorBoard and to a W&B server on loopback: `tracking [STEPS]`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import STAFFEL
from support.lab import Lab
from support.wandb_server import serving
from support.written_run import WrittenRun

from staffel.run.events import Finished

COSTS = ("step", "data", "forward", "backward", "gradients", "optimizer", "between")


def write_steps(written, steps):
    with written.run.metrics.path.open("w") as file:
        for step in range(1, steps + 1):
            names = ("loss", "grad_norm", "lr", "mfu", "peak_memory_gib", *(f"{name}_seconds" for name in COSTS))
            line = {"step": step, "attempt": 1 + step // 10_000, "time": time.time()}
            file.write(json.dumps(line | dict.fromkeys(names, 1 / step)) + "\n")
    written.submission.record(Finished(attempt=line["attempt"], step=steps))


def measure(label, *arguments, **variables):
    """The client's own process counts too."""
    peak_bytes, cpu_seconds = 0, {}
    with psutil.Popen([STAFFEL, "sync", *arguments], env=os.environ | variables, stdout=subprocess.DEVNULL) as sync:
        while sync.poll() is None:
            try:
                family = [sync, *sync.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
                cpu_seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
            except psutil.Error:
                continue
            time.sleep(0.1)
    assert sync.returncode == 0
    print(f"{label}: {sum(cpu_seconds.values()):.0f} CPU seconds, {peak_bytes / 1e6:.0f} MB", flush=True)


def main(work, steps):
    work.mkdir(parents=True)
    with pytest.MonkeyPatch.context() as patch, serving(patch, work) as server:
        written = WrittenRun(Lab(work), work / "run")
        write_steps(written, steps)
        for label in ("TensorBoard", "TensorBoard again"):
            measure(label, written.path, "--tensorboard", work / "tb", WANDB_MODE="disabled")
        for label in ("W&B", "W&B again"):
            measure(label, written.path)
        assert [step for step, _ in server.only_run.series()] == list(range(1, steps + 1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1_000_000)
