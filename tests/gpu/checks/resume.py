"""A run with dropout that is killed and resumed has the losses of an undisturbed one, bit for bit."""

from collections.abc import Iterator

from gpu.checks import Result
from gpu.machine import Machine
from support import events, largest_gap, series


def check(machine: Machine) -> Iterator[Result]:
    job = machine.small("train.deterministic=true", "model.dropout=0.1", "checkpoint.every_steps=5")
    killed = job.train_until("resume-killed", lambda run: events(run, "saved"))
    steps = len(series(killed)) + 10
    resumed, undisturbed = job.train("resume-killed", steps), job.train("resume-undisturbed", steps)
    assert events(resumed, "resumed"), "The killed run started afresh, and not from its checkpoint."
    gap, step = largest_gap(series(resumed)[:steps], series(undisturbed)[:steps]), events(resumed, "resumed")[0]["step"]
    yield Result(gap == 0, f"resumed from step {step}: {steps} losses differ by at most {gap:g}; allowed 0")
