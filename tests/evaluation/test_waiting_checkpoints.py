"""The life cycle of a run's evaluations, with a shell script in place of the harness."""

import json
import shutil

import pytest
from support import ROOT, STAFFEL, events, staffel

from staffel.cluster.rank_command import RankCommand
from staffel.cluster.scheduler.side_jobs import evaluation_resources
from staffel.run.checkpoints import committed
from staffel.run.directory import Run
from staffel.run.evaluation.pending import pending_evaluations
from staffel.run.evaluation.task_set import TaskSet
from staffel.run.events import Ended
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec
from staffel.supervise.tasks.evaluation_job import _Worker
from staffel.supervise.tasks.evaluator import Evaluator
from staffel.workloads.megatron.evaluation import setup

BYTES = ("data.tokenizer=bytes", "model.vocab=257", "train.global_batch=6", "validation.every_steps=0")


@pytest.fixture(scope="module")
def behind(lab, tmp_path_factory):
    """A finished run whose evaluations have never started."""
    settings = ("train.steps=11", "checkpoint={every_steps: 0, keep_last: 1, keep_every: 4}")
    with pytest.MonkeyPatch.context() as patch:
        fetched = (tmp_path_factory.mktemp("set"), TaskSet(["any"], {}, [], None, {}))
        patch.setattr(setup, "fetch_task_set", lambda *_: fetched)
        patch.setattr(Evaluator, "is_wanted", False)
        return lab.train(*BYTES, *settings, "evaluation={tasks: [any], every_steps: 2, backlog: 2}")


@pytest.fixture
def run(behind, tmp_path):
    return Run(shutil.copytree(behind.path, tmp_path / "run", symlinks=True))


def pending(run):
    return [due.step for due in pending_evaluations(run.last_submission(), 11)]


def work_off(run, script):
    """Let a job of the run start its side jobs. The script gets the work directory as $1."""
    (program := run.path / "harness").write_text(f'#!/bin/bash\nset -- "${{@: -1}}"\n{script}\n')
    program.chmod(0o700)
    Evaluator(run.last_submission(), RankCommand(program=(str(program),))).finish()


@pytest.mark.slow
def test_a_backlog_keeps_only_the_newest_checkpoints_from_pruning_and_names_the_others(run):
    assert [each["step"] for each in events(run, "saved")] == [2, 4, 6, 8, 10, 11]
    assert committed.held_steps(run) == {10, 11}
    assert pending(run) == [4, 8, 10, 11]
    assert [each["message"].split()[6] for each in events(run, "warning")] == ["2", "6"]


@pytest.mark.slow
def test_an_evaluation_that_keeps_dying_is_given_up_and_status_says_so_while_the_others_go_on(run):
    work_off(
        run,
        'mkdir "$1/model"; tr -d " \\n" < "$1/request.json" | grep -qF [10] && kill -9 $$; echo {} > "$1/answer.json"',
    )
    assert [each["step"] for each in events(run, "evaluation_started")] == [4, 8, 10, 10, 10, 11]
    assert [each["step"] for each in events(run, "evaluated")] == [4, 8, 11]
    assert not pending(run)
    assert not committed.held_steps(run)
    assert not (run.path / "evaluation/work").exists()
    status = " ".join(staffel("status", run.path).stdout.split())
    assert "finished" in status
    assert "Step 10 has no scores: its evaluation failed or was killed 3 times" in status


@pytest.mark.slow
def test_a_step_that_is_trained_anew_to_the_same_loss_is_scored_anew(run, lab, monkeypatch):
    work_off(run, 'echo {} > "$1/answer.json"')
    losses = [each["loss"] for each in events(run, "evaluated")]
    monkeypatch.setattr(Evaluator, "is_wanted", False)
    lab.resume(run, from_step=8, accept_changes=True)
    assert [(due.step, due.loss) for due in pending_evaluations(run.last_submission(), 11)] == [
        (10, losses[2]),
        (11, losses[3]),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "scored"), [("checkpoint.keep_last=2", [4, 8, 10, 11]), ("evaluation.backlog=3", [4])]
)
def test_a_job_at_work_outlasts_any_change_to_a_finished_run_but_that_of_its_own_keys(run, change, scored):
    work_off(run, f'[[ -d submissions/2 ]] || {STAFFEL} submit . {change}; echo {{}} > "$1/answer.json"')
    assert run.last_submission().number == 2
    assert [each["step"] for each in events(run, "evaluated")] == scored


@pytest.mark.slow
def test_turning_evaluation_off_releases_the_waiting_checkpoints(run, lab):
    lab.freeze(run.path, "evaluation.tasks=[]", "train.steps=12", accept_changes=True)
    assert not committed.held_steps(run)


@pytest.mark.slow
@pytest.mark.parametrize(("since", "gpus"), [("finished", 1), ("stopped", 0), ("resubmitted", 0)])
def test_a_local_evaluation_takes_a_gpu_only_once_the_run_has_finished(run, lab, since, gpus):
    submission = run.last_submission()
    plan = submission.path / "evaluation.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"gpus": 1}))
    if since == "stopped":
        submission.record(Ended(state="stopped", cause=None, detail=None))
    if since == "resubmitted":
        lab.freeze(run.path, "train.steps=12", accept_changes=True)
    assert _Worker(submission, {}, [])._request(pending_evaluations(submission, 11)[0]).gpus == gpus


def teuken(*overrides):
    return load_spec(ROOT / "configs/teuken7b.yaml", ["job.account=ours", *overrides], Findings(dry_run=True))[0]


def test_a_side_job_asks_for_the_gpus_that_the_weights_need_within_the_partitions_time():
    spec = teuken("evaluation.sbatch.partition=develbooster")
    resources = evaluation_resources(spec, setup.gpus_for_a_job(spec))
    assert (resources["gres"], resources["partition"], resources["time"]) == ("gpu:1", "develbooster", 120)
    assert setup.gpus_for_a_job(teuken("model.layers=128")) == 2
    with pytest.raises(setup.InputError, match=r"Raise evaluation\.gpus"):
        setup.gpus_for_a_job(teuken("model.layers=128", "evaluation.gpus=1"))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["site=capella"], {"mem": "192000M", "time": 240}),
        (["site=capella", "evaluation.sbatch.mem-per-gpu=90G"], {"mem-per-gpu": "90G", "time": 240}),
        (["site=juwels-booster"], {"time": 240}),
        (["site=leonardo", "evaluation.sbatch.qos=boost_qos_dbg"], {"mem": "123392M", "time": 30}),
    ],
)
def test_a_gpu_job_asks_for_its_share_of_the_memory_and_keeps_to_its_qos(overrides, expected):
    resources = evaluation_resources(teuken(*overrides), 1)
    assert {name: value for name, value in resources.items() if name.startswith(("mem", "time"))} == expected


def test_a_cpu_job_for_large_weights_is_told_what_memory_to_ask_for():
    spec = teuken("site=leonardo")
    assert "Set evaluation.sbatch.mem=20G" in setup.memory_doubt(spec, 0)
    spec.evaluation.sbatch["mem"] = "20G"
    assert not setup.memory_doubt(spec, 0)
