"""On real Slurm, the last checkpoint is scored after the training job has left. The trackers must still get that."""

import json
import sys
from pathlib import Path

import pytest
from support import events
from support.eval_tasks import write_tasks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from staffel.run.directory import Run
from staffel.run.scores import read_scores

pytestmark = [pytest.mark.slow, pytest.mark.long]
SMALL = ("train.steps=4", "train.global_batch=8", "validation.every_steps=0", f"job.python={sys.executable}")


def test_the_side_job_and_a_follower_pass_on_the_last_score_and_a_side_job_averages(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    scoring = ("evaluation={tasks: [choice], every_steps: 2}", f"evaluation.task_dir={write_tasks(tmp_path / 'tasks')}")
    tracking = ("tensorboard=by-job", "wandb=lm", "wandb.from_job=true")
    run = Run(Path(cluster.json("submit", "tiny", *SMALL, *scoring, *tracking, "run_dir=run")["run_dir"]))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    cluster.staffel("sync", "run", "--follow", "--tensorboard=by-follower", timeout=600)
    cluster.await_idle()
    assert events(run, "ended")[-1]["time"] < events(run, "evaluated")[-1]["time"]
    expected = [(score.step, pytest.approx(score.value)) for score in read_scores(run).entries if score.metric == "acc"]
    assert len(expected) == 2
    for name in ("by-job", "by-follower"):
        (directory,) = tmp_path.glob(f"{name}/*/scores")
        board = EventAccumulator(str(directory)).Reload()
        (chart,) = (tag for tag in board.Tags()["scalars"] if tag.startswith("scores/choice/acc "))
        assert [(each.step, each.value) for each in board.Scalars(chart)] == expected
    receipt = json.loads((run.trackers / "wandb-offline.scores.json").read_text())
    assert len(receipt[-1]) == len(read_scores(run).entries) and list(run.trackers.glob("wandb/*-scores/*.wandb"))

    assert cluster.json("export", "run", "by-slurm", "--average=last:2", "--slurm")["average"] == [2, 4]
    cluster.staffel("export", "run", "here", "--average=2,4")
    assert Path("by-slurm/model.safetensors").read_bytes() == Path("here/model.safetensors").read_bytes()
