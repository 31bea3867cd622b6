"""A real run on the test cluster, as a person sees it from outside."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from staffel.run.checkpoints import committed
from staffel.run.directory import Run
from support import events, series, wait_for

# Dropout is on, so that a resume with a wrong random stream shows.
TRAINING = ("model.dropout=0.1", "model.layers=2", "train.micro_batch=12", "validation.every_steps=20")


class Scene:
    def __init__(self, cluster, lab, directory, steps=40):
        self.cluster, self.lab, self.directory = cluster, lab, directory
        self.training = (*TRAINING, f"train.steps={steps}")
        self.run = Run(directory / "run")

    def submit(self, *overrides, pause_seconds=0.3, **options):
        """Until `finish`, each step pauses, so that there is time to strike."""
        self.plant("pause_seconds", pause_seconds)
        planted = (f"env.PYTHONPATH={Path(__file__).with_name('planted')}", f"env.PLANTED={self.directory}")
        # All nodes share the machine's two cores.
        planted += ("env.OMP_NUM_THREADS=1",)
        job = ("site=testcluster", "job.nodes=2", "job.retries=2", "job.hang_timeout=8s", f"run_dir={self.run.path}")
        return self.cluster.json("submit", self.lab.spec, *self.training, *job, *planted, *overrides, **options)

    def plant(self, name, number):
        (self.directory / name).write_text(str(number))

    def status(self):
        return self.cluster.json("status", self.run.path)

    def events(self, name):
        return events(self.run, name)

    def last(self, name):
        return self.events(name)[-1]

    def await_event(self, name, seconds=150, **fields):
        """The next one."""
        known = len(self.events(name))
        return self.await_more(name, known, seconds, **fields)

    def await_more(self, name, known, seconds=150, **fields):
        def found():
            return next((each for each in self.events(name)[known:] if fields.items() <= each.items()), None)

        return wait_for(lambda: found() or self._refuse_end(), seconds)

    def await_training(self):
        """Until an attempt that has met no fault yet has committed a checkpoint."""

        def has_saved():
            ended = {each["attempt"] for each in self.events("setback")}
            saves = self.events("saved")
            return saves and saves[-1]["attempt"] == self.run.last_attempt() not in ended

        wait_for(lambda: has_saved() or self._refuse_end(), 200)

    def await_end(self):
        submission = self.run.last_submission()
        wait_for(lambda: any(event["event"] == "ended" for event in submission.events()), 300)
        self.check_nothing_is_left()
        return self.status()

    def finish(self):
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
        """Of this run alone, and so started by this test."""
        found = []
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or []
            if any(f"{self.run.path}/submissions/" in each for each in words) and word in " ".join(words):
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

    def _refuse_end(self):
        ended = [event for event in self.run.last_submission().events() if event["event"] == "ended"]
        assert not ended, ended
