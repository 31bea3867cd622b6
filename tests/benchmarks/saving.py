"""What a routine save of 1 GB costs two data-parallel ranks: python -m benchmarks.saving DIRECTORY [COMMIT] [PAIRS]

It compares this checkout with another commit, by default the last whose routine saves were cut to their layout. Both
go through `submit`, and are measured by their metrics alone. The first save of each run is left out.
"""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.pairs import in_turn, show
from support import ROOT, STAFFEL, series
from support.lab import Lab

from staffel.run.directory import Run

MODEL = "model={layers: 16, hidden: 512, ffn: 1408, heads: 8, vocab: 36000}"
SIZES = ("job.ranks_per_node=2", "train={global_batch: 2, micro_batch: 1}", "parallel.bucket_parameters=1e8")
EVERY, SAVES = 4, 6


def seconds_a_save(lab, source):
    """Return how long a save holds up the training thread, and how much time the steps lose to it in all."""
    run = Run(lab.new_run_dir())
    cadence = (f"train.steps={EVERY * (SAVES + 1)}", f"checkpoint={{every_steps: {EVERY}, keep_last: 1}}")
    command = [STAFFEL, "submit", lab.spec, MODEL, *SIZES, *cadence, "validation.every_steps=0", f"run_dir={run.path}"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, check=True, capture_output=True)
    between = series(run, "between_seconds")
    whole = [0, *(later - earlier for earlier, later in itertools.pairwise(series(run, "time")))]
    shutil.rmtree(run.path)

    def beyond_the_usual(seconds):
        """The machine's speed drifts, so the steps after a save are held against the steps just before it."""
        half = EVERY // 2
        saves = range(2 * EVERY, len(seconds), EVERY)
        return statistics.median(sum(seconds[at : at + half]) - sum(seconds[at - half : at]) for at in saves)

    return beyond_the_usual(between), beyond_the_usual(whole)


def main(directory, commit="49331c1", pairs=3):
    (other := Path(directory).absolute() / "other").mkdir(parents=True)
    files = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
    subprocess.run(["tar", "-x", "-C", other], input=files, check=True)
    lab = Lab(other.parent)
    ours, theirs = in_turn([partial(seconds_a_save, lab, root / "src") for root in (ROOT, other)], pairs)
    for number, title in enumerate(("The training thread's stall", "All the time that the steps lose")):
        show(f"{title}, against {commit}", [each[number] for each in ours], [each[number] for each in theirs])


if __name__ == "__main__":
    main(*sys.argv[1:])
