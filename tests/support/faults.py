"""Injects the faults that a run must survive. Each function returns the event that proves that its fault hit."""

import time
from contextlib import contextmanager

from staffel.run.checkpoints import committed
from staffel.run.directory import Attempt
from support import wait_for


def _failure_after(scene, inject):
    known = len(scene.events("setback"))
    inject()
    return scene.await_more("setback", known)


def _require_blame(failure, cause, host):
    assert (failure["cause"], failure["culprits"]) == (cause, [host]), failure
    return failure


def kill_rank(scene, rank=1):
    host = scene.last("launched")["nodes"][rank]
    failure = _require_blame(_failure_after(scene, scene.rank(rank).kill), "unknown", host)
    assert failure["ranks"] == [rank]
    return failure


def freeze_rank(scene, rank=1):
    host = scene.last("launched")["nodes"][rank]
    failure = _require_blame(_failure_after(scene, scene.rank(rank).suspend), "hang", host)
    assert failure["ranks"] == [rank]
    return failure


def crash_worker(scene):
    """Crash a node other than the batch host. It stays down."""
    host = next(node for node in scene.last("launched")["nodes"] if node != scene.last("job")["host"])
    return _require_blame(_failure_after(scene, lambda: scene.cluster.control("crash", host)), "hardware", host)


def crash_batch_host(scene):
    job = scene.last("job")
    failure = _failure_after(scene, lambda: scene.cluster.control("crash", job["host"]))
    assert (failure["cause"], failure["job_id"]) == ("hardware", job["job_id"]), failure
    return failure


def kill_supervisor(scene):
    job_id = scene.last("job")["job_id"]
    failure = _failure_after(scene, scene.supervisor().kill)
    assert (failure["cause"], failure["job_id"]) == ("unknown", job_id), failure
    return failure


def preempt(scene):
    nodes = len(scene.cluster.run("sinfo", "-h", "-N", "-p", "urgent", "-t", "idle,alloc,mix", "-o", "%N").split())
    urgent = ("sbatch", "--partition=urgent", f"--nodes={nodes}", "--exclusive", "--output=/dev/null", "--wrap=true")
    failure = _failure_after(scene, lambda: scene.cluster.run(*urgent))
    assert (failure["cause"], failure["saved_step"]) == ("preempted", failure["step"]), failure
    return failure


def reach_time_limit(scene):
    """Wait until the job reaches its time limit, which has to be short."""
    failure = _failure_after(scene, lambda: None)
    assert (failure["cause"], failure["saved_step"]) == ("time-limit", failure["step"]), failure
    return failure


def cut_time_limit(scene):
    """Cut the time limit to one minute, as an administrator might. The job may notice in time, or be killed."""
    job_id = scene.last("job")["job_id"]
    failure = _failure_after(scene, lambda: scene.cluster.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=1"))
    assert failure["cause"] == "time-limit", failure
    return failure


def kill_while_starting(scene, rank=1):
    known = len(scene.events("launched"))
    kill_rank(scene, 1 - rank)
    scene.await_more("launched", known)
    failure = kill_rank(scene, rank)
    assert failure["saved_step"] is None, failure
    return failure


def kill_during_save(scene, rank=0):
    attempt = Attempt(scene.run.require_submission().claimed(), scene.run.last_attempt())
    process, drafts = scene.rank(rank), committed.draft_path(attempt, 0).parent
    wait_for(lambda: not list(drafts.glob("step_*")))
    draft = wait_for(lambda: next(drafts.glob("step_*/*.distcp"), None)).parent
    failure = _failure_after(scene, process.kill)
    assert failure["saved_step"] < int(draft.name.removeprefix("step_")), failure
    return failure


def damage_newest_checkpoint(scene, rank=1):
    scene.await_event("saved")
    process, known = scene.rank(rank), len(scene.events("resumed"))
    process.suspend()
    newest = committed.newest(scene.run)
    content = bytearray((path := newest.path / "__0_0.distcp").read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    process.kill()
    resumed = scene.await_more("resumed", known)
    assert resumed["step"] < newest.step
    assert f"{newest.path.name} is damaged" in scene.last("warning")["message"]
    return resumed


@contextmanager
def silent_controller(scene):
    pid = scene.cluster.run("cat", "/run/slurmctld.pid")
    scene.cluster.run("bash", "-c", f"kill -STOP {pid}")
    try:
        yield
    finally:
        scene.cluster.run("bash", "-c", f"kill -CONT {pid}")


def silence_controller(scene, seconds=20, rank=1):
    """Stop slurmctld for a while, and kill a rank meanwhile, so that the job needs the controller."""
    with silent_controller(scene):
        began = time.monotonic()
        assert scene.status()["state"] == "unknown"
        failure = _failure_after(scene, scene.rank(rank).kill)
        time.sleep(max(0, began + seconds - time.monotonic()))
    return failure
