"""No lost file, copy or continuation costs a run its checkpoints, its changes or its own trackers."""

import os
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from support import STAFFEL, events, staffel, staffel_json, wait_for
from support.synthetic_run import command

from staffel.errors import InputError, StorageError
from staffel.run.checkpoints import committed
from staffel.run.directory import Run
from staffel.run.events import Ended
from staffel.supervise.job import supervisor
from staffel.workloads.megatron.data import token_files

pytestmark = pytest.mark.slow


@pytest.fixture
def finished(lab, tmp_path):
    return Run(shutil.copytree(lab.reference().path, tmp_path / "finished", symlinks=True))


def stopped(submission):
    submission.record(Ended(state="stopped", cause=None, detail=None))
    return submission


def tensorboard_directory(run):
    return staffel_json("sync", run.path, "--tensorboard", "board")["tensorboard"]["dir"]


def test_a_branch_that_has_lost_its_events_keeps_its_checkpoints(lab, finished):
    child = lab.supervise(lab.freeze(finished.path, "checkpoint.keep_every=2", branch="child", from_step=5))
    child.events.path.unlink()
    os.utime(child.require_submission().script, (0, 0))
    lab.freeze(child.path, "train.steps=12")
    assert committed.whole_steps(child) == {5, 6, 8, 10}


@pytest.mark.parametrize("kept", ["metrics.jsonl", "attempts"])
def test_a_run_that_has_lost_its_events_and_checkpoints_does_not_start_from_step_0(lab, finished, kept):
    for name in {"events.jsonl", "checkpoints", "metrics.jsonl", "attempts"} - {kept}:
        subprocess.run(["rm", "-r", finished.path / name], check=True)
    with pytest.raises(StorageError, match=r"No checkpoint in .* loads \(.*step 10"):
        lab.freeze(finished.path, assume_ended=True)


def test_checkpoints_without_a_submission_are_not_trained_on_with_any_spec(lab, finished):
    shutil.rmtree(finished.path / "submissions")
    finished.events.path.unlink()
    with pytest.raises(InputError, match="has lost submissions/"):
        lab.freeze(lab.spec, f"run_dir={finished.path}", "train.seed=1")


def test_the_loss_of_the_newest_submission_does_not_undo_its_change_without_a_word(lab, finished):
    shutil.rmtree(stopped(lab.freeze(finished.path, "train.steps=12", "job.retries=5")).path)
    with pytest.raises(InputError, match="has lost submissions/2") as refusal:
        lab.freeze(finished.path, "train.steps=14")
    Path(str(refusal.value).rpartition("touch ")[2]).touch()
    assert lab.freeze(finished.path, "train.steps=14").number == 3


def test_another_runs_checkpoint_is_not_resumed(lab, finished):
    other = lab.reference("model.dropout=0.1")
    shutil.rmtree(committed.checkpoint_path(finished, 10))
    shutil.copytree(committed.checkpoint_path(other, 10), committed.checkpoint_path(finished, 10))
    with pytest.raises(StorageError, match="was saved by another run"):
        lab.freeze(finished.path, "train.steps=12")


def test_a_job_refuses_the_checkpoint_of_one_that_was_assumed_to_have_ended(lab):
    first = lab.freeze(lab.spec, "run_dir=run", "train.steps=5")
    second = lab.freeze("run", "train.seed=1", "train.steps=7", assume_ended=True)
    with mock.patch.object(supervisor.Supervisor, "_take_over", return_value=None):
        lab.supervise(first)
    lab.supervise(second, ends="failed")
    assert "train.seed: 42 -> 1" in events(second.run, "ended")[-1]["detail"]


def test_a_first_submit_that_is_slow_to_read_its_data_does_not_replace_a_faster_one(lab):
    def overtaken(*arguments):
        with mock.patch.object(token_files, "find_datasets", real_survey):
            stopped(lab.freeze(lab.spec, "run_dir=run"))
        return real_survey(*arguments)

    real_survey = token_files.find_datasets
    with (
        mock.patch.object(token_files, "find_datasets", overtaken),
        pytest.raises(InputError, match="has been submitted"),
    ):
        lab.freeze(lab.spec, "run_dir=run", "train.seed=1")
    assert Run(Path("run")).require_submission().spec().train.seed == 42


def test_a_branch_does_not_replace_another_run_of_its_name(lab, finished):
    stopped(lab.freeze(lab.spec, f"run_dir={finished.path.with_name('taken')}", "train.seed=1"))
    with pytest.raises(InputError, match="was made from another spec"):
        lab.freeze(finished.path, "train.steps=12", branch="taken")


def test_a_copy_gets_trackers_of_its_own_and_a_moved_run_keeps_its(lab, finished):
    stopped(lab.freeze(finished.path, "train.steps=12"))
    original = tensorboard_directory(finished)
    copy = Run(Path(shutil.copytree(finished.path, "copy", symlinks=True)).absolute())
    assert (copied := tensorboard_directory(copy)) != original
    stopped(lab.freeze(copy.path))
    moved = Run(finished.path.rename(finished.path.with_name("moved")))
    assert [tensorboard_directory(run) for run in (moved, copy)] == [original, copied]


def test_of_a_moved_run_and_its_copy_only_one_keeps_the_trackers(lab, finished):
    stopped(lab.freeze(finished.path, "train.steps=12"))
    original = tensorboard_directory(finished)
    copy = Run(Path(shutil.copytree(finished.path, "copy", symlinks=True)).absolute())
    stopped(lab.freeze(moved := finished.path.rename(finished.path.with_name("moved"))))
    assert tensorboard_directory(Run(moved)) == original != tensorboard_directory(copy)


def test_the_last_checkpoint_of_a_finished_run_outlives_its_lengthening(lab, finished):
    lab.resume(finished, "train.steps=13", "checkpoint.every_steps=1", "checkpoint.keep_last=1")
    assert {each.step: each.manifest.permanent for each in committed.resumable(finished)} == {10: True, 13: True}


def test_a_change_to_a_finished_run_is_stored_and_a_checkpoint_that_is_then_marked_reaches_the_archive(finished):
    command("submit", finished.path, "checkpoint.archive=archive")
    assert staffel_json("status", finished.path)["state"] == "finished"
    command("save", finished.path, "--step", 5)
    assert committed.whole_steps(Run(Path("archive/small"))) == {5, 10}
    assert len(events(finished, "attempt")) == 1


def test_a_write_that_fails_names_its_file_and_leaves_the_run_as_it_was(finished):
    before = sorted(finished.path.rglob("[!.]*"))
    without_room = ("sh", "-c", "ulimit -f 400; trap '' XFSZ; exec \"$@\"", "-")
    with finished.events.path.open("a") as file:
        file.write("\n" * 500_000)
    done = staffel("submit", finished.path, "--from-step", 5, prefix=without_room, status=1)
    assert f"{finished.events.path}: File too large" in done.stderr
    assert (finished.require_submission().number, committed.whole_steps(finished)) == (1, {5, 10})
    assert all(path.exists() for path in before)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_hang_up_leaves_no_temporary_directory(lab, tmp_path, number):
    for name in ("tmp", "bin"):
        (tmp_path / name).mkdir()
    (tmp_path / "bin/sbatch").write_text(f"#!/bin/sh\ntouch {tmp_path}/reached; exec sleep 60\n")
    (tmp_path / "bin/sbatch").chmod(0o755)
    variables = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    with subprocess.Popen([STAFFEL, "submit", lab.spec, "site=testcluster", "run_dir=run"], env=variables) as submit:
        wait_for((tmp_path / "reached").exists)
        assert list((tmp_path / "tmp").iterdir())
        submit.send_signal(number)
    assert not list((tmp_path / "tmp").iterdir())


def test_a_local_run_that_is_renamed_ends_with_the_reason_and_goes_on_from_its_new_place(lab):
    arguments = [STAFFEL, "submit", lab.spec, "run_dir=run", "train.steps=100000", "checkpoint.every_steps=2"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as submit:
        wait_for(lambda: committed.newest(Run(Path("run"))))
        moved = Run(Path("run").rename("moved").absolute())
        said = submit.communicate(timeout=120)[0]
    assert (submit.returncode, "has been moved" in said) == (1, True)
    assert "Traceback" not in said + moved.require_submission().job_log(None).read_text()
    assert not Path("run").exists()
    step = committed.newest(moved).step
    assert events(lab.resume(moved, f"train.steps={step + 1}"), "resumed")[0]["step"] == step
