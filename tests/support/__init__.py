"""Runs the `staffel` command and reads a run's records, for all tests."""

import json
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
STAFFEL = str(Path(sys.executable).with_name("staffel"))


def staffel(*arguments, status=0, prefix=(), timeout=300, **options):
    """Run the real command, and require its exit status."""
    command = [*prefix, STAFFEL, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def staffel_json(*arguments, **options):
    return json.loads(staffel(*arguments, "--json", **options).stdout)


def wait_for(condition, seconds=120, pause_seconds=0.05):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause_seconds)
    return found


def series(run, field="loss"):
    """Return a metric's value for each step. Of two lines for one step, the later counts."""
    by_step = {line["step"]: line for line in run.metrics.read()}
    return [line[field] for _, line in sorted(by_step.items()) if field in line]


def events(run, name):
    """Return the stored JSON of the run's events of this kind."""
    return [event for event in run.events.read() if event["event"] == name]


def largest_gap(values, others):
    return max(abs(one - other) for one, other in zip(values, others, strict=True))
