"""Exports as jobs of real Slurm."""

import json
from pathlib import Path

import pytest
from support import events, wait_for

from staffel.run.directory import Run

pytestmark = pytest.mark.slow
SMALL = ("train.steps=4", "train.global_batch=8", "validation.every_steps=0", "checkpoint.keep_every=2")


def test_side_jobs_export_and_evaluate_after_the_training_job_has_left_and_so_does_slurm_by_hand(cluster, tmp_path):
    # The evaluation cannot end before this test has seen the training job leave.
    after = "until test -e ../go; do sleep 0.1; done; echo $STAFFEL_STEP $SLURM_JOB_ID >> evaluated"
    settings = (*SMALL, "run_dir=run", "checkpoint.export=true", f"checkpoint.after_export={after}")
    submitted = cluster.json("submit", "tiny", *settings)
    run = Run(Path(submitted["run_dir"]))
    wait_for(lambda: events(run, "ended") and submitted["job_id"] not in cluster.jobs(), pause_seconds=0.5)
    (tmp_path / "go").touch()
    cluster.await_idle()
    jobs = {str(each["step"]): each["side_job_id"] for each in events(run, "export_started")}
    assert sorted(jobs) == ["2", "4"]
    assert sorted((run.path / "evaluated").read_text().splitlines()) == [f"{step} {jobs[step]}" for step in "24"]

    assert "Queued job" in cluster.staffel("export", "run", "by hand", "--slurm").stdout
    for name in json.loads((tmp_path / "by hand/staffel.json").read_text())["files"]:
        assert (tmp_path / "by hand" / name).read_bytes() == (run.exports / "step_0000004" / name).read_bytes()
    assert not list(tmp_path.glob(".by hand*"))
