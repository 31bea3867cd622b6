"""A plain script on transformers' Trainer outlives each fault on two nodes, and ends with an undisturbed run's loss."""

import json
import sys

import psutil
import pytest
from safetensors.numpy import load_file
from support import ROOT, faults, series, staffel, wait_for
from support.cluster_run import ClusterRun

from staffel.run.directory import Run

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples/transformers"
COMMON = (
    EXAMPLE / "spec.yaml",
    f"workload.directory={EXAMPLE}",
    f"job.python={sys.executable}",
    "env.OMP_NUM_THREADS=1",
)
# On the script's PYTHONPATH, this makes each step last as long as a file says.
SLOW_STEPS = """
import os, time
from pathlib import Path

if "STAFFEL_PRESET" in os.environ:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    pause = Path(__file__).with_name("pause_seconds")
    register_optimizer_step_post_hook(lambda *_: time.sleep(float(pause.read_text() or 0)))
"""


class TrainerRun(ClusterRun):
    def submit(self, *overrides, pause_seconds=0.4):
        self.plant("pause_seconds", pause_seconds)
        (self.directory / "sitecustomize.py").write_text(SLOW_STEPS)
        job = ("site=testcluster", "job.nodes=2", "job.ranks_per_node=1", "job.hang_timeout=12s")
        places = (f"run_dir={self.run.path}", f"env.PYTHONPATH={self.directory}")
        self.cluster.json("submit", *COMMON, *job, *places, *overrides)
        self.await_training()

    def processes(self, word):
        scripts = [
            child
            for child in psutil.process_iter(["cmdline"])
            if f"{self.run.path}/results" in (child.info["cmdline"] or ())
        ]
        return [*super().processes(word), *(scripts if word in "train.py" else ())]

    def rank(self, number):
        wanted = {"RANK": str(number), "STAFFEL_ATTEMPT": str(self.run.last_attempt())}
        return wait_for(lambda: self._python_with("train.py", wanted))

    def finish_like(self, reference):
        self.plant("pause_seconds", 0)
        status = self.await_end()
        assert (status["state"], status["step"], status["steps"]) == ("finished", 40, 40), status
        assert series(self.run) == series(reference)
        weights, wanted = (load_file(run.path / "results/final/model.safetensors") for run in (self.run, reference))
        assert all((weights[name] == wanted[name]).all() for name in wanted)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("undisturbed") / "run")
    staffel("submit", *COMMON, "site=local", f"run_dir={run.path}")
    assert len(series(run)) == 40
    assert series(run)[-1] < series(run)[0] - 1
    return run


@pytest.fixture
def trainer(cluster, tmp_path):
    return TrainerRun(cluster, None, tmp_path)


def test_it_outlives_a_killed_rank_and_a_torn_checkpoint_and_a_stop_makes_it_save(trainer, undisturbed):
    trainer.submit()
    (torn := trainer.run.path / "results/checkpoint-39").mkdir()
    (torn / "model.safetensors").write_text("cut short")
    faults.kill_rank(trainer, 1)
    trainer.await_more("resumed", 0)
    stopped = trainer.cluster.json("stop", trainer.run.path, "--wait")
    state = json.loads((trainer.run.path / f"results/checkpoint-{stopped['step']}/trainer_state.json").read_text())
    assert (stopped["state"], stopped["detail"], state["global_step"]) == ("stopped", None, stopped["step"])
    assert not (trainer.run.path / "results/final").exists()
    trainer.cluster.json("submit", trainer.run.path)
    trainer.finish_like(undisturbed)
    assert trainer.last("resumed")["step"] == stopped["step"]


@pytest.mark.long
def test_it_outlives_a_killed_rank_a_hang_a_node_crash_and_a_time_limit_in_one_run(trainer, undisturbed):
    trainer.submit("job.time=3", "workload.save_time=30s")
    faults.kill_rank(trainer, 0)
    trainer.await_training()
    hang = faults.freeze_rank(trainer, 1)
    assert "stopped by a signal" in hang["detail"]
    trainer.await_training()
    faults.crash_worker(trainer)
    trainer.await_more("resumed", len(trainer.events("resumed")))
    trainer.plant("pause_seconds", 8)
    faults.reach_time_limit(trainer)
    trainer.finish_like(undisturbed)


@pytest.mark.long
def test_a_scancel_ends_it(trainer):
    trainer.submit(pause_seconds=1)
    trainer.cluster.run("scancel", trainer.last("job")["job_id"])
    status = trainer.await_end()
    assert (status["state"], status["cause"], trainer.run.last_attempt()) == ("stopped", "cancelled", 1)
