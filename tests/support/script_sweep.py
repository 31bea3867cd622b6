"""Sweeps a script that starts at once and ends when it is told to, so that a test decides who has a job."""

import os
import signal
import subprocess
import sys

from staffel.run.sweep import Sweep
from support import STAFFEL, events, wait_for

# It notes each start, and then waits for a file that is named after its value and holds its exit status.
SCRIPT = """\
import os, signal, sys, time
from pathlib import Path

value = os.environ["VALUE"]
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
with open("starts", "a") as starts:
    print(value, os.environ.get("FROM_THE_SHELL"), file=starts)
print("step", len(Path("starts").read_text().splitlines()), "loss 2", flush=True)
while not (end := next((path for path in (Path(f"end-{value}"), Path("end-all")) if path.exists()), None)):
    time.sleep(0.05)
if end.read_text() == "fail":
    raise ZeroDivisionError
print("step 100 loss 1")
"""
SPEC = """\
workload:
  command: [{python}, train.py, --out, "${{run_dir}}/out"]
  directory: {directory}
  progress: 'step (?P<step>\\d+) loss (?P<loss>\\S+)$'
  steps: 100
  stop_signal: TERM
site: {site}
job: {{retries: 0, ranks_per_node: 1, python: {python}, skip_checks: [matmul, all-reduce]}}
"""


class ScriptSweep:
    def __init__(self, directory, site="local", prefix=()):
        self.directory, self.path, self.spec, self.prefix = directory, directory / "sweep", directory / "a.yaml", prefix
        (directory / "train.py").write_text(SCRIPT)
        self.spec.write_text(SPEC.format(python=sys.executable, directory=directory, site=site))

    def arguments(self, values, *others):
        return ("sweep", self.spec, f"env.VALUE={values}", "--dir", self.path, *others)

    def in_background(self, *arguments):
        """Start the command in a process group of its own, as a terminal's shell does."""
        # The test cluster passes Ctrl-C on only if its input is a terminal.
        _, terminal = os.openpty()
        return subprocess.Popen(
            [*self.prefix, STAFFEL, *map(str, arguments)],
            stdin=terminal,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def run(self, value):
        return Sweep(self.path).run(f"VALUE-{value}")

    def end(self, value, how="well"):
        (draft := self.directory / "draft").write_text(how)
        draft.rename(self.directory / f"end-{value}")

    @property
    def starts(self):
        path = self.directory / "starts"
        return [line.split()[0] for line in path.read_text().splitlines()] if path.exists() else []

    def await_starts(self, count):
        wait_for(lambda: len(self.starts) >= count)

    def await_end(self, value):
        return wait_for(lambda: events(self.run(value), "ended"))[-1]["state"]
