"""The faults that a run must outlive. Each strikes a run that is training, and returns proof that it struck."""

import time
from contextlib import contextmanager

from staffel.run.checkpoints import committed
from staffel.run.directory import Attempt
from support import wait_for


def _setback_after(scene, strike):
    known = len(scene.events("setback"))
    strike()
    return scene.await_more("setback", known)


def _blaming(setback, cause, host):
    assert (setback["cause"], setback["culprits"]) == (cause, [host]), setback
    return setback


def kill_rank(scene, rank=1):
    host = scene.last("launched")["nodes"][rank]
    setback = _blaming(_setback_after(scene, scene.rank(rank).kill), "unknown", host)
    assert setback["ranks"] == [rank]
    return setback


def freeze_rank(scene, rank=1):
    host = scene.last("launched")["nodes"][rank]
    setback = _blaming(_setback_after(scene, scene.rank(rank).suspend), "hang", host)
    assert setback["ranks"] == [rank]
    return setback


def crash_worker(scene):
    """It stays down."""
    host = next(node for node in scene.last("launched")["nodes"] if node != scene.last("job")["host"])
    return _blaming(_setback_after(scene, lambda: scene.cluster.control("crash", host)), "hardware", host)


def crash_batch_host(scene):
    job = scene.last("job")
    setback = _setback_after(scene, lambda: scene.cluster.control("crash", job["host"]))
    assert (setback["cause"], setback["job_id"]) == ("hardware", job["job_id"]), setback
    return setback


def kill_supervisor(scene):
    job_id = scene.last("job")["job_id"]
    setback = _setback_after(scene, scene.supervisor().kill)
    assert (setback["cause"], setback["job_id"]) == ("unknown", job_id), setback
    return setback


def preempt(scene):
    nodes = len(scene.cluster.run("sinfo", "-h", "-N", "-p", "urgent", "-t", "idle,alloc,mix", "-o", "%N").split())
    urgent = ("sbatch", "--partition=urgent", f"--nodes={nodes}", "--exclusive", "--output=/dev/null", "--wrap=true")
    setback = _setback_after(scene, lambda: scene.cluster.run(*urgent))
    assert (setback["cause"], setback["saved_step"]) == ("preempted", setback["step"]), setback
    return setback


def reach_time_limit(scene):
    """For a run whose jobs have a short limit."""
    setback = _setback_after(scene, lambda: None)
    assert (setback["cause"], setback["saved_step"]) == ("time-limit", setback["step"]), setback
    return setback


def cut_time_limit(scene):
    """To one minute, as an administrator might. The job may hear of it in time, or be killed."""
    job_id = scene.last("job")["job_id"]
    setback = _setback_after(scene, lambda: scene.cluster.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=1"))
    assert setback["cause"] == "time-limit", setback
    return setback


def kill_while_starting(scene, rank=1):
    known = len(scene.events("launched"))
    kill_rank(scene, 1 - rank)
    scene.await_more("launched", known)
    setback = kill_rank(scene, rank)
    assert setback["saved_step"] is None, setback
    return setback


def kill_during_save(scene, rank=0):
    attempt = Attempt(scene.run.require_submission().claimed(), scene.run.last_attempt())
    process, drafts = scene.rank(rank), committed.draft_path(attempt, 0).parent
    wait_for(lambda: not list(drafts.glob("step_*")))
    draft = wait_for(lambda: next(drafts.glob("step_*/*.distcp"), None)).parent
    setback = _setback_after(scene, process.kill)
    assert setback["saved_step"] < int(draft.name.removeprefix("step_")), setback
    return setback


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
    """A rank dies meanwhile, so that the job needs the controller."""
    with silent_controller(scene):
        began = time.monotonic()
        assert scene.status()["state"] == "unknown"
        setback = _setback_after(scene, scene.rank(rank).kill)
        time.sleep(max(0, began + seconds - time.monotonic()))
    return setback
