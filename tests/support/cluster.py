"""Starts the Slurm test cluster, and runs commands inside it."""

import subprocess
from contextlib import contextmanager

from support import ROOT, staffel, staffel_json, wait_for

SCRIPT = str(ROOT / "slurm/testcluster")


class Cluster:
    def __init__(self, directory):
        self.prefix = ("env", f"STAFFEL_TESTCLUSTER={directory}", SCRIPT)

    def control(self, *arguments):
        done = subprocess.run([*self.prefix, *map(str, arguments)], capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def run(self, *command):
        return self.control("run", *command)

    def staffel(self, *arguments, **options):
        return staffel(*arguments, prefix=(*self.prefix, "run"), **options)

    def json(self, *arguments, **options):
        return staffel_json(*arguments, prefix=(*self.prefix, "run"), **options)

    def job(self, job_id, field):
        """Return one of squeue's fields for a job."""
        return self.run("squeue", "-h", "-t", "all", "-j", job_id, "-O", f"{field}:500")

    def jobs(self):
        return self.run("squeue", "-h", "-o", "%i").split()

    def await_idle(self):
        """Wait until the queue is empty and all nodes are idle, so that the next job gets the first nodes."""
        wait_for(lambda: not self.jobs() and self.run("sinfo", "-h", "-o", "%T") == "idle")

    @contextmanager
    def started(self, shape="test"):
        self.control("up", "--shape", shape)
        try:
            yield self
        finally:
            self.control("down")
