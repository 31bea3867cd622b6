"""A few sequences of the state machine in `support/lifecycle`. The benchmark `lifecycle` runs a thousand."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
def test_no_order_of_commands_jobs_and_mishaps_breaks_an_invariant(tmp_path):
    # In a process of its own, since it forks, and patches the supervisor for good.
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    command = [sys.executable, "-m", "support.lifecycle", tmp_path, "0", "25"]
    found = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))
    assert found["faults"] == {}, f"Each seed's story.txt is under {tmp_path}."
    counts = found["counts"]
    assert min(counts["submit exits 0"], counts["submit exits 2"], counts["starts of ranks"]) > 25
