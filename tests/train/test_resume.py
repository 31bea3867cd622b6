import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
from support import events, largest_gap, rank_faults, series
from support.lab import layout

from staffel.data.tokenfile import write_token_file
from staffel.run.checkpoints import committed
from staffel.run.directory import Run

slow = pytest.mark.slow
long = pytest.mark.long
TWENTY = ("train.steps=20", "checkpoint.every_steps=10")
KILL_AT_TEN = partial(rank_faults.kill_after_commit, 10)
STOP_AT_TEN = partial(rank_faults.stop_during, 10)
FIELDS = ("loss", "grad_norm", "lr", "tokens", "validation_loss")


def steps(run):
    return [each.step for each in committed.resumable(run)]


def assert_resumed_at(run, step):
    assert events(run, "resumed")[-1]["step"] == step
    last_attempt = [line["step"] for line in run.metrics.read() if line["attempt"] == run.last_attempt()]
    assert last_attempt[0] == step + 1


def assert_follows(run, reference):
    assert series(run) == pytest.approx(series(reference), abs=1e-5, rel=0)
    assert series(run, "lr") == series(reference, "lr")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(layout(2), id="dp2"),
        pytest.param(layout(1), id="one-rank", marks=long),
        pytest.param(layout(4, tensor=2, pipeline=2), id="tp2-pp2", marks=long),
        pytest.param(layout(4, pipeline=2, virtual_pipeline=2), id="interleaved-dp2", marks=long),
        pytest.param((*layout(2, context=2), "train.precision=bf16"), id="cp2-bf16", marks=slow),
    ],
)
def test_resume_after_sigkill_gives_identical_losses_with_dropout(lab, overrides):
    overrides = (*TWENTY, "model.dropout=0.1", *overrides)
    run = lab.train(*overrides, rank_fault=KILL_AT_TEN, ends="failed")
    assert steps(run) == [10]
    lab.resume(run)
    assert_resumed_at(run, 10)
    for field in FIELDS:
        assert series(run, field) == series(lab.reference(*overrides), field)
    # The files of the last checkpoint hold every weight and moment.
    ours, theirs = (committed.newest(each).manifest.files for each in (run, lab.reference(*overrides)))
    assert {name: ours[name] for name in ours if name.endswith("distcp")}.items() <= theirs.items()


@slow
def test_resume_after_a_stop_gives_identical_losses(lab):
    overrides = (*TWENTY, "model.dropout=0.1", *layout(2))
    run = lab.train(*overrides, rank_fault=partial(rank_faults.stop_during, 7), ends="stopped")
    assert steps(run) == [7]
    assert series(lab.resume(run)) == series(lab.reference(*overrides))


@slow
def test_fp16_resumes_with_its_loss_scale_and_its_count_of_skipped_updates(lab):
    overrides = (*TWENTY, "train.precision=fp16", "model.init_std=0.001", "model.seq=4")
    overrides += ("train.global_batch=1", "train.micro_batch=1", "model.norm_eps=1e-10")
    reference = lab.reference(*overrides)
    assert None in series(reference, "grad_norm")[:10]
    run = lab.resume(lab.train(*overrides, rank_fault=KILL_AT_TEN, ends="failed"))
    assert series(run, "grad_norm") == series(reference, "grad_norm")
    assert series(run) == series(reference)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param(layout(4, tensor=2, pipeline=2), layout(3, tensor=1, pipeline=1), id="tp2-pp2-to-dp3", marks=slow),
        pytest.param(layout(3), layout(4, tensor=2, context=2), id="dp3-to-tp2-cp2", marks=slow),
        pytest.param(layout(1), layout(6, pipeline=2, virtual_pipeline=2), id="one-to-interleaved-dp3", marks=long),
        pytest.param(layout(6, tensor=2), layout(2, tensor=1, pipeline=2), id="tp2-dp3-to-pp2", marks=long),
        pytest.param(layout(4, pipeline=2, virtual_pipeline=2), layout(1, pipeline=1, virtual_pipeline=1), marks=long),
        pytest.param(layout(4), layout(2, context=2, overlap=False), id="other-buckets", marks=long),
    ],
)
def test_a_routine_checkpoint_resumes_in_another_layout_as_it_is(lab, before, after, record_property):
    run = lab.train(*TWENTY, *before, rank_fault=KILL_AT_TEN, ends="failed")
    saved = committed.newest(run)
    lab.resume(run, *after)
    record_property("largest_gap", largest_gap(series(run), series(lab.reference(*TWENTY))))
    assert_resumed_at(run, 10)
    assert_follows(run, lab.reference(*TWENTY))
    assert committed.resumable(run)[1] == saved


@slow
def test_buckets_that_are_padded_for_nccl_train_save_and_load_alike(lab):
    """This model is so small that the padding leaves two of three replicas with no slice at all."""
    faults = partial(rank_faults.several, rank_faults.pad_buckets_as_on_gpus, KILL_AT_TEN)
    run = lab.train(*TWENTY, *layout(6, pipeline=2), rank_fault=faults, ends="failed")
    assert sum(name.startswith("__") for name in committed.newest(run).manifest.files) == 2
    lab.resume(run, *layout(2, pipeline=1), rank_fault=rank_faults.pad_buckets_as_on_gpus)
    assert_follows(run, lab.reference(*TWENTY))


@slow
def test_a_lengthened_run_keeps_its_data_order_and_its_rates(lab):
    run = lab.resume(lab.train(), "train.steps=20")
    planned_from_the_start = lab.reference("train.steps=20", "optim.decay_steps=10")
    assert series(run) == series(planned_from_the_start)
    assert series(run, "lr") == series(lab.reference(), "lr") + [3e-4] * 10


@slow
def test_accepted_changes_beat_what_the_checkpoint_was_trained_with(lab):
    stopped = lab.train(*TWENTY, rank_fault=STOP_AT_TEN, ends="stopped")
    for change in ("optim.lr=1e-3", "optim.betas=[0.5,0.6]", "optim.weight_decay=5", "train.precision=bf16"):
        copy = Run(shutil.copytree(stopped.path, lab.new_run_dir(), symlinks=True))
        changed = series(lab.resume(copy, change, "train.steps=12", accept_changes=True))
        assert 1e-5 < abs(changed[11] - series(lab.reference(*TWENTY))[11]) < 0.2, change


@slow
def test_each_window_comes_once_an_epoch_across_shards_and_changes_of_weights_and_batch(lab, tmp_path):
    # Every token is its own position, so a sample shows which window it is.
    for name, first, last in (("a/0", 0, 203), ("a/1", 203, 300), ("a/2", 300, 481), ("b", 1000, 1241)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_token_file(str(tmp_path / name), [np.arange(first, last)], 2000)
    record = partial(rank_faults.record_samples, tmp_path / "samples")
    data = (f"data.root={tmp_path}", "data.sets=[{name: a, path: a, weight: 1}, {name: b, path: b, weight: 1}]")
    shape = ("model.vocab=2000", "model.seq=8", "train.global_batch=6", "validation.split=0", "train.steps=7")
    run = lab.train(*data, *shape, "train.micro_batch=2", rank_fault=record)
    lab.resume(
        run, "data.sets.a.weight=5", "train.global_batch=8", "train.steps=32", accept_changes=True, rank_fault=record
    )

    samples = np.fromfile(tmp_path / "samples", np.int64).reshape(-1, 9)
    assert np.mean(samples[:42, 0] < 1000) == 0.5
    assert np.mean(samples[42:, 0] < 1000) == pytest.approx(5 / 6, abs=0.01)
    for of_set, windows, tokens in (
        (samples[samples[:, 0] < 1000], 60, 481),
        (samples[samples[:, 0] >= 1000], 30, 241),
    ):
        epochs = [of_set[start : start + windows] for start in range(0, len(of_set) - windows + 1, windows)]
        assert epochs
        for epoch in epochs:
            assert set(Counter(epoch[:, 1:].ravel()).values()) == {1}
            assert len(np.unique(epoch)) == tokens


@slow
def test_the_bytes_read_on_resume_do_not_grow_with_the_ranks_that_load(lab, record_property):
    model = ("model.hidden=256", "model.ffn=768", "model.seq=4", "validation.every_steps=0")
    read = {}
    for ranks in (1, 4):
        run = lab.train(*TWENTY, *model, rank_fault=KILL_AT_TEN, ends="failed")
        read[ranks] = events(lab.resume(run, "train.steps=11", *layout(ranks)), "resumed")[0]["read_bytes"]
    size = events(run, "saved")[0]["bytes"]
    record_property("bytes", {"checkpoint": size, **read})
    # All of it for the checksums, and the optimizer's three quarters to load. Each rank also reads the index.
    assert 1.7 * size < read[1] < 1.85 * size
    assert read[4] < 1.03 * read[1]
