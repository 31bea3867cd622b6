"""Runs on a real Slurm whose jobs end as under JSC's psslurm. `slurm/testcluster.d/psslurm` stands in for that."""

import time
from pathlib import Path

import pytest
from support import faults, wait_for
from support.cluster_run import ClusterRun
from support.staging import holding_staging_lock

pytestmark = pytest.mark.slow
long = pytest.mark.long
AT_JSC = "site.node_failure_kills_job=true"


@pytest.fixture(scope="module")
def cluster_shape():
    return "psslurm"


@pytest.fixture
def cluster_run(cluster, lab, tmp_path):
    return ClusterRun(cluster, lab, tmp_path)


def training(cluster_run, *overrides):
    cluster_run.submit(AT_JSC, *overrides)
    cluster_run.await_training()
    return cluster_run


def job_log(cluster_run, job_id):
    return cluster_run.run.last_submission().job_log(job_id).read_text()


def check_that_scancel_ends_the_chain(cluster_run):
    """The job must cancel its successor itself. Otherwise that waits for all its nodes, only to leave again."""
    job_id = cluster_run.last("job")["job_id"]
    cluster_run.cluster.run("scancel", job_id)
    wait_for(lambda: cluster_run.events("ended") or len(cluster_run.events("job")) > 1)
    assert [job["job_id"] for job in cluster_run.events("job")] == [job_id]
    status = cluster_run.await_end()
    assert (status["state"], status["cause"], status["attempt"], status["excluded"]) == ("stopped", "cancelled", 1, [])
    assert "CANCELLED" not in job_log(cluster_run, job_id)


@pytest.mark.parametrize(("step", "signalled"), [("srun bash task &", "task"), ("", "script")])
def test_the_stand_in_sends_term_to_the_script_only_if_it_has_no_step(cluster, step, signalled):
    wait = "for _ in $(seq 30); do sleep 0.1; done"
    Path("task").write_text(f"trap 'echo task >> signalled' TERM; touch started; {wait}")
    Path("script").write_text(
        f"#!/bin/bash\ntrap 'echo script >> signalled' TERM\n{step or 'touch started'}\n{wait}; echo last words"
    )
    job_id = cluster.run("sbatch", "--parsable", "--output=log", "script")
    wait_for(Path("started").exists)
    cluster.run("scancel", job_id)
    cluster.await_idle()
    assert Path("signalled").read_text().split() == [signalled]
    assert "last words" in Path("log").read_text()
    assert "*** JOB" not in Path("log").read_text()


def test_a_scancel_ends_the_chain(cluster_run):
    check_that_scancel_ends_the_chain(training(cluster_run))
    assert not cluster_run.events("terminated")


@long
def test_a_scancel_ends_the_chain_if_the_ranks_are_killed_before_they_can_save(cluster_run):
    training(cluster_run).plant("pause_seconds", 60)
    time.sleep(2)  # Now both ranks are inside a step that outlasts KillWait.
    check_that_scancel_ends_the_chain(cluster_run)
    assert not cluster_run.events("paused")


@pytest.mark.parametrize("event", ["attempt", pytest.param("launched", marks=long)])
def test_a_scancel_while_the_job_starts_ends_the_chain(cluster_run, event):
    cluster_run.submit(AT_JSC)
    cluster_run.await_more(event, 0)
    check_that_scancel_ends_the_chain(cluster_run)


@long
def test_a_scancel_while_the_job_stages_its_data_ends_the_chain(cluster_run):
    with holding_staging_lock(cluster_run.lab.root / "prose"):
        cluster_run.submit(AT_JSC, "data.stage=scratch", "site.cpu_jobs.sbatch.hold=true")
        cluster_run.cluster.run("scancel", cluster_run.last("staging")["side_job_id"])
        job_id = cluster_run.await_more("attempt", 0)["job_id"]
        wait_for(lambda: "scratch lacks" in job_log(cluster_run, job_id))
        check_that_scancel_ends_the_chain(cluster_run)
    assert not cluster_run.events("launched")


@long
def test_a_scancel_in_the_pause_between_two_attempts_ends_the_chain(cluster_run):
    """The data gives an I/O error on both nodes, and with this timeout the job then pauses for 150 seconds."""
    data = cluster_run.lab.root / "code"
    outage = f"mount -t tmpfs none {data} && ln -s /proc/self/mem {data}/a.bin && ln -s a.bin {data}/b.bin"
    cluster_run.submit(AT_JSC, "site.network.silence=600s", f"job.setup=srun --overlap sh -c '{outage}'")
    try:
        assert cluster_run.await_more("setback", 0)["cause"] == "storage"
        check_that_scancel_ends_the_chain(cluster_run)
    finally:
        cluster_run.cluster.run("srun", "--nodelist=n[1-2]", "umount", data)


@long
def test_the_successor_ends_the_run_if_the_cancelled_job_could_not_ask_slurm(cluster_run):
    job_id = training(cluster_run, f"job.setup=PATH={cluster_run.directory}/bin-$SLURM_JOB_ID:$PATH").last("job")[
        "job_id"
    ]
    (commands := cluster_run.directory / f"bin-{job_id}").mkdir()
    (commands / "squeue").symlink_to("/bin/false")
    cluster_run.cluster.run("scancel", job_id)
    status = cluster_run.await_end()
    assert cluster_run.last("handed_over")["job_id"] == job_id
    assert (status["state"], status["cause"], status["attempt"]) == ("stopped", "cancelled", 1)


@long
def test_the_successor_ends_the_run_after_a_scancel_during_the_setup_lines(cluster_run):
    job_id = cluster_run.submit(AT_JSC, "job.setup=if [ ! -e slow ]; then touch slow; sleep 60; fi")["job_id"]
    wait_for((cluster_run.run.path / "slow").exists)
    cluster_run.cluster.run("scancel", job_id)
    status = cluster_run.await_end()
    assert (status["state"], status["cause"], status["attempt"]) == ("stopped", "cancelled", 0)


def test_a_crashed_worker_kills_the_job_despite_a_spare_and_the_successor_avoids_it(cluster_run):
    faults.crash_worker(training(cluster_run, "job.spare_nodes=1"))
    first = cluster_run.events("job")[0]["job_id"]
    status = cluster_run.finish()
    assert f"job {first} terminated due to failure of node n2" in job_log(cluster_run, first)
    assert (len(cluster_run.events("job")), status["excluded"]) == (2, ["n2"])
    found = cluster_run.cluster.json("diagnose", cluster_run.run.last_submission().job_log(first))
    assert (found["cause"], found["culprits"], found["proven"]) == ("hardware", ["n2"], True)


@long
def test_a_job_with_a_spare_does_not_idle_after_its_batch_host_has_crashed(cluster_run):
    """With --no-kill, Slurm would keep the job running, and no agent would be left to cancel it."""
    faults.crash_batch_host(training(cluster_run, "job.spare_nodes=1"))
    cluster_run.finish()
    assert len(cluster_run.events("job")) == 2


@long
def test_a_run_saves_before_its_time_limit_and_repeats_no_step(cluster_run):
    cluster_run.submit(AT_JSC, "job.time=1", "checkpoint.every_steps=0", pause_seconds=1.5)
    faults.reach_time_limit(cluster_run)
    cluster_run.finish()
    assert len(cluster_run.run.metrics.read()) == 40


@long
def test_a_time_limit_that_overtakes_the_job_is_no_preemption_and_leads_to_a_successor(cluster_run):
    """Preemptions count against no limit, so a run that never saves in time would go on for ever."""
    cluster_run.submit(AT_JSC, "job.time=1", "job.hang_timeout=5m")
    cluster_run.await_training()
    cluster_run.plant("pause_seconds", 200)
    failure = cluster_run.await_event("setback")
    cluster_run.finish()
    assert failure["cause"] == "time-limit"
    assert f"*** job {failure['job_id']} CANCELLED DUE TO TIME LIMIT ***" in job_log(cluster_run, failure["job_id"])


@long
def test_a_preemption_without_a_grace_time_leads_to_a_successor(cluster_run):
    urgent = ("sbatch", "--partition=urgent", "--nodes=4", "--exclusive", "--output=/dev/null", "--wrap=true")
    training(cluster_run).cluster.run(*urgent)
    failure = cluster_run.await_more("setback", 0)
    cluster_run.finish()
    assert failure["cause"] == "preempted"
    assert f"*** PREEMPTION for job {failure['job_id']} ***" in job_log(cluster_run, failure["job_id"])


@long
def test_a_node_that_slurm_sets_down_is_no_scancel(cluster_run):
    """As after a scancel, only the steps get TERM, and the log says nothing."""
    training(cluster_run).cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    failure = cluster_run.await_more("setback", 0)
    cluster_run.finish()
    assert failure["cause"] == "hardware"
    cluster_run.cluster.control("crash", "n2")
