"""What `submit` fetches, freezes and refuses. The harness is real, and the Hub is a stand-in."""

import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, eval_tasks, events, staffel, staffel_json
from support.dataset_hub import REPOSITORY, dataset_hub
from support.eval_tasks import write_task

from staffel import api
from staffel.errors import InputError
from staffel.run import sharing
from staffel.run.evaluation.request import Request
from staffel.run.evaluation.task_set import TaskSet
from staffel.run.scores import read_scores
from staffel.spec.findings import Findings
from staffel.spec.loading.load import load_spec
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.workloads.megatron.evaluation.fetching import copy_task_set
from staffel.workloads.megatron.evaluation.launcher import ranks_python_command

BYTES = ("data.tokenizer=bytes", "model.vocab=257", "train.global_batch=6", "validation.every_steps=0", "train.steps=2")


@pytest.fixture
def folder(tmp_path):
    return eval_tasks.write_tasks(tmp_path / "tasks")


def freeze(lab, folder, tasks, *overrides):
    own = (f"evaluation.task_dir={folder}", f"evaluation.tasks=[{tasks}]")
    return lab.freeze(lab.spec, f"run_dir={folder.with_name('run')}", *BYTES, *own, *overrides)


@pytest.mark.parametrize(
    ("override", "fault"),
    [
        ("data.tokenizer=null", "an evaluation needs the tokenizer"),
        ("megatron.glu_linear_offset=1.0", r"Set evaluation\.tasks=\[\]"),
        ("evaluation.task_dir=nowhere", "nowhere is not a directory"),
        ("evaluation.gpus=1", "more than the 0 of a node"),
        ("evaluation.sbatch.export=HF_TOKEN=hf_" + "a1B2" * 9, "holds a secret"),
    ],
)
def test_a_dry_run_finds_what_needs_no_harness(lab, override, fault):
    with pytest.raises(InputError, match=fault):
        api.dry_run(str(lab.spec), [*BYTES, "evaluation=hellaswag", override], SubmitOptions())


def test_a_script_of_ones_own_is_refused():
    with pytest.raises(InputError, match=r"scores\.jsonl"):
        api.dry_run(str(ROOT / "examples/transformers/spec.yaml"), ["evaluation.tasks=[piqa]"], SubmitOptions())


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "changes", "fault"),
    [
        ("helaswag", {}, "task helaswag. Did you mean hellaswag?"),
        ("humaneval", {}, "runs code that the model writes"),
        ("mine", {"dataset_kwargs": {"data_files": {"test": "lost.jsonl"}}}, "cannot be loaded.*lost.jsonl"),
        ("mine", {"dataset_path": REPOSITORY, "dataset_kwargs": {}}, "cannot be loaded.*someone/quiz"),
        ("mine", {"doc_to_text": "{{no_such_field}}"}, "cannot be loaded.*no_such_field"),
        ("mine", {"num_fewshot": 50}, "cannot be loaded"),
        ("mine", {"like": "words", "generation_kwargs": {"until": ["."]}}, "up to 256 tokens.*context of 32"),
    ],
)
def test_a_task_that_would_fail_is_refused_before_the_run_exists(lab, folder, task, changes, fault):
    write_task(folder, "mine", **changes)
    with pytest.raises(InputError, match=fault):
        freeze(lab, folder, task)
    assert not folder.with_name("run").exists()


def test_a_private_file_among_the_tasks_keeps_their_copy_private(folder, tmp_path):
    receipt = TaskSet(["choice"], {}, [], None, {"examples.jsonl": 0})
    copy_task_set(folder, receipt, tmp_path / "open", folder)
    (folder / "examples.jsonl").chmod(0o600)
    copy_task_set(folder, receipt, tmp_path / "closed", folder)
    assert [(tmp_path / name).stat().st_mode & 0o044 for name in ("open", "closed")] == [0o044, 0]


def test_sharing_a_run_does_not_open_the_secrets_of_an_evaluation_under_way(lab, tmp_path):
    overrides = [f"run_dir={tmp_path / 'run'}", f"env.HF_TOKEN=hf_{'a1B2' * 9}", "share=true"]
    spec = load_spec(lab.spec, overrides, Findings(dry_run=True))[0]
    (work_dir := tmp_path / "run/evaluation/by-hand-1").mkdir(parents=True)
    _, script = ranks_python_command(spec, Request(["piqa"]), work_dir, [], is_on_a_node=True)
    sharing.apply_share(spec)
    assert "a1B2" in Path(script).read_text()
    assert (work_dir.stat().st_mode & 0o070, Path(script).stat().st_mode & 0o077) == (0o070, 0)


@pytest.mark.slow
def test_a_python_without_the_harness_is_refused(lab, folder):
    (python := folder.with_name("python")).write_text(f'#!/bin/bash\nexec {sys.executable} -S "$@"\n')
    python.chmod(0o700)
    with pytest.raises(InputError, match=r"needs lm_eval 0\.4\.13 or newer"):
        freeze(lab, folder, "choice", f"job.python={python}")


@pytest.mark.long
def test_a_dataset_from_the_hub_is_fetched_at_submit_and_the_job_needs_no_hub_and_no_cache(lab, folder, monkeypatch):
    write_task(folder, "remote", dataset_path=REPOSITORY, dataset_kwargs={})
    monkeypatch.setenv("HF_HOME", str(cache := folder.with_name("cache")))
    files = {"test.jsonl": (folder / "examples.jsonl").read_bytes(), "README.md": b"A quiz.\n"}
    with dataset_hub(files, monkeypatch):
        submission = freeze(lab, folder, "remote,choice")
    shutil.rmtree(cache)
    run = lab.supervise(submission)
    values = {(score.task, score.metric): score.value for score in read_scores(run).entries}
    assert len(values) == 4, events(run, "warning")
    assert [values["remote", name] == values["choice", name] for name in ("acc", "acc_norm")] == [True, True]
    assert not cache.exists()


@pytest.mark.long
def test_own_tasks_never_change_silently(lab, folder):
    data = shutil.copy(folder / "examples.jsonl", folder.with_name("outside.jsonl"))
    write_task(folder, "mine", dataset_kwargs={"data_files": {"test": str(data)}})
    run = lab.supervise(freeze(lab, folder, "mine"))
    (version,) = {score.version for score in read_scores(run).entries}

    write_task(folder, "mine", doc_to_text="Q: {{question}}", dataset_kwargs={"data_files": {"test": str(data)}})
    assert "has changed, and the run keeps its copy" in staffel("submit", run.path, "--dry-run").stderr
    data.write_text(data.read_text().replace("self", "this"))
    assert "has changed since it was fetched" in staffel("evaluate", run.path, status=2).stderr

    own = (f"evaluation.task_dir={folder}", "evaluation.tasks=mine")
    staffel("submit", lab.spec, f"run_dir={run.path}", *BYTES, *own, "--update")
    assert events(run, "submitted")[-1]["changes"][0].startswith(f"the task mine: {version} -> ")
    assert staffel_json("evaluate", run.path, "--pending")["evaluations"] == []
    assert staffel_json("evaluate", run.path)["scores"][0]["version"] != version
