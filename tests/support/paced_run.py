"""Runs `paced_script.py` on the test cluster, with one rank a node."""

import json
import sys
from pathlib import Path

from support.flexible_run import FlexibleRun


class PacedRun(FlexibleRun):
    def __init__(self, cluster, directory, steps):
        super().__init__(cluster, None, directory, steps)
        self.steps = steps

    def submit(self, *overrides, work=0.8, start=0, save=0):
        options = [f"--steps={self.steps}", f"--work={work}", f"--start={start}", f"--save={save}"]
        workload = {
            "command": [sys.executable, "-S", str(Path(__file__).with_name("paced_script.py")), *options],
            "directory": str(self.directory),
            "progress": r"step (?P<step>\d+) loss (?P<loss>\S+)$",
            "saved": r"saved (?P<step>\d+)",
            "steps": self.steps,
            "stop_signal": "TERM",
            "resizable": True,
        }
        job = {"nodes": 4, "ranks_per_node": 1, "python": sys.executable}
        spec = {"site": "testcluster", "run_dir": str(self.run.path), "workload": workload, "job": job}
        (path := self.directory / "spec.yaml").write_text(json.dumps(spec))
        return self.cluster.json("submit", path, *overrides)

    def sizes_so_far(self):
        return [len(launch["nodes"]) for launch in self.events("launched")]
