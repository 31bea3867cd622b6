"""A run on a real Slurm outlives each fault with an undisturbed run's losses, or ends as it should."""

import json
import os
import subprocess
import sys
import time

import pytest
from support import faults, series, wait_for
from support.cluster import Cluster
from support.cluster_run import Scene

from staffel.run.checkpoints import committed
from staffel.run.directory import Run

pytestmark = pytest.mark.slow
long = pytest.mark.long
SPARE = "job.spare_nodes=1"


@pytest.fixture
def scene(cluster, lab, tmp_path):
    return Scene(cluster, lab, tmp_path)


def training(scene, *overrides):
    scene.submit(*overrides)
    scene.await_training()
    return scene


def jobs_that_trained(scene):
    return len({event["job_id"] for event in scene.events("attempt")})


def test_a_killed_and_a_frozen_rank_are_restarted_inside_the_job(scene):
    faults.kill_rank(training(scene), 0)
    scene.await_training()
    faults.freeze_rank(scene, 1)
    status = scene.finish()
    assert (status["attempt"], jobs_that_trained(scene), status["excluded"]) == (3, 1, [])
    assert "==> rank 0 <==" in (scene.run.attempt_path(2) / "stacks.txt").read_text()
    found = scene.cluster.json("diagnose", scene.run.path)
    assert (found["cause"], found["restart"], found["culprits"], found["ranks"]) == ("hang", True, ["n2"], [1])


@long
def test_a_crashed_worker_is_swapped_for_the_spare_before_slurm_notices(scene):
    setback = faults.crash_worker(training(scene, SPARE))
    assert scene.cluster.run("sinfo", "-h", "-n", "n2", "-t", "down", "-o", "%N") == ""
    status = scene.finish()
    assert [rank["host"] for rank in status["ranks"]] == ["n1", "n3"]
    assert (jobs_that_trained(scene), status["excluded"]) == (1, setback["culprits"])


@long
def test_without_a_spare_the_successor_takes_over_from_a_crashed_worker(scene):
    setback = faults.crash_worker(training(scene))
    status = scene.finish()
    assert jobs_that_trained(scene) == 2
    assert scene.cluster.job(setback["job_id"], "State") in ("FAILED", "NODE_FAIL")
    assert "ExcNodeList=n2" in scene.cluster.run("scontrol", "show", "job", status["job_id"])


@pytest.mark.parametrize("spares", [1, pytest.param(0, marks=long)])
def test_the_successor_takes_over_from_a_crashed_batch_host(scene, spares):
    faults.crash_batch_host(training(scene, f"job.spare_nodes={spares}"))
    status = scene.finish()
    assert "n1" not in [rank["host"] for rank in status["ranks"]]
    assert jobs_that_trained(scene) == 2
    assert status["excluded"] == ["n1"] or not spares


@long
def test_a_node_that_is_cut_off_without_a_sound_is_swapped(scene):
    """A real crash closes no connection."""
    training(scene, SPARE).cluster.run("ip", "link", "set", "to-n2", "down")
    try:
        setback = scene.await_event("setback")
        assert (setback["cause"], setback["culprits"]) == ("hardware", ["n2"])
        scene.await_training()
    finally:
        scene.cluster.run("ip", "link", "set", "to-n2", "up")
    scene.finish()
    assert jobs_that_trained(scene) == 1


@long
def test_a_run_on_every_node_waits_for_a_crashed_one_and_does_not_exclude_it(scene):
    faults.crash_worker(training(scene, "job.exclude=n[3-4]"))
    scene.cluster.control("boot", "n2")
    scene.finish()


@long
def test_a_run_saves_before_each_time_limit_and_repeats_no_step(scene):
    scene.submit("job.time=1", "checkpoint.every_steps=0", pause_seconds=1.5)
    setback = faults.reach_time_limit(scene)
    scene.finish()
    assert len(scene.run.metrics.read()) == 40
    assert scene.cluster.job(setback["job_id"], "State") == "COMPLETED"


def test_a_preempted_run_saves_in_its_grace_time_and_repeats_no_step(scene):
    faults.preempt(training(scene))
    scene.finish()
    assert (len(scene.run.metrics.read()), jobs_that_trained(scene)) == (40, 2)


@long
@pytest.mark.parametrize(
    "strike",
    [
        faults.kill_while_starting,
        faults.kill_during_save,
        faults.damage_newest_checkpoint,
        faults.silence_controller,
    ],
)
def test_a_run_outlives(scene, strike):
    strike(training(scene))
    scene.finish()
    assert not list(scene.run.checkpoints.glob(".*"))


@long
def test_an_outage_of_the_network_blames_nobody_and_keeps_the_allocation(scene):
    training(scene, "job.nodes=3", "train.micro_batch=8", "train.steps=10000")
    workers = " ".join(scene.last("launched")["nodes"][1:])
    links = f"for node in {workers}; do ip link set to-$node {{}}; done"
    # Slurm must not notice, as it would not within minutes at a real site.
    with faults.silent_controller(scene):
        scene.cluster.run("bash", "-c", links.format("down"))
        try:
            scene.await_event("setback")
        finally:
            scene.cluster.run("bash", "-c", links.format("up"))
    scene.await_training()
    assert {(each["cause"], *each["culprits"]) for each in scene.events("setback")} == {("network",)}
    assert jobs_that_trained(scene) == 1


@long
@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_failed_prolog_is_not_taken_for_a_scancel(scene, node):
    scene.cluster.run("srun", f"--nodelist={node}", "touch", "/run/local/fail-prolog")
    scene.cluster.await_idle()
    try:
        scene.submit()
        assert "prolog failed" in scene.finish()["last_setback"]["detail"]
    finally:
        # If Slurm chose other nodes, the fault is still waiting, and would strike the next test.
        scene.cluster.run("rm", "-f", f"/run/testcluster/hosts/{node}/local/fail-prolog")
        if scene.cluster.run("sinfo", "-h", "-n", node, "-t", "drain", "-o", "%N"):
            scene.cluster.run("scontrol", "update", f"NodeName={node}", "State=RESUME")


@long
def test_a_successor_that_dies_as_it_starts_has_one_of_its_own(scene):
    training(scene, "job.setup=if rm fail-once; then echo no module; exit 1; fi")
    (scene.run.path / "fail-once").touch()
    faults.preempt(scene)
    scene.await_event("job")
    assert "ended before it started the ranks" in scene.finish()["last_setback"]["detail"]


# A FUSE mount that nobody serves, on that node alone. It goes away when the file `release` appears.
HUNG_MOUNT = """
import ctypes, os, sys, time
options = f"fd={os.open('/dev/fuse', os.O_RDWR)},rootmode=40000,user_id=0,group_id=0"
libc = ctypes.CDLL(None)
assert libc.mount(b"none", sys.argv[1].encode(), b"fuse", 0, options.encode()) == 0
while not os.path.exists(sys.argv[2]):
    time.sleep(0.2)
libc.umount2(sys.argv[1].encode(), 2)
"""


@long
def test_a_batch_host_whose_mount_hangs_does_not_idle_the_job(scene):
    release = scene.directory / "release"
    on_n1 = ("nsenter", "--mount", f"--target={training(scene).supervisor().pid}")
    with subprocess.Popen([*on_n1, sys.executable, "-c", HUNG_MOUNT, scene.run.path, release]):
        try:
            assert scene.await_event("abandoned")["noticed_by"] == "n2"
        finally:
            release.touch()
    scene.finish()


@long
def test_term_to_a_spares_agent_is_no_preemption(scene):
    training(scene, SPARE).agent("n3").terminate()
    faults.kill_rank(scene)
    scene.finish()
    assert jobs_that_trained(scene) == 1


@long
def test_a_frozen_supervisor_is_not_waited_for(scene):
    training(scene).supervisor().suspend()
    assert scene.await_event("setback")["cause"] == "hardware"
    scene.finish()


@long
def test_a_lost_agent_alone_disturbs_nothing(scene):
    training(scene).agent("n2").kill()
    time.sleep(8)
    assert scene.finish()["attempt"] == 1


@long
def test_a_node_that_cannot_read_the_data_is_swapped_before_the_ranks_start(scene):
    on_n2 = ("srun", "--nodelist=n2")
    scene.cluster.run(*on_n2, "mount", "-t", "tmpfs", "none", scene.lab.root / "code")
    scene.cluster.await_idle()
    try:
        scene.submit(SPARE)
        status = scene.finish()
    finally:
        scene.cluster.run(*on_n2, "umount", scene.lab.root / "code")
    assert (status["attempt"], status["excluded"], [rank["host"] for rank in status["ranks"]]) == (
        1,
        ["n2"],
        ["n1", "n3"],
    )
    assert "cannot use" in status["warnings"][0]


@long
def test_a_third_generation_job_has_the_environment_of_the_first(scene):
    setup = ["env -0 > before.$SLURM_JOB_ID", "export PATH=$PATH:/again FROM_SETUP=1"]
    scene.submit(f"job.setup={json.dumps(setup)}", env=os.environ | {"FROM_THE_USER": "a\nb"})
    for generation in (1, 2):
        scene.await_more("launched", generation - 1)
        scene.await_more("queued", generation)
        faults.kill_supervisor(scene)
    scene.finish()
    first, _, third = (environment_of(scene, event["job_id"]) for event in scene.events("job"))
    assert third["FROM_THE_USER"] == "a\nb"
    assert third.keys() - {"SLURM_JOB_DEPENDENCY"} == first.keys()
    assert [name for name in first if first[name] != third[name] and not name.startswith(("SLURM", "HOSTNAME"))] == []
    assert {third["SLURM_JOB_ID"], third["SLURM_JOBID"]} == {scene.last("job")["job_id"]}


def environment_of(scene, job_id):
    entries = (scene.run.path / f"before.{job_id}").read_text().split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry)


@long
def test_the_killed_supervisor_of_a_training_run_is_succeeded(scene):
    faults.kill_supervisor(training(scene))
    scene.finish()


def test_scancel_and_stop_end_the_whole_chain_and_submit_takes_it_up(scene):
    scene.run = Run(scene.directory / "a b'%j $(x),#\"")
    before = training(scene).status()
    assert len(before["successors"]) == 1
    assert f"already running, as job {before['job_id']}" in scene.cluster.staffel("submit", scene.run.path).stdout
    assert len(scene.cluster.jobs()) == 2

    scene.cluster.run("scancel", before["job_id"])
    status = scene.await_end()
    assert (status["state"], status["cause"], status["attempt"]) == ("stopped", "cancelled", 1)

    scene.cluster.json("submit", scene.run.path)
    scene.await_more("resumed", 0)
    status = scene.cluster.json("stop", scene.run.path, "--wait")
    assert (status["state"], status["cause"], status["checkpoint_step"]) == ("stopped", None, status["step"])
    scene.check_nothing_is_left()

    scene.cluster.json("submit", scene.run.path)
    assert scene.finish()["attempt"] == 3
    assert "step 40 " in scene.cluster.staffel("logs", scene.run.path).stdout


def test_a_job_that_is_cancelled_in_the_queue_takes_its_successor_with_it(scene):
    scene.cluster.run("scancel", scene.submit("job.sbatch.hold=true")["job_id"])
    status = scene.await_end()
    assert (status["state"], status["cause"], status["attempt"]) == ("stopped", "cancelled", 0)


@long
def test_a_cancelled_successor_is_not_queued_again(scene):
    scene.cluster.run("scancel", *training(scene).status()["successors"])
    scene.cluster.control("crash", "n2")
    status = scene.await_end()
    assert (status["state"], status["cause"], jobs_that_trained(scene)) == ("stopped", "cancelled", 1)


@long
def test_jobs_that_were_queued_ahead_need_no_sbatch_on_the_nodes(scene):
    scene.submit("site.nodes_can_submit=false", "job.successors=3")
    for generation in (1, 2):
        scene.await_more("launched", generation - 1)
        faults.kill_supervisor(scene)
    scene.finish()
    assert (len(scene.events("queued")), len(scene.events("job"))) == (4, 3)


@long
def test_a_crash_at_the_same_step_each_time_ends_the_run_and_the_person_is_told(scene):
    scene.plant("crash_in_step", 8)
    tell = 'notify.command=echo "$STAFFEL_STATE $STAFFEL_CAUSE $STAFFEL_STEP" >> told'
    scene.submit(tell, pause_seconds=0)
    status = scene.await_end()
    assert (status["state"], status["attempt"], status["step"], status["excluded"]) == ("failed", 3, 7, [])
    assert "3 attempts failed after step 7" in status["detail"]
    assert "ZeroDivisionError: planted" in status["detail"]
    assert (scene.run.path / "told").read_text() == "failed unknown 7\n"
    assert scene.cluster.job(status["job_id"], "State") == "FAILED"


@long
def test_mail_comes_at_the_end_and_not_for_a_routine_hand_over(scene):
    scene.cluster.run("bash", "-c", ": > /run/testcluster/mail.log")
    faults.preempt(training(scene, "notify.mail=me@example.org"))
    job_id = scene.finish()["job_id"]
    mails = wait_for(lambda: scene.cluster.run("cat", "/run/testcluster/mail.log")).splitlines()
    assert len(mails) == 1, mails
    assert f"Job_id={job_id} " in mails[0]
    assert mails[0].endswith("me@example.org")


@pytest.fixture
def small_disk(tmp_path, can_have_a_cluster):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "none", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@long
def test_a_full_disk_ends_the_run_as_a_storage_fault_and_loses_no_checkpoint(small_disk, lab, tmp_path):
    with Cluster(tmp_path / "cluster").started() as cluster:
        scene = Scene(cluster, lab, tmp_path)
        scene.run = Run(small_disk / "run")
        training(scene, "checkpoint.keep_last=1")
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(24 << 20))
        status = scene.await_end()
        assert (status["state"], status["cause"], status["attempt"]) == ("failed", "storage", 1)
        assert "No space left on device" in status["detail"]
        assert committed.choose_for_resume(scene.run).checkpoint.step <= len(series(scene.run))

        (small_disk / "filler").unlink()
        cluster.json("submit", scene.run.path)
        scene.finish()
