"""The real commands and processes, with no Slurm."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import ROOT, STAFFEL, events, series, staffel, staffel_json, wait_for

from staffel.run.checkpoints import committed
from staffel.run.directory import Run

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_tiny_ends_below_the_unigram_entropy_of_its_corpus(record_property):
    status = staffel_json("submit", "configs/tiny.yaml")
    assert (status["state"], len(status["ranks"]), status["checkpoint_step"]) == ("finished", 2, status["steps"])
    counts = np.bincount(np.fromfile("runs/tiny/data/python-stdlib.bin", np.uint16))
    shares = counts[counts > 0] / counts.sum()
    entropy = -(shares * np.log(shares)).sum()
    record_property("nats", {"entropy": float(entropy), "validation": status["validation_loss"]})
    assert status["validation_loss"] < entropy - 0.5
    assert "tiny  finished" in staffel("status").stdout


def test_a_run_goes_on_exactly_through_ctrl_c_a_killed_rank_and_a_killed_submit(lab):
    overrides = (
        "job.ranks_per_node=2",
        "job.retries=2",
        "model.dropout=0.1",
        "train.steps=80",
        "train.micro_batch=12",
        "validation.every_steps=0",
    )
    run = Run(Path("runs/small").absolute())

    def running(*arguments):
        before = committed.newest(run)
        # A shell that starts the tests in the background makes them ignore Ctrl-C.
        command = ["env", "--default-signal=INT", STAFFEL, "submit", *arguments]
        process = subprocess.Popen(command, start_new_session=True)
        wait_for(lambda: committed.newest(run) != before)
        return process

    # So that the run is not over before it is disturbed.
    (pause := Path("pause_seconds")).write_text("0.3")
    planted = (f"env.PYTHONPATH={ROOT}/tests/support/planted", f"env.PLANTED={Path.cwd()}")
    process = running(lab.spec, *overrides, *planted)
    assert "already running" in staffel("submit", "small").stdout
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 0
    status = staffel_json("status", "small")
    assert (status["state"], status["checkpoint_step"]) == ("stopped", status["step"])

    process = running(lab.spec, *overrides, *planted)
    os.kill(staffel_json("status", "small")["ranks"][1]["pid"], signal.SIGKILL)
    wait_for(lambda: len(events(run, "resumed")) == 2)
    assert "Rank 1 on" in staffel("status", "small").stdout

    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    assert wait_for(lambda: not any(map(is_alive, descendants)), seconds=10)
    assert staffel_json("status", "small")["state"] == "failed"

    pause.unlink()
    assert staffel_json("submit", run.path)["attempt"] == 4
    assert series(run) == series(lab.reference(*overrides))
    assert "resumed from step" in staffel("logs", "small", "--attempt=2", "--rank=0", "--lines=999").stdout
    assert "step 80 " in staffel("logs", "small", "--follow").stdout


@pytest.mark.long
def test_a_closed_terminal_saves_and_stops(lab):
    terminal, its_other_end = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_other_end)
    command = [STAFFEL, "submit", lab.spec, "train.steps=9999", "train.global_batch=240", "checkpoint.every_steps=0"]
    process = subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams)
    shown = b""
    while b"/9999" not in shown:
        shown += os.read(terminal, 4096)
    assert "━".encode() in shown
    os.close(terminal)
    for _ in range(2):
        process.send_signal(signal.SIGHUP)
        time.sleep(0.3)
    process.wait()
    status = staffel_json("status", "small")
    assert (status["state"], status["cause"], status["checkpoint_step"]) == ("stopped", None, status["step"])


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_job_runs_its_frozen_code_and_not_the_installed_one(lab):
    submission = lab.freeze(lab.spec, "train.steps=1")
    loop = submission.code / "staffel/train/loop.py"
    loop.write_text(loop.read_text() + "\nprint('the frozen copy')\n")
    before = sorted(submission.path.rglob("*"))
    subprocess.run(["bash", submission.script], check=True)
    assert "the frozen copy" in submission.run.rank_log(1, 0).read_text()
    assert sorted(submission.path.rglob("*")) == before


@pytest.mark.parametrize("command", ["status", "logs", "stop", "submit", "diagnose"])
def test_an_unknown_run_is_refused(command):
    assert "nowhere is neither" in staffel_json(command, "nowhere", status=2)["error"]
