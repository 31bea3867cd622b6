"""`staffel status --check`. tests/cluster/test_status.py has it on a real Slurm."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.invented import DAY, HOUR, Invented, command, path_with_squeue

MINUTE = 60


@pytest.fixture
def invent(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_with_squeue(tmp_path))
    return lambda name="big", **changes: Invented(lab, tmp_path / name, **changes)


def trouble(*name):
    (line,) = command("status", "--check", *name, status=1).splitlines()
    return line


def is_well(*name):
    return command("status", "--check", *name) == ""


@pytest.mark.parametrize(
    ("step_seconds", "minutes", "is_stall"), [(10, 9, False), (10, 25, True), (300, 60, False), (300, 120, True)]
)
def test_a_stall_is_judged_by_the_runs_own_pace(invent, step_seconds, minutes, is_stall):
    invent().start_job(DAY).train(range(1, 31), ago=minutes * MINUTE, seconds=step_seconds)
    assert "[stall] No step for" in trouble() if is_stall else is_well()


@pytest.mark.parametrize(("minutes", "is_stall"), [(15, False), (29, False), (40, True)])
def test_a_silent_start_is_healthy_for_as_long_as_a_start_may_take(invent, minutes, is_stall):
    it = invent().start_job(DAY).train(range(1, 31), ago=9 * HOUR)
    it.start_job(minutes * MINUTE, "3")
    assert "[stall] It is starting" in trouble() if is_stall else is_well()


def test_a_dead_supervisor_shows_in_its_pulse(invent):
    it = invent().start_job(12 * MINUTE)
    it.run.pulse("1").write_text(f"{it.now - 20}\n")
    assert is_well()
    it.run.pulse("1").write_text(f"{it.now - 11 * MINUTE}\n")
    assert "supervisor has been silent for 11 min" in trouble()


def test_a_job_that_hangs_before_its_supervisor_is_a_stall(invent):
    it = invent()
    it.record(DAY, "queued", job_id="1", after=[])
    it.slurm_says(("1", "RUNNING", "None", -10 * MINUTE))
    assert is_well()
    it.slurm_says(("1", "RUNNING", "None", -HOUR))
    assert "job.setup" in trouble()


def test_restarts_that_make_no_step_are_no_sign_of_health(invent):
    it = invent().start_job(DAY).train(range(1, 31), ago=HOUR)
    for minutes in (25, 20, 15, 10, 5):
        assert minutes == 25 or is_well()
        it.setback(minutes * MINUTE, "hardware", "A node failed.")
        it.start_attempt(minutes * MINUTE)
    assert "4 starts in a row made no step" in trouble()


def test_a_successor_is_missed_only_if_steps_remain_beyond_the_job(invent):
    it = invent(train__steps=400).start_job(HOUR, successor=None).train(range(1, 41))
    it.job_ends_in(2 * HOUR)
    assert is_well()
    it.job_ends_in(HOUR / 2)
    assert "[chain] No successor waits behind job 1" in trouble()
    it.slurm_says(("1", "RUNNING", "None"), ("2", "PENDING", "JobHeldAdmin"))
    assert "[chain] Job 2 will not start (JobHeldAdmin)" in trouble()
    it.run.stop_file.touch()
    assert is_well()


@pytest.mark.parametrize(
    ("state", "cause", "is_broken"),
    [
        ("finished", None, False),
        ("stopped", None, False),
        ("stopped", "cancelled", False),
        ("stopped", "time-limit", True),
        ("failed", "memory", True),
    ],
)
def test_an_end_is_trouble_unless_it_was_meant(invent, state, cause, is_broken):
    invent().start_job(DAY).end(HOUR, state, cause, cause and "Two\nlines.\x1b[2J")
    assert f"[chain] It has {state}" in trouble() if is_broken else is_well()


def test_a_failure_is_told_for_a_week_or_for_as_long_as_its_run_is_named(invent):
    invent(ago=9 * DAY).start_job(9 * DAY).end(8 * DAY, "failed", "memory", "Out of memory.")
    assert is_well()
    assert "Out of memory." in trouble("big")


def test_an_archive_lags_when_a_checkpoint_has_waited_too_long(invent, tmp_path):
    it = invent(checkpoint__archive=str(tmp_path / "tape")).start_job(DAY).train(range(1, 31))
    it.save(10, ago=9 * HOUR)
    it.record(9 * HOUR, "archived", step=10)
    assert is_well()
    it.save(20, ago=3 * HOUR)
    it.save(30, ago=MINUTE)
    assert "[archive] The archive has step 10, and the run step 30: it lags by 3 h" in trouble()
    it.record(HOUR, "archived", step=20)
    assert is_well()


def test_a_disk_must_have_room_for_the_next_saves(invent, tmp_path):
    free = os.statvfs(tmp_path).f_bavail * os.statvfs(tmp_path).f_frsize
    it = invent(checkpoint__keep_last=1).start_job(DAY).train(range(1, 31))
    it.save(10, size=free // 5)
    assert is_well()
    # At ten seconds a step, the next day brings eight that stay.
    it.submit(0, checkpoint__keep_every=1000)
    it.start_job(0, "3")
    assert "[disk]" in trouble()
    it.end(0, "stopped")
    assert is_well()


@pytest.mark.parametrize(("inodes", "free", "is_short"), [(0, 0, False), (10**6, 1000, False), (10**6, 150, True)])
def test_a_disk_must_have_inodes_for_the_next_saves(invent, monkeypatch, inodes, free, is_short):
    invent(checkpoint__keep_last=1).start_job(DAY).train(range(1, 31)).save(10, files=100)
    disk = SimpleNamespace(f_blocks=10**9, f_bavail=10**9, f_frsize=4096, f_files=inodes, f_favail=free)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    assert "150 inodes free" in trouble() if is_short else is_well()


def age(path, days):
    os.utime(path, (path.stat().st_mtime - days * DAY,) * 2)


def scratch(path):
    return {"scratch": {"path": str(path), "purge_days": 90, "on_nodes": True, "note": "Ask for more."}}


def test_a_purge_is_announced_by_the_oldest_file_that_a_resume_needs(invent, tmp_path):
    it = invent(site__file_systems=scratch(tmp_path)).start_job(DAY).train(range(1, 31))
    sets = it.submission.read("data")
    sets[0]["shards"][0]["file"]["prefix"] = str(tmp_path / "web")
    it.submission.write("data", sets)
    for name in ("web.bin", "web.idx"):
        Path(name).touch()
    age(it.save(10) / "manifest.json", 89)
    it.save(20)
    age(Path("web.idx"), 80)
    assert is_well()
    age(Path("web.idx"), 5)
    assert "may purge the data in 5 days" in trouble()
    Path("web.idx").unlink()
    assert "web.idx is gone" in trouble()


def test_a_finished_runs_purge_is_told_only_by_name_and_only_beforehand(invent, tmp_path):
    it = invent(site__file_systems=scratch(tmp_path)).start_job(DAY)
    age(manifest := it.save(10) / "manifest.json", 87)
    it.end(0, "finished")
    assert is_well()
    assert "may purge the checkpoint in 3 days" in trouble("big")
    age(manifest, 4)
    assert is_well("big")


def test_each_troubled_run_gets_one_line(invent, tmp_path):
    invent("well").start_job(DAY).train(range(1, 31))
    invent("ill", checkpoint__archive=str(tmp_path / "tape")).start_job(DAY, "5").save(10, ago=9 * HOUR)
    (invent("damaged").submission.path / "spec.json").write_text("{")
    assert [line.split()[0] for line in command("status", "--check", status=1).splitlines()] == ["ill:", "damaged:"]
    found = json.loads(command("status", "--check", "--json", status=1))
    kinds = [[each["kind"] for each in run["troubles"]] for run in found["runs"]]
    assert (found["healthy"], kinds) == (False, [[], ["stall", "archive"], ["unreadable"]])
