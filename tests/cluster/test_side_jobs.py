"""Side jobs go on after a kill and after their time limit, and a live change knows which sbatch options a job has."""

import sys

import pytest
from support import wait_for

from staffel.cluster.script import sbatch_options
from staffel.cluster.sites.pinning import plan_pinning
from staffel.report.submission_status import SubmissionStatus
from staffel.submit.existing_run.live_change import plan_takeover

QUEUE = """
import sys
from pathlib import Path
from staffel.cluster.scheduler.side_jobs import queue_side_jobs
from staffel.spec.schema.launch import LaunchSpec
spec = LaunchSpec()
spec.site.scheduler, spec.site.cpu_jobs.cores = "slurm", 1
print(queue_side_jobs(spec, "toy", Path(sys.argv[1]), [["bash", "-c", line, sys.argv[1]] for line in sys.argv[2:]]))
"""


@pytest.mark.slow
@pytest.mark.long
def test_an_arrays_task_is_run_again_after_a_kill_and_requeued_alone_at_its_time_limit(cluster, tmp_path):
    (folder := tmp_path / "the logs").mkdir()
    killed = 'echo try >> "$0/killed"; kill -KILL $$'
    slow = 'echo "${SLURM_RESTART_COUNT:-0}" >> "$0/slow"; [[ $SLURM_RESTART_COUNT ]] || sleep 300'
    job = cluster.run(sys.executable, "-c", QUEUE, folder, killed, slow)
    wait_for(lambda: (folder / "slow").exists() and len(cluster.jobs()) == 1)
    cluster.run("scancel", "--signal=USR2", f"{job}_1")
    wait_for(lambda: cluster.job(f"{job}_1", "State") == "PENDING")
    cluster.run("scontrol", "update", f"JobId={job}_1", "StartTime=now")
    wait_for(lambda: not cluster.jobs())
    assert (folder / "killed").read_text().split() == ["try"] * 3
    assert (folder / "slow").read_text().split() == ["0", "1"]
    assert len(list(folder.glob("*_log.out"))) == 2


@pytest.mark.parametrize("are_stored", [True, False])
def test_a_change_stays_in_the_running_job_unless_it_needs_other_sbatch_options(lab, tmp_path, monkeypatch, are_stored):
    monkeypatch.setattr("shutil.which", lambda name: name)
    last = lab.freeze(lab.spec, f"run_dir={lab.new_run_dir()}", "site=testcluster", "job.sbatch.comment=a b")
    if not are_stored:
        (last.path / "sbatch.json").unlink()

    def how(**job):
        spec = last.spec()
        vars(spec.job).update(job)
        options = sbatch_options(spec, plan_pinning(spec), last.run.next_submission())
        return plan_takeover(last, SubmissionStatus("running", job_id="7"), spec, options, is_changed=True).how

    assert (how(retries=5), how(time="00:07:00")) == ("in-job", "in-job")
    assert (how(spare_nodes=1), how(sbatch={"comment": "a c"})) == ("next-job", "next-job")
