"""`submit teuken7b --dry-run` against Python importing omegaconf: python -m benchmarks.dry_run DIRECTORY [PAIRS]"""

import compileall
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.pairs import in_turn, timed
from support import ROOT


def main(_directory, pairs=21):
    # As pip does, and has done for omegaconf.
    compileall.compile_dir(ROOT / "src", quiet=1)
    commands = [
        [Path(sys.executable).with_name("submit"), "teuken7b", "--dry-run"],
        [sys.executable, "-c", "import omegaconf"],
    ]
    runs = [partial(subprocess.run, command, check=True, capture_output=True) for command in commands]
    ours, floor = in_turn([partial(timed, run) for run in runs], pairs)
    ratios = [one / other for one, other in zip(ours, floor, strict=True)]
    medians = f"{statistics.median(ours):.3f} s against {statistics.median(floor):.3f} s"
    print(f"{statistics.median(ratios):.2f} times as long, from {min(ratios):.2f} to {max(ratios):.2f} ({medians})")


if __name__ == "__main__":
    main(*sys.argv[1:])
