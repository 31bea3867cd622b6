"""A job that runs the frozen code of format 1, on a real Slurm, obeys today's commands."""

import subprocess

import megatron.core
import pytest
from support import events, wait_for
from support.cluster import SCRIPT, Cluster
from support.stored_runs import TOKENS

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not megatron.core.__version__.startswith("0.16."), reason="its own code knows no other"),
]
ENDLESS = ("train.steps=1000000", "checkpoint.every_steps=0", "checkpoint.keep_every=0", "validation.every_steps=0")
ON_THE_CLUSTER = ("site=testcluster", "job.nodes=2", "env.OMP_NUM_THREADS=1")


@pytest.fixture
def cluster(tmp_path_factory, cannot_run):
    check = subprocess.run([SCRIPT, "check"], capture_output=True, text=True)
    if check.returncode:
        cannot_run(check.stderr.strip())
    with Cluster(tmp_path_factory.mktemp("cluster")).started() as cluster:
        yield cluster


def test_a_live_run_with_old_code_is_read_saved_changed_updated_and_stopped(cluster, unpack):
    run = unpack("format-1.tar.xz", "old")

    def await_a_step_of_the_newest_submission():
        def has_trained():
            newest = run.last_submission().number
            attempts = {event["attempt"] for event in events(run, "attempt") if event["submission"] == newest}
            return any(line["attempt"] in attempts for line in run.metrics.read())

        wait_for(has_trained, 200, pause_seconds=0.5)

    def runs_old_code():
        return run.last_submission().read("source") == run.submission(1).read("source")

    cluster.staffel("submit", run.path, TOKENS, *ENDLESS, *ON_THE_CLUSTER, "optim.min_lr=1e-4", "--accept-changes")
    await_a_step_of_the_newest_submission()
    assert runs_old_code()
    status = cluster.json("status", run.path)
    assert status["state"] == "running"
    assert status["step"] > 12

    cluster.staffel("save", run.path, "--wait")
    assert cluster.json("status", run.path)["checkpoint_step"] >= status["step"]

    cluster.staffel("submit", run.path, "optim.min_lr=2e-4", "--accept-changes")
    await_a_step_of_the_newest_submission()
    assert runs_old_code()
    assert list(run.metrics.read())[-1]["lr"] == 2e-4

    cluster.staffel("submit", run.path, "--update-code")
    await_a_step_of_the_newest_submission()
    assert not runs_old_code()
    assert cluster.json("status", run.path)["job_id"] == status["job_id"]

    cluster.staffel("stop", run.path, "--wait")
    stopped = cluster.json("status", run.path)
    assert (stopped["state"], stopped["checkpoint_step"]) == ("stopped", stopped["step"])
    assert [line["step"] for line in run.metrics.read()] == list(range(1, stopped["step"] + 1))
    wait_for(lambda: not cluster.jobs(), 60)
