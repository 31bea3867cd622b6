"""`compare` on 200 runs of 10,000 steps: python -m benchmarks.comparison DIRECTORY [ROUNDS]"""

import compileall
import statistics
import sys
from pathlib import Path

from benchmarks.pairs import timed
from support import ROOT, staffel
from support.lab import Lab
from support.validated_run import ValidatedRun

RATES, SEEDS, STEPS, VALIDATIONS = 50, 4, 10_000, 20


def main(directory, rounds=5):
    lab = Lab(directory)
    for rate in range(1, RATES + 1):
        for seed in range(SEEDS):
            keys = (f"optim.lr={rate}e-3", f"train.seed={seed}", f"train.steps={STEPS}")
            steps = range(STEPS, 0, -STEPS // VALIDATIONS)
            run = ValidatedRun(lab, directory / "runs" / f"{rate}-{seed}", *keys)
            run.finish({step: 2 + rate / 100 + seed / 1000 + 8 / step**0.5 for step in steps})
    compileall.compile_dir(ROOT / "src", quiet=1)
    assert "1-0 (mean of 4 seeds) is 0.0100" in staffel("compare", directory / "runs").stdout
    seconds = [timed(lambda: staffel("compare", directory / "runs")) for _ in range(int(rounds))]
    print(f"compare: {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
