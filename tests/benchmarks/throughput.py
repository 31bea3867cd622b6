"""Tokens a second for Teuken at 1/16 width, against the baselines: python -m benchmarks.throughput DIRECTORY [PAIRS]

Staffel runs whole, from `submit` to its logs, and is timed from one line of its metrics to the next.
"""

import dataclasses
import itertools
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.pairs import in_turn, show
from support import series
from support.local_job import NARROW_TEUKEN, LocalJob

from staffel.cluster.environment import exports
from staffel.workloads.megatron.rank_program import gpu_exports

# The first step warms up, and is not timed.
STEPS = 4


def median_step_seconds(run, steps):
    """Return the median time of steps 2 to `steps`, with everything that the loop does between them."""
    times = series(run, "time")[:steps]
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def staffel_seconds(job, steps=STEPS):
    shutil.rmtree(job.directory / "run", ignore_errors=True)
    return median_step_seconds(job.train("run", steps), steps)


def baseline_seconds(kind, job, steps=STEPS):
    """Return a baseline's median step time, on the job's tokens and cores, and with its variables."""
    spec, tokens = job.spec, job.token_file()
    (spec_path := job.directory / "spec.json").write_text(json.dumps(dataclasses.asdict(spec)))
    of_trainer = list(gpu_exports(spec)) if spec.on_gpus else []
    variables = {
        export.name: export.value for export in exports(spec, job.pins, of_trainer) if export.value is not None
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    program = [sys.executable, "-W", "ignore", "-m", "benchmarks.baselines", kind, spec_path, tokens, str(steps)]
    with (log_path := job.directory / f"{kind}.log").open("w") as log:
        ranks = [
            subprocess.Popen(
                ["taskset", "-c", ",".join(map(str, pin.cores)), *program],
                env=os.environ | variables | {"RANK": str(pin.local_rank), "WORLD_SIZE": str(spec.ranks)},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            for pin in job.pins
        ]
    printed = [rank.communicate()[0] for rank in ranks][-1]
    assert ranks[-1].returncode == 0, f"The {kind} baseline failed.\n{log_path.read_text()[-3000:]}"
    return statistics.median(json.loads(printed.splitlines()[-1])[1:])


def main(directory, pairs=5):
    for stages, kinds in ((2, ["megatron"]), (1, ["megatron", "transformers"])):
        job = LocalJob(NARROW_TEUKEN, Path(directory).absolute(), (f"parallel.pipeline={stages}",))
        baselines = [partial(baseline_seconds, kind, job) for kind in kinds]
        ours, *others = in_turn([partial(staffel_seconds, job), *baselines], pairs)
        print(f"PP{stages}: {job.spec.tokens_per_step / statistics.median(ours):.0f} tokens a second")
        for kind, theirs in zip(kinds, others, strict=True):
            show(f"  against {kind}", ours, theirs)


if __name__ == "__main__":
    main(*sys.argv[1:])
