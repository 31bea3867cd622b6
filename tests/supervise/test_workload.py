"""A toy workload, registered here, goes through submit, a failure, a restart and a resume with no edit to Staffel."""

import signal
import subprocess
import sys
from unittest import mock

import pytest

from staffel.errors import InputError
from staffel.supervise.job.supervisor import supervise
from staffel.workloads import registry
from staffel.workloads.contract import Ending, Progress, Workload

# It counts in a file, which is its checkpoint too, and crashes once, after step 2.
COUNTER = """
import pathlib, sys
count, steps = pathlib.Path(sys.argv[1]), int(sys.argv[2])
for step in range(len(count.read_text().split()) + 1 if count.exists() else 1, steps + 1):
    with count.open("a") as file:
        print(step, file=file)
    if step == 2:
        sys.exit(3)
"""


class Counter(Workload):
    steps = 4

    @property
    def count(self):
        return self.submission.run.path / "count"

    def command(self, python):
        return [python, "-S", "-c", COUNTER, str(self.count), str(self.steps)]

    def last_step(self):
        return len(self.count.read_text().split()) if self.count.exists() else 0

    newest_checkpoint_step = last_step

    def progress(self, attempt):
        return Progress(self.last_step(), self.last_step())

    def request_stop(self, attempt, by_epoch_seconds):
        pass

    def outcome(self, attempt):
        return Ending("finished") if self.last_step() == self.steps else None


@pytest.fixture
def counter():
    with mock.patch.dict(registry.WORKLOADS):
        registry.register_workload("counter", Counter)
        yield


def run_job(submission):
    """Supervise the script's own rank command in this process, which alone knows the workload."""
    setup = submission.script.read_text().rpartition("export STAFFEL_INHERITED")[0]
    words = subprocess.check_output(["bash", "-c", setup + 'printf "%s\\0" "${ranks[@]}"'], text=True).split("\0")[:-1]
    with mock.patch.object(signal, "signal"):
        return supervise(submission, words, {})


def test_a_registered_workload_is_started_restarted_and_resumed(lab, counter, monkeypatch):
    submission = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}", "workload.name=counter", "job.retries=1")
    assert run_job(submission) == 0
    (failure,) = [event for event in submission.events() if event["event"] == "setback"]
    assert (failure["step"], failure["saved_step"]) == (2, 2)
    assert submission.events()[-1]["state"] == "finished"

    monkeypatch.setattr(Counter, "steps", 6)
    assert run_job(lab.freeze(submission.run.path, "train.steps=11")) == 0
    assert Counter(submission).count.read_text().split() == list("123456")


def test_an_unknown_workload_is_refused_and_the_known_ones_are_named(lab, counter):
    with pytest.raises(InputError, match=r"'countr'.*counter, megatron"):
        lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}", "workload.name=countr")


def test_a_spec_that_was_stored_without_a_workload_runs_staffels_trainer(lab):
    submission = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}")
    submission.write("spec", {key: value for key, value in submission.read("spec").items() if key != "workload"})
    assert "staffel.train" in registry.workload_for(submission).command("python")


def test_the_supervisor_imports_no_trainer():
    code = "import sys, staffel.supervise.job.supervisor, staffel.supervise.agents.agent_main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [name for name in loaded if name.endswith(("schema.trainer", "schema.lora")) or "megatron" in name]
