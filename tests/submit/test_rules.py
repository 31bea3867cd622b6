"""What `submit` does with data, and with a run that exists."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import series, staffel, staffel_json
from support.lab import write_text_shard

from staffel.data.tokenfile import write_token_file
from staffel.errors import InputError
from staffel.run.directory import Run
from staffel.run.events import Ended
from staffel.submit.existing_run.continuation import SubmitOptions
from staffel.submit.overview import cautions, summary
from staffel.submit.proposal import propose


@pytest.fixture
def proposal(tmp_path_factory):
    return lambda target, *overrides, **consent: propose(
        str(target), overrides, SubmitOptions(**consent), tmp_path_factory.mktemp("temp_dir")
    )


@pytest.fixture
def finished(lab, tmp_path):
    return Run(shutil.copytree(lab.reference().path, tmp_path / "runs/small", symlinks=True))


def test_faults_in_the_spec_the_data_and_the_image_come_in_one_refusal(lab, tmp_path):
    write_token_file("wide", [np.arange(1000)] * 20, 999)
    write_text_shard(tmp_path / "short", "too short to hold anything out " * 3)
    Path("lonely.bin").touch()
    sets = "data.sets=[wide, short, gone, lonely]"
    done = staffel("submit", lab.spec, "data.root=.", sets, "parallel.pipeline=3", "container.image=no.sif", status=2)
    for fault in (
        "does not divide",
        "token id 999",
        "tokens for validation",
        "no .bin and .idx",
        "lonely.idx",
        "no.sif",
    ):
        assert fault in done.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("path", ["code", "code/", "code/*", "code/*.bin", "co*/?", "[code/b.idx, code/a]"])
def test_a_set_is_a_directory_a_glob_or_a_list(lab, proposal, path):
    (found,) = proposal(lab.spec, "data.sets=[{path: x}]", f"data.sets.0.path={path}").planner.datasets
    assert found.fingerprint == proposal(lab.spec).planner.datasets[0].fingerprint


def test_a_shard_that_is_both_trained_and_validated_on_is_refused(lab, proposal):
    with pytest.raises(InputError, match="hold the same tokens"):
        proposal(lab.spec, "validation.sets=[code/a]")


def test_the_summary_gives_shares_and_epochs_and_warns_of_many(lab, proposal):
    found = proposal(lab.spec, "train.steps=1000")
    # A quarter of 1000 x 24 samples, of 32 tokens each, from the 10,800 that are not held out.
    assert "prose   25.0%  10.8k tokens  17.80 epochs" in "\n".join(summary(found))
    assert any("prose is read 17.8 times" in caution for caution in cautions(found))


def test_a_directory_with_other_files_is_not_taken_over(lab, proposal):
    Path("thesis.tex").touch()
    with pytest.raises(InputError, match="is not a run"):
        proposal(lab.spec, "run_dir=.")


@pytest.mark.slow
def test_a_finished_run_says_so_and_starts_nothing(lab, finished):
    assert "already finished" in staffel("submit", lab.spec).stdout
    assert staffel_json("submit", "small")["state"] == "finished"
    assert finished.last_submission().number == 1


def test_a_different_spec_is_shown_and_needs_update(lab, finished, proposal):
    with pytest.raises(InputError, match=r"(?s)train.steps: 10 -> 20\n.*add --update\."):
        proposal(lab.spec, "train.steps=20")
    longer = proposal(lab.spec, "train.steps=20", "job.ranks_per_node=2", "parallel.pipeline=2", update=True)
    assert (longer.planner.resume_step, longer.spec.optim.decay_steps) == (10, 10)


@pytest.mark.parametrize(
    "change", ["optim.lr=1e-3", "optim.schedule=linear", "train.global_batch=12", "data.sets.0.weight=1"]
)
def test_a_change_to_the_training_needs_accepting(lab, finished, proposal, change):
    for target, consent in ((lab.spec, {"update": True}), (finished.path, {})):
        with pytest.raises(InputError, match=r"add --accept-changes\."):
            proposal(target, "train.steps=20", change, **consent)
        assert not proposal(target, "train.steps=20", change, **consent, accept_changes=True).status_if_no_job_needed


@pytest.mark.parametrize(
    "change", ["model.layers=2", "train.seed=1", "validation.split=0.2", "megatron.qk_layernorm=true"]
)
def test_what_a_checkpoint_depends_on_cannot_change(finished, proposal, change):
    with pytest.raises(InputError, match="cannot change"):
        proposal(finished.path, change, accept_changes=True)


def test_a_name_that_is_also_a_specs_is_refused_with_the_way_to_change_the_run_alone(lab, proposal):
    lab.freeze(lab.spec, "optim.lr=0.01").record(Ended(state="stopped", cause=None, detail=""))
    with pytest.raises(InputError, match=r"optim\.lr: 0\.01 -> ") as refusal:
        proposal(lab.spec, "train.steps=20")
    _, target, _ = shlex.split(str(refusal.value).split("`")[1])
    kept = proposal(target, "train.steps=20").spec
    assert (kept.optim.lr, kept.train.steps) == (0.01, 20)


def test_a_run_without_a_checkpoint_can_change_in_any_way(lab, proposal):
    lab.freeze(lab.spec).record(Ended(state="failed", cause="memory", detail=""))
    assert proposal(lab.spec, "model.layers=2", "train.steps=99", update=True).spec.optim.decay_steps == 99
    found = proposal("runs/small", "model.layers=2", "train.steps=99")
    assert (found.spec.optim.decay_steps, str(found.changes[0])) == (99, "model.layers: 4 -> 2")


def test_a_dry_run_says_what_a_real_submit_would_be_refused_for(lab, finished):
    assert "add --update" in staffel("submit", lab.spec, "train.steps=20", "--dry-run").stderr


def test_a_new_name_does_not_change_the_old_run(finished, proposal):
    with pytest.raises(InputError, match="keeps its name"):
        proposal(finished.path, "name=other", "train.steps=20")


def test_a_run_with_relative_paths_continues_from_any_directory(lab, proposal, monkeypatch, tmp_path):
    monkeypatch.chdir(lab.root)
    submission = lab.freeze(lab.spec, "data.root=null", f"run_dir={tmp_path}/run")
    submission.record(Ended(state="stopped", cause=None, detail=None))
    monkeypatch.chdir(tmp_path)
    assert len(proposal("run", "data.sets.prose.path=prose.bin").planner.datasets) == 2


def test_status_shows_the_step_that_a_run_went_back_to_and_a_damaged_checkpoint(lab, finished):
    (finished.checkpoints / "step_0000010/.metadata").write_bytes(b"")
    status = staffel_json("status", "small")
    assert (status["checkpoint_step"], "step_0000010 is damaged" in status["warnings"][0]) == (5, True)
    lab.freeze(finished.path, from_step=5)
    status = staffel_json("status", "small")
    assert (status["step"], status["loss"]) == (5, series(finished)[4])


def test_a_run_cannot_be_shortened_to_before_its_checkpoint(finished, proposal):
    with pytest.raises(InputError, match="past the new end"):
        proposal(finished.path, "train.steps=7")


def test_a_length_in_tokens_counts_the_steps_of_an_earlier_batch_size(finished, proposal):
    tokens = 10 * 24 * 32 + 5 * 48 * 32
    found = proposal(finished.path, f"train.tokens={tokens}", "train.global_batch=48", accept_changes=True)
    assert found.spec.train.steps == 15


def test_a_decay_that_does_not_end_with_the_run_gets_a_warning(lab, finished, proposal):
    assert "the learning rate stays 0.0003" in "".join(cautions(proposal(finished.path, "train.steps=20")))
    assert "ends before its decay" in "".join(cautions(proposal(lab.spec, "name=new", "optim.decay_steps=50")))


@pytest.mark.slow
def test_moved_data_is_the_same_data_and_other_content_is_not(lab, finished, proposal, tmp_path):
    moved = tmp_path / "moved"
    shutil.copytree(lab.root, moved, ignore=shutil.ignore_patterns("run*"))
    (moved / "code/a.bin").rename(moved / "code/z.bin")
    (moved / "code/a.idx").rename(moved / "code/z.idx")
    lab.resume(finished, f"data.root={moved}", "train.steps=12")
    assert series(finished) == series(lab.reference("train.steps=20", "optim.decay_steps=10"))[:12]

    write_text_shard(moved / "code/new", "A shard that came later. " * 200)
    assert len(proposal(finished.path, "train.steps=20", "validation.every_steps=2").planner.datasets[0].shards) == 2
    with pytest.raises(InputError, match="set code: its old content -> other content"):
        proposal(lab.spec, f"data.root={moved}", "train.steps=20", update=True)


@pytest.mark.slow
def test_a_further_validation_set_is_used_whole_and_kept_out_of_the_mean(lab, tmp_path):
    write_text_shard(tmp_path / "extra", "Something else entirely. " * 9)
    run = lab.train(f"validation.sets=[{tmp_path}/extra]")
    assert series(run, "validation_losses")[-1].keys() == {"code", "prose", "extra"}
    assert series(run, "validation_loss") == series(lab.reference(), "validation_loss")
    assert series(run) == series(lab.reference())
