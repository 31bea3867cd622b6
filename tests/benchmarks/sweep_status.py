"""`status` on a sweep of 200 runs: python -m benchmarks.sweep_status DIRECTORY [ROUNDS]"""

import compileall
import os
import statistics
import sys
from pathlib import Path

from benchmarks.pairs import timed
from benchmarks.status import processor_seconds
from support import ROOT, staffel
from support.lab import Lab
from support.synthetic_run import path_with_squeue
from support.synthetic_sweep import SyntheticSweep

from staffel.run.scores import Score, append_scores

RUNS, STEPS, SAVE_EVERY, SCORE_EVERY, TASKS = 200, 20_000, 500, 5000, 6
# How many runs have finished, and how many are running. The others wait for their turn.
MOMENTS = {"begun": (0, 20), "halfway": (90, 20), "all-running": (0, 200), "finished": (200, 0)}


def train(it, number, last_step, histories):
    it.start_job(last_step * 2 + 60, str(2 * number + 1), successor=str(2 * number + 2))
    # Runs of one length share a file of metrics, to spare the disk.
    if last_step in histories:
        os.link(histories[last_step], it.run.metrics.path)
    else:
        histories[last_step] = it.train(range(1, last_step + 1), seconds=2.0).run.metrics.path
    for step in range(SAVE_EVERY, last_step + 1, SAVE_EVERY):
        if step + 3 * SAVE_EVERY > last_step:
            it.save(step, files=64)
        else:
            it.record(0, "saved", attempt=1, step=step, bytes=1, seconds=20.0)
            it.record(0, "pruned", attempt=1, steps=[step])
    steps = range(SCORE_EVERY, last_step + 1, SCORE_EVERY)
    append_scores(it.run, [Score(step, f"task{task}", "acc", 0.5) for step in steps for task in range(TASKS)])


def make_sweep(lab, path, finished, running):
    sweep, histories = SyntheticSweep(lab, path, STEPS), {}
    for number in range(RUNS):
        it = sweep.add(f"run{number}")
        if number < finished + running:
            train(it, number, STEPS if number < finished else STEPS // 2 + 900, histories)
        if number < finished:
            it.end(0, "finished")
    return sweep


def measure(sweep, rounds):
    environment = os.environ | {"PATH": path_with_squeue(sweep.path)}
    (asked := sweep.path / "asked").touch()
    before = processor_seconds()
    seconds = [timed(lambda: staffel("status", sweep.path, env=environment)) for _ in range(rounds)]
    used, questions = (processor_seconds() - before) / rounds, len(asked.read_text().splitlines()) / rounds
    wall = f"{statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}"
    return f"{wall} ({used:.2f} s of processor time), {questions:g} calls of squeue"


def main(directory, rounds=7):
    (directory := Path(directory).resolve()).mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(ROOT / "src", quiet=1)
    os.environ["XDG_STATE_HOME"], lab = str(directory), Lab(directory)
    for name, counts in MOMENTS.items():
        print(f"{name}: {measure(make_sweep(lab, directory / name, *counts), int(rounds))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
