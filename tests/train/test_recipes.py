"""Ramps, phases and turns of the rate, through the real submit, supervisor and trainer."""

import shutil
from functools import partial

import numpy as np
import pytest
from support import events, rank_faults, series
from support.lab import layout

from staffel.data.corpus.datasets import open_datasets
from staffel.data.corpus.sample_order import derive_seed, permute
from staffel.data.tokenfile import write_token_file
from staffel.run.directory import Run

pytestmark = pytest.mark.slow
SEQ = 32
# Batches of 8, 8, 8, 8, 16, 16 and then 24. Prose rests until sample 40, which is in the middle of step 5.
RECIPE = (
    f"train.batch_ramp={{start: 8, increment: 8, tokens: {64 * SEQ}}}",
    "data.sets=[{name: code, path: noise0, weight: 1}, {name: prose, path: noise1, weight: 0}]",
    f"data.phases=[{{from_tokens: {40 * SEQ}, weights: {{prose: 1}}}},"
    f" {{from_tokens: {100 * SEQ}, weights: {{code: 1, prose: 1}}}}]",
    "train.micro_batch=4",
    f"train.tokens={150 * SEQ}",
    "checkpoint={every_steps: 1, keep_last: 20}",
)
SIZES = [8, 8, 8, 8, 16, 16, 24, 24, 24, 24]


def recording(path, *others):
    rank_faults.record_samples(path)
    for other in others:
        other()


def turns_read(run, path):
    """Each recorded sample's set, and its place in that set's own order."""
    known = {}
    for each in open_datasets(run.last_submission()):
        stream, key = each.training(SEQ), derive_seed(42, each.fingerprint, 0)
        known |= {stream.window(permute(n, stream.windows, key), 120).tobytes(): (each.name, n) for n in range(200)}
    return [known[row.tobytes()] for row in np.fromfile(path, np.int64).reshape(-1, SEQ + 1)]


def of_set(turns, name):
    return [turn for owner, turn in turns if owner == name]


@pytest.fixture(scope="module")
def whole(lab, tmp_path_factory):
    for seed in (0, 1):
        # No window comes twice in these.
        write_token_file(str(lab.root / f"noise{seed}"), np.random.default_rng(seed).integers(60, size=(90, 100)), 119)
    path = tmp_path_factory.mktemp("whole") / "samples"
    run = lab.train(*RECIPE, rank_fault=partial(recording, path))
    return run, turns_read(run, path)


@pytest.fixture
def copy(whole, tmp_path):
    return Run(shutil.copytree(whole[0].path, tmp_path / "copy", symlinks=True))


def test_the_batch_rises_and_the_run_ends_at_its_tokens(whole):
    run, _ = whole
    assert series(run, "global_batch") == SIZES
    assert series(run, "tokens") == list(np.cumsum(SIZES) * SEQ)
    speeds = np.multiply(series(run, "tokens_per_second"), series(run, "step_seconds"))
    assert speeds / SEQ == pytest.approx(SIZES, rel=0.02)


def test_each_phase_begins_at_its_sample_and_each_set_goes_on_from_where_it_was(whole):
    _, turns = whole
    assert [name for name, _ in turns] == ["code"] * 40 + ["prose"] * 60 + [name for name, _ in turns[100:102]] * 30
    assert of_set(turns, "code") == list(range(70))
    assert of_set(turns, "prose") == list(range(90))


@pytest.mark.parametrize("step", [pytest.param(3, marks=pytest.mark.long), 5])
def test_a_resume_within_the_ramp_and_a_phase_gives_the_same_bits(lab, whole, copy, step):
    lab.resume(copy, from_step=step)
    assert series(copy, "attempt") == [1] * step + [2] * (10 - step)
    for field in ("loss", "grad_norm", "lr", "validation_loss"):
        assert series(copy, field) == series(whole[0], field)


def test_a_ramp_with_phases_does_not_depend_on_the_layout(lab, whole):
    run = lab.train(*RECIPE, *layout(4, pipeline=2, virtual_pipeline=2), "train.micro_batch=2")
    for field in ("loss", "validation_loss"):
        assert series(run, field) == pytest.approx(series(whole[0], field), abs=1e-5, rel=0)


def test_other_phases_another_batch_and_a_cool_down_repeat_and_lose_nothing(lab, whole, copy, tmp_path):
    changes = (
        "train.global_batch=32",
        f"data.phases=[{{from_tokens: {10 * SEQ}, weights: {{code: 3, prose: 1}}}}]",
        f"train.tokens={200 * SEQ}",
        "optim={decay_start: 7, schedule: 1-sqrt, min_lr: 0}",
    )
    lab.resume(copy, *changes, from_step=6, accept_changes=True, rank_fault=partial(recording, tmp_path / "samples"))
    turns = whole[1][:64] + turns_read(copy, tmp_path / "samples")
    assert series(copy, "global_batch")[6:] == [32] * 5
    assert of_set(turns, "code") == list(range(40 + 120))
    assert of_set(turns, "prose") == list(range(24 + 40))
    rates = series(copy, "lr")
    assert rates[:7] == series(whole[0], "lr")[:7]
    assert rates[7:] == pytest.approx([rates[6] * (1 - (n / 5) ** 0.5) for n in (1, 2, 3, 4)])


def test_a_rollback_across_a_phase_border_skips_just_those_batches(lab, whole, tmp_path):
    faults = partial(recording, tmp_path / "samples", partial(rank_faults.bad_batch, 48, float("nan")))
    run = lab.train(*RECIPE, "spikes={rollback: true, skip_steps: 3}", "train.steps=6", rank_fault=faults)
    (rollback,) = events(run, "rollback")
    assert (rollback["to_step"], rollback["skipped"]) == (3, [24, 64])
    assert series(run, "global_batch") == SIZES[:6]
    assert turns_read(run, tmp_path / "samples")[64:] == whole[1][64:104]
