"""`staffel shuffle` against `staffel stage` of the same bytes: python -m benchmarks.shuffling DIRECTORY [PAIRS]

It needs 50 GB of disk.
"""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from benchmarks.pairs import compare
from benchmarks.staging import command
from support import STAFFEL

from staffel.data.tokenfile import write_index

SHARDS = 8


def write_corpus(directory, size, median_tokens):
    """Document lengths are log-normal, as on the web."""
    Path(directory).mkdir()
    chance, tokens = np.random.default_rng(0), size // SHARDS // 2
    for shard in range(SHARDS):
        lengths = chance.lognormal(np.log(median_tokens), 1, tokens // median_tokens).astype("<i4") + 1
        lengths = lengths[np.cumsum(lengths) <= tokens]
        write_index(Path(f"{directory}/{shard}.idx"), io.BytesIO(lengths.tobytes()), "uint16")
        with Path(f"{directory}/{shard}.bin").open("wb") as file:
            for part in np.array_split(lengths, 64):
                file.write(chance.bytes(2 * int(part.sum())))


def clear():
    shutil.rmtree("target", ignore_errors=True)
    os.sync()


def peak_megabytes(source):
    """The peak that the kernel reports would include this process's, which a child has until its exec."""
    clear()
    program = (
        "import atexit, re; "
        "atexit.register(lambda: print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])); "
        "from staffel.cli.main import staffel; staffel()"
    )
    words = [sys.executable, "-c", program, "shuffle", source, "--output=target/all"]
    return int(subprocess.run(words, check=True, capture_output=True, text=True).stdout.split()[-1]) / 1000


def main(directory, pairs=5):
    Path(directory).mkdir(parents=True)
    os.chdir(directory)
    corpora = {"tenth": (2 * 10**8, 500), "web": (2 * 10**9, 500), "short": (2 * 10**9, 50)}
    for name, shape in corpora.items():
        write_corpus(name, *shape)
    for name in ("web", "short"):
        staging = command(STAFFEL, "stage", name, "target")
        shuffling = command(STAFFEL, "shuffle", name, "--output=target/all")
        compare(f"2 GB with a median of {corpora[name][1]} tokens, staging", staging, shuffling, int(pairs), clear)
    write_corpus("tenfold", 2 * 10**10, 500)
    for name, size in {"tenth": "0.2", "web": "2", "tenfold": "20"}.items():
        print(f"peak memory for {size} GB: {peak_megabytes(name):.0f} MB")
    clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
