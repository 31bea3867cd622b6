"""The report of a million steps: python -m benchmarks.report DIRECTORY [STEPS]

The run is scripted, with all of a real line's fields, 40 jobs, their failures, and one spike.
"""

import os
import subprocess
import sys
from pathlib import Path

from support import STAFFEL
from support.synthetic_history import write_eventful_run


def main(directory, steps=1_000_000):
    (directory := Path(directory).resolve()).mkdir(parents=True)
    for count in (int(steps) // 10, int(steps)):
        run = write_eventful_run(directory / str(count), count, jobs=40, spikes={count * 2 // 3: 1.5}).run
        page = directory / f"{count}.html"
        process = subprocess.Popen([STAFFEL, "report", run.path, "--output", page], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        print(
            f"{count:9,} steps, {run.metrics.path.stat().st_size / 1e6:4.0f} MB of metrics: "
            f"{usage.ru_utime + usage.ru_stime:4.1f} s of CPU, {usage.ru_maxrss / 1024:3.0f} MiB of memory, "
            f"a page of {page.stat().st_size / 1e6:.2f} MB"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
