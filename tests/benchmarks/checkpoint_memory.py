"""The host memory that a save and a load of 1 GB take: python -m benchmarks.checkpoint_memory DIRECTORY

Each figure is how far a rank's resident memory rises, over the rank's own share of the checkpoint. The live tensors,
which a GPU would hold, are resident before. gloo's buffers count too, although NCCL's would be on the GPU.
"""

import ctypes
import os
import re
import sys
from functools import partial
from pathlib import Path

from benchmarks.saving import MODEL
from support import events
from support.lab import Lab

from staffel.run.files.journal import Journal


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def rise_bytes(work):
    """Run `work`, and return how far the resident memory rose above what it was."""
    # Freed memory that the allocator has kept would hide a rise.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before


def plant(journal):
    from staffel.train import rank
    from staffel.train.checkpoint import saver

    def measured(action, work):
        def measuring(*arguments):
            journal.append(
                {"action": action, "bytes": rise_bytes(partial(work, *arguments)), "rank": os.environ["RANK"]}
            )

        return measuring

    saver.Saver.save_last_and_wait, rank.restore = (
        measured("save", saver.Saver.save_last_and_wait),
        measured("load", rank.restore),
    )


def main(directory):
    # By its name, so that the ranks can import it.
    from benchmarks.checkpoint_memory import plant

    (directory := Path(directory).absolute()).mkdir(parents=True)
    lab = Lab(directory)
    for ranks in (1, 4):
        journal = Journal(directory / f"rises-{ranks}.jsonl")
        sizes = (f"job.ranks_per_node={ranks}", "train={global_batch: 4, micro_batch: 1, steps: 1}")
        run = lab.train(MODEL, *sizes, "parallel.bucket_parameters=1e8", rank_fault=partial(plant, journal))
        lab.resume(run, "train.steps=2", rank_fault=partial(plant, journal))
        share_bytes = events(run, "saved")[0]["bytes"] / ranks
        for action in ("save", "load"):
            most = max(line["bytes"] for line in journal.read() if line["action"] == action)
            print(
                f"DP{ranks} {action}: {most / share_bytes:.2f} times a share of {share_bytes / 1e6:.0f} MB", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
