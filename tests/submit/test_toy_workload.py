"""A toy workload with keys of its own and no model or data, registered here, works with no edit to Staffel."""

import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner
from support import ROOT, events

from staffel import api
from staffel.cli.run.status import status
from staffel.cli.submit import submit
from staffel.cluster.scheduler.interface import LocalScheduler
from staffel.cluster.script import RankProgram
from staffel.errors import InputError, StorageError
from staffel.run.directory import Run
from staffel.spec.loading.derive import fill_launch_keys
from staffel.spec.loading.load import Schema
from staffel.spec.schema.keys import FIXED, FREE, REQUIRED, key, section
from staffel.spec.schema.launch import LaunchSpec
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.supervise.job.supervisor import supervise
from staffel.workloads import registry
from staffel.workloads.contract import AttemptProgress, Ending, Workload
from staffel.workloads.megatron.job import MegatronWorkload
from staffel.workloads.planner import WorkloadPlanner

SPEC = """\
site: local
run_dir: run
workload: {name: counter}
count: {to: 4}
job: {retries: 1}
"""
# It counts in a file, which is its checkpoint too, and crashes once, after step 2.
COUNTER = """
import pathlib, sys
count, steps, stride = pathlib.Path("count"), int(sys.argv[1]), int(sys.argv[2])
for step in range(len(count.read_text().split()) + 1 if count.exists() else 1, steps + 1):
    with count.open("a") as file:
        print(step * stride, file=file)
    if step == 2:
        sys.exit(3)
"""


@dataclass
class Count:
    to: int = key(REQUIRED, "The last step.", FREE, least=1)
    stride: int = key(1, "What each step adds.", FIXED)


@dataclass
class CounterSpec(LaunchSpec):
    count: Count = section(Count)  # noqa: RUF009


class CounterPlanner(WorkloadPlanner):
    schema = Schema(CounterSpec, fill_launch_keys)

    @property
    def steps(self):
        return self.spec.count.to

    def check_spec(self):
        super().check_spec()
        if self.spec.count.stride == 0:
            self.findings.error("count.stride", "a stride of 0 counts nothing.")

    def program(self, submission, python):
        code = f"import os; os.chdir({self.spec.run_dir!r})" + COUNTER
        return RankProgram([python, "-S", "-c", code, str(self.steps), str(self.spec.count.stride)])

    def summary(self):
        return {"Count": [f"from {self.resume_step or 0} to {self.steps}"]}

    def freeze(self, draft, changes):
        draft.write("count", {"to": self.steps})


class Counter(Workload):
    @property
    def steps(self):
        return self.submission.read("count")["to"]

    def last_step(self):
        count = self.submission.run.path / "count"
        return len(count.read_text().split()) if count.exists() else 0

    newest_checkpoint_step = last_step

    def progress(self, attempt):
        return AttemptProgress(self.last_step(), self.last_step())

    def request_stop(self, attempt, by_epoch_seconds):
        pass

    def ending(self, attempt):
        return Ending("finished") if self.last_step() == self.steps else None


@pytest.fixture(autouse=True)
def counter():
    Path("counter.yaml").write_text(SPEC)
    with mock.patch.dict(registry.WORKLOADS):
        registry.register_workload("counter", Counter, CounterPlanner)
        yield


def invoke(command, *arguments):
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def submit_and_supervise(*arguments):
    """Submit, and supervise the script's own rank command in this process, which alone knows the workload."""
    with mock.patch.object(LocalScheduler, "start_script", return_value=None):
        said = invoke(submit, *arguments).output
    submission = Run.open(Path("run")).require_submission().claimed()
    setup = submission.script.read_text().rpartition("export STAFFEL_INHERITED")[0]
    words = subprocess.check_output(["bash", "-c", setup + 'printf "%s\\0" "${ranks[@]}"'], text=True).split("\0")[:-1]
    with mock.patch.object(signal, "signal"):
        assert supervise(submission, words, {}) == 0
    return said


def test_a_dry_run_shows_the_workloads_lines_beside_the_launchers_and_writes_nothing():
    result = invoke(submit, "counter.yaml", "site=testcluster", "job.nodes=2", "--dry-run", "--json")
    assert result.stderr.startswith("Count    from 0 to 4\nJob      testcluster, 2 x ")
    printed = json.loads(result.stdout)
    assert printed["spec"]["count"] == {"to": 4, "stride": 1}
    assert not {"model", "train", "data"} & printed["spec"].keys()
    assert "#SBATCH --nodes=2" in printed["script"]
    assert "staffel.train" not in printed["script"]
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_run_is_restarted_after_a_failure_made_longer_and_shown_by_status():
    submit_and_supervise("counter.yaml")
    run = Run.open(Path("run"))
    (failure,) = events(run, "setback")
    assert (failure["step"], failure["saved_step"]) == (2, 2)
    assert "has already finished, at step 4." in invoke(submit, "run").output

    with pytest.raises(InputError, match=r"count.stride: 1 -> 2(.|\n)*checkpoints do not allow"):
        api.submit("run", ["count.to=6", "count.stride=2"])
    said = submit_and_supervise("run", "count.to=6")
    assert "from 4 to 6" in said
    assert "count.to: 4 -> 6" in said
    assert (run.path / "count").read_text().split() == list("123456")

    shown = json.loads(invoke(status, "run", "--json").stdout)
    assert (shown["state"], shown["step"], shown["steps"]) == ("finished", 6, 6)
    assert "finished" in invoke(status, "run").output


def test_the_library_call_prints_nothing(capfd):
    submitted = api.submit("counter.yaml", starts_job=False)
    assert submitted.proposal.submission.script.exists()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("override", "refusal"),
    [
        ("count.stride=0", "a stride of 0 counts nothing"),
        ("model.seq=8", "model is not a key"),
        ("job.nodes=2", "needs a cluster"),
        ("name=a/b", "cannot name a directory"),
    ],
)
def test_the_workloads_checks_and_the_launchers_both_hold(override, refusal):
    with pytest.raises(InputError, match=f"command line: .*{refusal}"):
        api.dry_run("counter.yaml", [override])


def test_an_unknown_workload_is_refused_at_its_line_and_the_known_ones_are_named():
    Path("counter.yaml").write_text(SPEC.replace("counter", "countr"))
    with pytest.raises(InputError, match=r"^counter.yaml:3: .*'countr'.*counter, megatron"):
        api.dry_run("counter.yaml")


def test_a_site_cannot_choose_the_workload():
    Path("centre.yaml").write_text("scheduler: local\ndefaults: {workload.name: counter}")
    with pytest.raises(InputError, match="only the spec may set it"):
        api.dry_run("tiny", ["site=centre.yaml"])


def test_a_run_keeps_its_workload_and_has_only_the_features_of_that():
    api.submit("counter.yaml", starts_job=False)
    with pytest.raises(InputError, match="is a run of counter"):
        api.submit(str(ROOT / "configs/tiny.yaml"), ["site=local", "run_dir=run"], SubmitOptions(update=True))
    with pytest.raises(InputError, match="has no branches"):
        api.submit("run", options=SubmitOptions(branch="other"))
    with pytest.raises(InputError, match="cannot go back"):
        api.submit("run", options=SubmitOptions(from_step=1))


def test_the_trainers_stored_spec_is_not_completed_with_defaults_for_a_lost_section(lab):
    submission = lab.freeze(lab.spec, "run_dir=run")
    submission.write("spec", {key: value for key, value in submission.read("spec").items() if key != "model"})
    with pytest.raises(StorageError, match="model is missing"):
        api.dry_run("run")


def test_a_spec_that_was_stored_without_a_workload_runs_staffels_trainer(lab):
    submission = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}")
    submission.write("spec", {key: value for key, value in submission.read("spec").items() if key != "workload"})
    assert type(registry.workload_for(submission)) is MegatronWorkload


def test_the_supervisor_imports_no_trainer():
    code = "import sys, staffel.supervise.job.supervisor, staffel.supervise.agents.agent_main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [name for name in loaded if name.endswith(("schema.trainer", "schema.lora")) or "megatron" in name]


def test_submit_imports_no_trainer_until_a_spec_names_it():
    code = "import sys, staffel.cli.submit, staffel.cli.display.submit_text; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [name for name in loaded if name.endswith("megatron.planner") or name.startswith("staffel.convert")]
