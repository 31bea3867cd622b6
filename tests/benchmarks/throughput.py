"""Tokens a second for Teuken at 1/16 width, against the baselines: python -m benchmarks.throughput DIRECTORY [PAIRS]

Staffel runs whole, with its supervisor, its data and its logs, and is timed from one metrics line to the next.
"""

import dataclasses
import itertools
import json
import shutil
import socket
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.pairs import in_turn, show
from support import bare

# The first step warms up.
STEPS = 4


def staffel_seconds(spec, directory, steps=STEPS):
    shutil.rmtree(directory / "run", ignore_errors=True)
    times = [line["time"] for line in bare.train(spec, directory / "run", bare.has_done(steps)).metrics.read()]
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times[:steps]))


def baseline_seconds(kind, spec, directory, steps=STEPS):
    """On the same cores, with the same threads and variables."""
    (path := directory / "spec.json").write_text(json.dumps(dataclasses.asdict(spec)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(spec.ranks)}
    program = [sys.executable, "-W", "ignore", "-m", "benchmarks.baselines", kind, path, str(steps)]
    ranks = [
        subprocess.Popen(
            ["taskset", "-c", ",".join(map(str, pin.cores)), *program],
            env=bare.environment_of(spec) | meeting | {"RANK": str(pin.local_rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for pin in bare.pins_of(spec)
    ]
    printed = [rank.communicate()[0] for rank in ranks][-1]
    assert ranks[-1].returncode == 0, f"the {kind} baseline failed"
    return statistics.median(json.loads(printed.splitlines()[-1])[1:])


def main(directory, pairs=5):
    (directory := Path(directory)).mkdir(parents=True)
    for stages, kinds in ((2, ["megatron"]), (1, ["megatron", "transformers"])):
        spec = bare.local_spec(bare.NARROW_TEUKEN, on_gpu=False, stages=stages)
        baselines = [partial(baseline_seconds, kind, spec, directory) for kind in kinds]
        ours, *others = in_turn([partial(staffel_seconds, spec, directory), *baselines], pairs)
        print(f"PP{stages}: {spec.tokens_per_step / statistics.median(ours):.0f} tokens a second")
        for kind, theirs in zip(kinds, others, strict=True):
            show(f"  against {kind}", ours, theirs)


if __name__ == "__main__":
    main(*sys.argv[1:])
