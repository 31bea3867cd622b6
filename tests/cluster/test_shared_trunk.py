"""A sweep's branches start from their trunk by themselves, with nothing alive on the login node."""

import sys

import pytest
from support import wait_for
from support.step_results import results, trained_steps

from staffel.run.sweep import Sweep

TRAINING = ("optim.schedule=wsd", "model.layers=2", "model.dropout=0.1", "env.OMP_NUM_THREADS=1")


@pytest.mark.long
def test_three_cool_downs_and_a_longer_run_that_comes_later_equal_separate_runs(cluster, lab, tmp_path):
    def run_sweep(name, *words):
        job = ("site=testcluster", f"job.python={sys.executable}")
        cluster.staffel("sweep", lab.spec, *TRAINING, *job, *words, "--dir", tmp_path / name)
        wait_for(lambda: not cluster.jobs(), seconds=900, pause_seconds=2)
        assert cluster.json("status", tmp_path / name)["state"] == "finished"
        sweep = Sweep.open(tmp_path / name)
        return [sweep.run(member) for member in sweep.members]

    cool_downs = ("train.steps=16", "optim.cooldown_steps=8,2,5")
    longer = ("train.steps=16,24", "optim.cooldown_steps=2")
    assert [trained_steps(run)[0] for run in run_sweep("shared", *cool_downs)] == [9, 1, 12]
    shared = run_sweep("shared", *longer)
    assert trained_steps(shared[3])[0] == 15
    run_sweep("alone", *cool_downs, "--no-trunks")
    alone = run_sweep("alone", *longer, "--no-trunks")
    assert [trained_steps(run)[0] for run in alone] == [1] * 4
    assert list(map(results, shared)) == list(map(results, alone))
