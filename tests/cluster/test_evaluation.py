"""Evaluations as jobs of real Slurm, whose nodes have no route to any network."""

from pathlib import Path

import pytest
from support import eval_tasks, events, wait_for

from staffel.run.checkpoints import committed
from staffel.run.directory import Run
from staffel.run.scores import read_scores

pytestmark = [pytest.mark.slow, pytest.mark.long]
SMALL = ("job.nodes=1", "job.ranks_per_node=1", "train.global_batch=4", "validation.every_steps=0", "run_dir=run")
TASKS = ("evaluation.tasks=[choice,prose]", "evaluation.task_dir=tasks")


@pytest.fixture(autouse=True)
def _own_tasks(tmp_path, monkeypatch):
    eval_tasks.write_tasks(tmp_path / "tasks")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hugging-face"))


def await_stand_by(run):
    """Wait until a side job is at work, and return its id and its step."""
    found = wait_for(lambda: [each for each in events(run, "evaluation_queued") if each["is_stand_by"]], 400, 0.5)
    return found[0]["after"][0], found[0]["step"]


def test_a_job_that_is_killed_after_the_runs_end_is_repeated_and_scores_as_a_job_by_hand(cluster):
    submitted = cluster.json("submit", "tiny", *SMALL, *TASKS, "train.steps=3")
    run = Run(Path(submitted["run_dir"]))
    job_id, _ = await_stand_by(run)
    wait_for(lambda: submitted["job_id"] not in cluster.jobs(), pause_seconds=0.5)
    assert not events(run, "evaluated")
    cluster.run("scancel", "--signal=KILL", "--full", job_id)
    wait_for(lambda: events(run, "evaluated"), 400, 0.5)
    cluster.await_idle()
    assert [each["step"] for each in events(run, "evaluation_started")] == [3, 3]
    as_it_went = [score.value for score in read_scores(run).entries]
    by_hand = cluster.json("evaluate", "run", "--slurm", "--task-dir", "tasks", timeout=600)
    assert [score["value"] for score in by_hand["scores"]] == as_it_went
    assert len(as_it_went) == 4
    assert not committed.held_steps(run)
    assert [path.name[:6] for path in sorted((run.path / "evaluation").iterdir())] == [".lock", "tasks-"]


def test_training_goes_on_and_prunes_around_the_checkpoint_of_an_evaluation_whose_node_crashes(cluster):
    settings = ("train.steps=1000000", "checkpoint={every_steps: 5, keep_last: 1}", "evaluation.every_steps=10")
    run = Run(Path(cluster.json("submit", "tiny", *SMALL, *TASKS, *settings, "evaluation.backlog=1")["run_dir"]))
    job_id, step = await_stand_by(run)
    pruned_before = len(events(run, "pruned"))
    cluster.control("crash", cluster.job(job_id, "NodeList"))
    wait_for(lambda: events(run, "evaluated"), 400, 0.5)
    meanwhile = [each for each in events(run, "pruned") if each["time"] < events(run, "evaluated")[0]["time"]]
    assert len(meanwhile) > pruned_before
    assert step not in [each for event in meanwhile for each in event["steps"]]
    assert [each["step"] for each in events(run, "evaluation_started")][:2] == [step, step]
    assert read_scores(run).entries[0].step == step
    assert len(committed.held_steps(run)) <= 3
    assert (len(events(run, "attempt")), events(run, "setback")) == (1, [])
