"""Many sequences of the state machine of a run's life: python -m benchmarks.lifecycle DIRECTORY [COUNT] [FIRST_SEED]"""

import itertools
import json
import os
import subprocess
import sys
import time
from collections import Counter


def main(directory, count="1000", first_seed="0"):
    started, workers = time.monotonic(), min(len(os.sched_getaffinity(0)), int(count))
    bounds = [int(first_seed) + int(count) * worker // workers for worker in range(workers + 1)]
    command = [sys.executable, "-m", "support.lifecycle", directory]
    processes = [
        subprocess.Popen([*command, str(first), str(end - first)], stdout=subprocess.PIPE)
        for first, end in itertools.pairwise(bounds)
    ]
    counts, faults = Counter(), {}
    for process in processes:
        found = json.loads(process.communicate()[0])
        counts.update(found["counts"])
        faults |= found["faults"]
    for name, number in sorted(counts.items()):
        print(f"{number:8,}  {name}")
    print(
        f"{int(count):,} sequences in {time.monotonic() - started:.0f} s. Seeds with a fault: {list(faults) or 'none'}"
    )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
