"""A run in which no step had a gradient to apply fails with the cause, and never counts as finished."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import events, rank_faults, series

from staffel.data.tokenfile import write_token_file
from staffel.errors import InputError

pytestmark = pytest.mark.slow


def overflow_always():
    from megatron.core.optimizer import ChainedOptimizer

    ChainedOptimizer.prepare_grads = lambda _: True


def only_document_ends():
    """Overrides with which no token has a loss weight."""
    write_token_file("ends", [np.full(200, 119)] * 40, 119)
    return (f"data.sets=[{Path('ends').absolute()}]", "data.eod=119", "train.eod_loss=false")


def test_a_run_whose_every_update_overflowed_fails(lab):
    run = lab.train("train.precision=fp16", "train.steps=3", rank_fault=overflow_always, ends="failed")
    assert events(run, "ended")[-1]["cause"] == "numerics"
    assert "fp16 overflowed" in events(run, "ended")[-1]["detail"]


def test_a_run_in_which_no_token_counts_fails_also_across_a_stop_and_when_it_is_submitted_again(lab):
    stop = partial(rank_faults.stop_during, 2)
    run = lab.train(*only_document_ends(), "train.steps=3", rank_fault=stop, ends="stopped")
    for _ in range(2):
        lab.resume(run, ends="failed")
        assert "no token has a loss weight" in events(run, "ended")[-1]["detail"]
    with pytest.raises(InputError, match="has trained nothing"):
        lab.freeze(run.path, "train.steps=2")


def test_a_long_run_that_learns_nothing_fails_early(lab):
    small = ("train.global_batch=1", "train.micro_batch=1", "model.layers=1", "validation.every_steps=0")
    run = lab.train(*only_document_ends(), *small, "train.steps=150", "checkpoint.every_steps=0", ends="failed")
    assert len(series(run)) == 100


def test_a_branch_must_train_itself_but_a_run_that_has_trained_may_end_with_steps_that_do_not(lab):
    run, words = lab.train("train.steps=1"), (*only_document_ends(), "train.steps=2")
    lab.supervise(lab.freeze(run.path, *words, branch=f"{run.path.name}-branch"), ends="failed")
    lab.resume(run, *words, accept_changes=True)
