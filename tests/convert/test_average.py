"""An average must be the mean of the separate exports, which torch computes here."""

import json
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from support import ROOT
from support.lab import layout

from staffel.cli.run.export import export as command
from staffel.convert import export
from staffel.convert.average import MeanWeights, chosen_steps
from staffel.convert.checkpoint.arrays import as_dtype, as_float32
from staffel.errors import InputError
from staffel.run.checkpoints import committed
from staffel.run.checkpoints.manifest import OPTIMIZER
from staffel.run.directory import Run
from staffel.storage.archive import Archive

slow, long = pytest.mark.slow, pytest.mark.long
EACH_STEP = ("train.steps=3", "train.global_batch=12", "checkpoint.every_steps=1", "validation.every_steps=0")
EACH_STEP += ("model.layers=2", "optim.lr=5e-2", "optim.warmup_steps=0")
EXPERTS = "model.experts={count: 4, top_k: 2, ffn: 16, scores: sigmoid, bias: true, shared_ffn: 16, bias_rate: 0.1}"


def exported(run, target, *options, status=0):
    done = CliRunner().invoke(command, [str(run.path), target, "--no-tokenizer", *options])
    assert done.exit_code == status, (done.output, done.exception)
    return done.output if status else load_file(f"{target}/model.safetensors")


def assert_is_the_mean(run, steps, *options):
    separate = [exported(run, f"step{step}", f"--step={step}", *options) for step in steps]
    average = exported(run, "mean", "--average", ",".join(map(str, steps)), *options)
    assert average.keys() == separate[0].keys()
    for name, tensor in average.items():
        mean = sum(each[name].double() for each in separate) / len(steps)
        assert tensor.dtype == separate[-1][name].dtype and torch.equal(tensor, mean.to(tensor.dtype)), name
    assert not any(all(torch.equal(average[name], each[name]) for name in each) for each in separate)
    return average


@pytest.fixture
def old(tmp_path):
    """A run of format 1. Its checkpoints of steps 6 and 12 are `portable`, and that of step 9 is `fast`."""
    with tarfile.open(ROOT / "tests/compatibility/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Run.open(tmp_path / "runs/old")


def test_it_is_the_mean_of_the_separate_exports_and_says_so(old):
    for path in committed.checkpoint_path(old, 6).glob(f"{OPTIMIZER}*"):
        path.unlink()
    (committed.checkpoint_path(old, 6) / committed.THINNED).touch()
    assert_is_the_mean(old, (6, 9, 12))
    receipt, newest = (json.loads(Path(name, "staffel.json").read_text()) for name in ("mean", "step12"))
    assert receipt == newest | {"average": [6, 9, 12]} and newest["average"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "average", "answer"),
    [
        (None, "12, 6", (6, 12)),
        (None, "last:2", (9, 12)),
        (9, "last:2", (6, 9)),
        (None, "last:4", "has only 3 up to step 12"),
        (10, "last:2", "no checkpoint of step 10"),
        (None, "6,7", "no checkpoint of step 7. The nearest: 6, 9, 12."),
        (None, "6,9,6", "step 6 more than once"),
        (12, "6,9", "Leave out --step"),
        *((None, text, "takes two or more steps") for text in ("", "6", "6,", "6,-9", "6,9.0", "last:1", "last:²")),
    ],
)
def test_steps_are_named_in_a_list_or_as_the_last_few_and_mistakes_are_explained(old, step, average, answer):
    if isinstance(answer, tuple):
        assert chosen_steps(old, step, average) == answer
    else:
        with pytest.raises(InputError, match=answer):
            chosen_steps(old, step, average)


def test_all_checkpoints_are_held_while_they_are_read_and_a_replaced_one_is_read_again(old):
    calm, path, held = exported(old, "calm", "--average=last:3"), committed.checkpoint_path(old, 6), []

    def meanwhile(done_bytes, _):
        if done_bytes and not held:
            held.extend(sorted(committed.held_steps(old)))
            path.rename(path.with_suffix(".replaced"))

    export.export(export.ExportRequest(old, 12, Path("live").absolute(), average=(6, 9, 12)), {}, meanwhile)
    assert held == [6, 9, 12] and not committed.held_steps(old)
    torch.testing.assert_close(load_file("live/model.safetensors"), calm, atol=0, rtol=0)


def test_a_flipped_bit_in_an_older_checkpoint_is_found(old):
    weights = export.open_weights(committed.checkpoint_path(old, 6), old.last_submission().spec())
    stored = weights.parts(["decoder.layers.mlp.linear_fc2.weight"])[0].tensor()
    content = bytearray(stored.path.read_bytes())
    content[stored.offset_bytes] ^= 1
    stored.path.write_bytes(content)
    assert f"{stored.path} is damaged" in exported(old, "mean", "--average=last:3", status=1)


@pytest.mark.parametrize(("dtype", "fraction_bits"), [("bfloat16", 7), ("float16", 10)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_mean_is_rounded_only_once(dtype, fraction_bits, sign):
    # Each lies within float32's last bit of a tie, or on it. Rounding to float32 first would make a tie of all.
    unit = Fraction(1, 2**fraction_bits)
    exact = [1 + units * unit / 2 + Fraction(nudge, 2**40) for units in (1, 3) for nudge in (-1, 0, 1)]
    rounded = as_float32(as_dtype(np.array([sign * float(value) for value in exact]), dtype))
    assert rounded.tolist() == [sign * float(round(value / unit) * unit) for value in exact]


def test_the_mean_of_many_needs_no_more_memory_than_that_of_two():
    class Ones:
        def read(self, key, index, rows):
            return np.ones((len(rows), 1000), np.float16)

    def peak_bytes(count):
        tracemalloc.start()
        try:
            assert (MeanWeights([Ones()] * count).read("weight", (), range(100)) == 1).all()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(40) < 1.05 * peak_bytes(2)


@slow
def test_the_program_of_a_side_job_averages_too(old):
    Path("none").mkdir()
    arguments = [old.path, "12", Path("job").absolute(), "--tokenizer-files=none", "--average=6,12"]
    printed = subprocess.check_output([sys.executable, "-m", "staffel.convert", *arguments], text=True)
    assert "the mean of steps 6 and 12" in printed
    here = exported(old, "here", "--average=6,12")
    torch.testing.assert_close(load_file("job/model.safetensors"), here, atol=0, rtol=0)


@slow
def test_checkpoints_of_different_layouts_average_in_bf16_with_router_biases_in_fp32(lab):
    latent = ("model.query_groups=4", "model.latent={kv_rank: 24, rope_dim: 8}")
    run = lab.train(*EACH_STEP, *latent, EXPERTS, "train.precision=bf16", "train.steps=2", "optim.schedule=constant")
    lab.resume(run, "train.steps=3", *layout(2, tensor=2, expert=2))
    average = assert_is_the_mean(run, (1, 2, 3))
    assert average["model.layers.0.mlp.gate.weight"].dtype == torch.bfloat16
    assert average["model.layers.0.mlp.gate.e_score_correction_bias"].dtype == torch.float32


@slow
def test_lora_averages_the_merged_weights_and_refuses_to_average_adapters(lab):
    run = lab.train(*EACH_STEP, "model.layers=4", f"init_from={lab.reference().path}", "lora.rank=2")
    assert_is_the_mean(run, (1, 2, 3), "--merged")
    assert "Add --merged" in exported(run, "adapter", "--average=last:2", "--adapter", status=2)


@long
def test_an_archive_is_averaged_and_named_when_only_it_has_the_steps(lab, tmp_path):
    run = Run(shutil.copytree(lab.reference().path, tmp_path / "run", symlinks=True))
    submission = lab.freeze(run.path, f"checkpoint.archive={tmp_path}/archive", "train.steps=11")
    assert committed.make_permanent(export.checkpoint_at(run, 5), keeps_optimizer=True)
    Archive(archive := Run(committed.archive_path(submission.launch_spec()))).update(run)
    shutil.rmtree(committed.checkpoint_path(run, 5))
    assert str(archive.path) in exported(run, "mean", "--average=5,10", status=2)
    assert_is_the_mean(archive, (5, 10))


@slow
def test_steps_from_both_sides_of_a_change_to_the_model_are_refused(lab, tmp_path):
    run = lab.train(*EACH_STEP)
    lab.resume(run, "megatron.softmax_scale=0.5", from_step=2, accept_changes=True)
    assert "differ in megatron.softmax_scale" in exported(run, "mean", "--average=2,3", status=2)
