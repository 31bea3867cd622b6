"""Submits a real run to the test cluster, and watches it from outside, as a user would."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from staffel.run.checkpoints import committed
from staffel.run.directory import Run
from staffel.run.events import Ended
from support import events, series, wait_for

# Dropout is on, so that a resume with a wrong random stream shows.
TRAINING = ("model.dropout=0.1", "model.layers=2", "train.micro_batch=12", "validation.every_steps=20")


class ClusterRun:
    """A two-node run on the test cluster, with access to its events and its processes."""

    def __init__(self, cluster, lab, directory, steps=40):
        self.cluster, self.lab, self.directory = cluster, lab, directory
        self.training = (*TRAINING, f"train.steps={steps}")
        self.run = Run(directory / "run")

    def submit(self, *overrides, pause_seconds=0.3, **options):
        """Submit the run. Each step pauses until `finish` is called, which leaves time to inject a fault."""
        self.plant("pause_seconds", pause_seconds)
        planted = (f"env.PYTHONPATH={Path(__file__).with_name('planted')}", f"env.PLANTED={self.directory}")
        # All nodes share the machine's two cores.
        planted += ("env.OMP_NUM_THREADS=1",)
        job = ("site=testcluster", "job.nodes=2", "job.retries=2", "job.hang_timeout=8s", f"run_dir={self.run.path}")
        return self.cluster.json("submit", self.lab.spec, *self.training, *job, *planted, *overrides, **options)

    def plant(self, name, number):
        """Set a value that the ranks read through `planted/sitecustomize.py`."""
        (self.directory / name).write_text(str(number))

    def status(self):
        return self.cluster.json("status", self.run.path)

    def events(self, name):
        return events(self.run, name)

    def last(self, name):
        return self.events(name)[-1]

    def await_event(self, name, seconds=150, **fields):
        """Wait for the next event of this kind that has these fields, and return it."""
        known = len(self.events(name))
        return self.await_more(name, known, seconds, **fields)

    def await_more(self, name, known, seconds=150, **fields):
        """Wait for such an event after the first `known` of its kind. Fail if the run ends first."""

        def found():
            return next((event for event in self.events(name)[known:] if fields.items() <= event.items()), None)

        return wait_for(lambda: found() or self._fail_if_ended(), seconds)

    def await_training(self):
        """Wait until an attempt that has not failed has committed a checkpoint."""

        def has_saved():
            failed = {failure["attempt"] for failure in self.events("setback")}
            saves = self.events("saved")
            return saves and saves[-1]["attempt"] == self.run.last_attempt() not in failed

        wait_for(lambda: has_saved() or self._fail_if_ended(), 200)

    def await_end(self):
        submission = self.run.last_submission()
        wait_for(lambda: submission.state().has_ended, 300)
        self.check_nothing_is_left()
        return self.status()

    def finish(self):
        """Let the run finish at full speed, and require the losses of an undisturbed run."""
        self.plant("pause_seconds", 0)
        status = self.await_end()
        assert status["state"] == "finished", status
        reference = self.lab.reference(*self.training, "job.ranks_per_node=2")
        assert series(self.run) == series(reference)
        assert series(self.run, "validation_loss") == series(reference, "validation_loss")
        assert committed.newest(self.run).step == status["step"]
        return status

    def check_nothing_is_left(self):
        wait_for(lambda: not self.cluster.jobs() and not self.processes(""), 60)

    def processes(self, word):
        """Return this run's processes that have `word` in their command line. This test has started them all."""
        found = []
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or []
            if any(f"{self.run.path}/submissions/" in part for part in words) and word in " ".join(words):
                found.append(process)
        return found

    def rank(self, number):
        wanted = {"RANK": str(number), "STAFFEL_ATTEMPT": str(self.run.last_attempt())}
        return wait_for(lambda: self._python_with("staffel.train", wanted))

    def supervisor(self):
        return wait_for(lambda: self._python_with("rank.sh", {"SLURM_JOB_ID": self.last("job")["job_id"]}))

    def agent(self, node):
        return wait_for(lambda: self._python_with("--agent", {"SLURMD_NODENAME": node}))

    def _python_with(self, word, variables):
        for process in self.processes(word):
            with suppress(psutil.Error):
                is_python = os.path.basename(process.cmdline()[0]).startswith("python")  # noqa: PTH119
                if is_python and variables.items() <= process.environ().items():
                    return process
        return None

    def _fail_if_ended(self):
        ended = self.run.last_submission().state().all(Ended)
        assert not ended, ended
