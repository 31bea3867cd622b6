"""`checkpoint.export` without Slurm, and across jobs. Slurm's part is in cluster/test_export.py."""

import dataclasses
import shutil

import pytest
from support import events, staffel_json

from staffel.run.checkpoints import committed
from staffel.run.directory import Run
from staffel.spec.findings import Findings
from staffel.supervise.tasks.exporter import Exporter
from staffel.supervise.tasks.exports import pending_exports
from staffel.workloads.megatron.export_setup import check_exports, store_tokenizer

pytestmark = pytest.mark.slow
AFTER = "checkpoint.after_export=ls $STAFFEL_EXPORT/tokenizer.json >> evaluated"
EXPORTING = ("checkpoint.export=true", "data.tokenizer=bytes", "model.vocab=257", "train.global_batch=6")


@pytest.fixture(scope="module")
def trained(lab):
    return lab.train(*EXPORTING, "train.steps=5", "checkpoint.every_steps=1", "checkpoint.keep_every=2", AFTER)


@pytest.fixture
def run(trained, tmp_path):
    return Run(shutil.copytree(trained.path, tmp_path / "run", symlinks=True))


def evaluated(run):
    return sorted(
        int(line.split("/")[-2].removeprefix("step_")) for line in (run.path / "evaluated").read_text().split()
    )


def another_job(run):
    exporter = Exporter(run.last_submission(), [])
    exporter.start()
    exporter.finish()


def mark_permanent(run, step):
    checkpoint = next(each for each in committed.resumable(run) if each.step == step)
    dataclasses.replace(checkpoint.manifest, permanent=True).write(checkpoint.path)


def test_each_permanent_checkpoint_and_the_last_is_exported_once_also_if_marked_later(run):
    assert evaluated(run) == [2, 4, 5]
    mark_permanent(run, 3)
    for _ in range(2):
        another_job(run)
        assert evaluated(run) == [2, 3, 4, 5]
    assert not committed.held_steps(run)


@pytest.mark.long
def test_a_failed_export_stays_held_is_tried_three_times_and_is_caught_up_by_hand(run):
    mark_permanent(run, 3)
    (obstacle := run.exports / "step_0000003/mine").mkdir(parents=True)
    for _ in range(4):
        another_job(run)
    assert sum("Step 3 was not exported" in each["message"] for each in events(run, "warning")) == 3
    assert committed.held_steps(run) == {3}
    obstacle.rmdir()
    assert [each["step"] for each in staffel_json("export", run.path, "--pending")["exports"]] == [3]
    assert evaluated(run) == [2, 3, 4, 5]
    assert not committed.held_steps(run)


def test_a_step_that_was_trained_anew_is_exported_anew(run):
    checkpoint = next(each for each in committed.resumable(run) if each.step == 4)
    dataclasses.replace(checkpoint.manifest, recent_losses=[1.0]).write(checkpoint.path)
    assert [due.step for due in pending_exports(run.last_submission())] == [4]


def test_what_would_fail_in_the_side_job_is_found_at_submit(run):
    spec = run.last_submission().spec()
    store_tokenizer(spec, None, pytest.fail)
    assert (run.exports / ".tokenizer/tokenizer.json").exists()
    spec.data.tokenizer, spec.megatron = None, {"glu_linear_offset": 1.0}
    check_exports(spec, None, findings := Findings())
    assert "megatron.glu_linear_offset" in findings.errors[0]
    assert "Set data.tokenizer" in findings.errors[1]
