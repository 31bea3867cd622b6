"""Makes runs with a real submission and a synthetic past, for what would take months and 512 GPUs to happen."""

import json
import os
import shutil
import time

from click.testing import CliRunner

from staffel.cli.main import staffel
from staffel.run import registry
from staffel.run.checkpoints.manifest import Manifest
from staffel.run.directory import Attempt, Run

HOUR, DAY = 3600, 86400
TOKENS_PER_STEP = 24 * 32
_TEMPLATES = {}


def command(*arguments, status=0, **options):
    """Run a `staffel` command in this process, which is faster, and return its output."""
    result = CliRunner(**options).invoke(staffel, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


class SyntheticRun:
    """A run whose past the test writes. `ago` is in seconds. A script stands in for squeue: see `slurm_says`."""

    def __init__(self, lab, path, ago=DAY, **changes):
        if lab not in _TEMPLATES:
            _TEMPLATES[lab] = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}")
        self.run, self.now, self._template = Run(path), time.time(), _TEMPLATES[lab]
        self.run.create()
        self.attempt, self.job_id = 0, None
        self._changes = {"name": path.name, "site.scheduler": "slurm", "train.steps": 100_000}
        self.submit(ago, **changes)
        registry.remember(path.name, self.run)

    def submit(self, ago, user="ada", **changes):
        """Add a submission. `changes` are keys of the spec, with `__` for the dots."""
        last = self.run.last_submission()
        self.submission = self.run.submission(last.number + 1 if last else 1)
        shutil.copytree(
            self._template.path, self.submission.path, ignore=shutil.ignore_patterns("code", "identity.json")
        )
        self._changes |= {key.replace("__", "."): value for key, value in changes.items()}
        spec = self.submission.read("spec")
        for key, value in self._changes.items():
            *sections, name = key.split(".")
            place = spec
            for section in sections:
                place = place[section]
            place[name] = value
        self.submission.write("spec", spec)
        self.record(ago, "submitted", script=str(self.submission.script), changes=[], user=user, from_step=None)

    def record(self, ago, event, **fields):
        self.run.events.append({"time": self.now - ago, "event": event, "submission": self.submission.number, **fields})

    def start_job(self, ago, job_id="1", nodes=("n1",), successor="2"):
        self.job_id = job_id
        self.record(ago, "queued", job_id=job_id, after=[])
        self.record(ago, "job", job_id=job_id, host=nodes[0], nodes=",".join(nodes))
        self.start_attempt(ago, nodes)
        self.slurm_says((job_id, "RUNNING", "None"), *([(successor, "PENDING", "Dependency")] if successor else []))
        return self

    def start_attempt(self, ago, nodes=("n1",)):
        self.attempt += 1
        self.run.attempt_path(self.attempt).mkdir()
        self.record(ago, "attempt", attempt=self.attempt, job_id=self.job_id)
        self.record(ago, "launched", attempt=self.attempt, task="train", nodes=list(nodes))

    def train(self, steps, ago=0, seconds=10.0, loss=lambda step: 2 + 8 / step**0.5, validate_every=1000):
        """Write the metrics of these steps. `ago` is when the last one ended."""
        parts = ("data", "forward", "backward", "optimizer", "between")
        same = {"attempt": self.attempt, "grad_norm": 0.31415926535, "lr": 0.000299876543, "step_seconds": seconds}
        same |= {"tokens_per_second": TOKENS_PER_STEP / seconds, "mfu": 0.4321, "peak_memory_gib": 36.1234}
        rest = json.dumps(same | {f"{part}_seconds": 0.1234 for part in parts})[1:-1]
        with self.run.metrics.path.open("a") as file:
            for step in steps:
                when = self.now - ago - (steps[-1] - step) * seconds
                validation = "" if step % validate_every else f', "validation_loss": {loss(step) + 0.5}'
                own = f'"step": {step}, "loss": {loss(step)}, "tokens": {step * TOKENS_PER_STEP}, "time": {when:.3f}'
                file.write(f"{{{own}, {rest}{validation}}}\n")
        return self

    def save(self, step, ago=0, size=1000, files=1):
        (path := self.run.checkpoints / f"step_{step:07}").mkdir()
        names = {f"__{number}_0.distcp": {"bytes": 0, "crc32": 0} for number in range(files)}
        for name in names:
            (path / name).touch()
        Manifest(step, False, 1, step * TOKENS_PER_STEP, {}, [], {}, names).write(path)
        if self.attempt:
            self.record(ago, "saved", attempt=self.attempt, step=step, bytes=size, seconds=20.0)
        return path

    def fail(self, ago, cause, detail, step=0, ranks=()):
        verdict = {"cause": cause, "detail": detail, "retry": "yes", "culprits": [], "ranks": ranks, "proven": False}
        place = {"job_id": self.job_id, "attempt": self.attempt, "step": step}
        self.record(ago, "setback", **place, saved_step=None, is_rollback=False, **verdict)

    def end(self, ago, state, cause=None, detail=None):
        self.record(ago, "ended", state=state, cause=cause, detail=detail)
        self.slurm_says()

    def job_ends_in(self, seconds):
        Attempt(self.submission, self.attempt).set_deadline(self.now + seconds)

    def slurm_says(self, *jobs):
        """Set the jobs that squeue lists. Each is an id, a state, a reason and perhaps the seconds until its start."""
        rows = []
        for job_id, state, reason, *start in jobs:
            when = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(self.now + start[0])) if start else "N/A"
            rows.append(f"{job_id}|{state}|{reason}|{when}|{self.submission.script}\n")
        (self.run.path / "queue").write_text("".join(rows))

    def log(self, rank, text):
        with self.run.rank_log(self.attempt, rank).open("a") as file:
            file.write(text)


def path_with_squeue(directory):
    """Return a PATH with a stand-in squeue for the runs in this directory. Each call adds a line to `asked`."""
    (directory / "bin").mkdir(parents=True)
    (script := directory / "bin/squeue").write_text(
        f'#!/bin/sh\necho "$*" >> {directory}/asked\ncat {directory}/*/queue 2> /dev/null\nexit 0\n'
    )
    script.chmod(0o755)
    return f"{script.parent}:{os.environ['PATH']}"


def lost_peer_traceback(rank):
    """Return gloo's traceback for a closed connection, with the details that differ from rank to rank."""
    lines = (
        "Traceback (most recent call last):",
        '  File "/scratch/code/staffel/train/loop.py", line 48, in run',
        "    result = self._trainer.step(step, batch)",
        '  File "/opt/torch/distributed/distributed_c10d.py", line 2810, in all_reduce',
        "    work.wait()",
        f"RuntimeError: [Rank {rank}] jwb{rank // 4:04}:{9000 + 7 * rank} at 12:{rank % 60:02}:07.{rank}: "
        f"Connection closed by peer [10.13.{rank // 200}.{rank % 200}]:{40000 + rank}",
        "Exception raised from recvBytes at /pytorch/Utils.hpp:678 (most recent call first):",
        f"frame #0: c10::Error::Error() + 0x98 (0x7f{rank * 2654435761 % 2**40:010x} in /opt/torch/lib/libc10.so)",
    )
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)
