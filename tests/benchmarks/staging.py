"""`staffel stage` against `rsync -a`, as whole commands: python -m benchmarks.staging DIRECTORY [PAIRS]"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.pairs import compare, timed
from support import STAFFEL

FILES, FILE_BYTES = 8, 250_000_000


def command(*words):
    return lambda: subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)


def against_rsync(title, target, pairs, *, fsync):
    def clear():
        shutil.rmtree(target, ignore_errors=True)
        os.sync()

    ours = command(STAFFEL, "stage", "source", target, "--fsync" if fsync else "--no-fsync")
    compare(title, ours, command("rsync", "-a", *["--fsync"] * fsync, "source/", target), pairs, clear)
    clear()


def main(directory, pairs=5):
    Path(directory, "source").mkdir(parents=True)
    os.chdir(directory)
    for number in range(FILES):
        Path(f"source/{number}").write_bytes(os.urandom(FILE_BYTES))
    against_rsync("to the disk, with fsync", "target", int(pairs), fsync=True)
    count = f"count={FILES * FILE_BYTES // 2**24}"
    floor = command("dd", "if=/dev/zero", "of=zeros", "bs=16M", count, "oflag=direct", "status=none")
    print(f"the disk alone takes {timed(floor):.2f} s for as many zeros")
    against_rsync("to the disk, without fsync", "target", int(pairs), fsync=False)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        against_rsync("to memory, with fsync", f"{memory}/target", int(pairs), fsync=True)

    for number in range(10_000):
        Path(f"many/{number // 100}").mkdir(parents=True, exist_ok=True)
        Path(f"many/{number // 100}/{number}").write_bytes(os.urandom(1000))
    (again := command(STAFFEL, "stage", "many", "copies"))()
    print(f"10,000 unchanged files: {statistics.median(timed(again) for _ in range(7)):.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
