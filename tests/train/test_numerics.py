from functools import partial

import numpy as np
import pytest
from support import events, rank_faults, series
from support.lab import layout
from support.rank_faults import bad_batch, only, several

from staffel.report.status.run_status import read_status
from staffel.run.checkpoints import committed
from staffel.train.progress import describe_spike

slow = pytest.mark.slow
BATCH = 24
ROLLING = ("train.steps=20", "spikes.rollback=true", "spikes.skip_steps=3", "model.layers=2", "job.retries=2")
NAN = float("nan")


@slow
def test_a_non_finite_step_reaches_neither_the_weights_nor_a_checkpoint(lab, tmp_path):
    faults = (partial(bad_batch, 9 * BATCH, NAN), partial(rank_faults.watch_weights, tmp_path / "finite"))
    run = lab.train("job.retries=2", rank_fault=partial(several, *faults), ends="failed")
    assert (tmp_path / "finite").read_text() == "True"
    status = read_status(run)
    assert (status.cause, status.step, status.checkpoint_step, status.attempt) == ("numerics", 9, 5, 2)


@slow
def test_a_non_finite_step_that_does_not_come_again_leaves_no_trace(lab):
    run = lab.train(*layout(2), "job.retries=2", rank_fault=partial(only, bad_batch, 7 * BATCH, NAN, rank=1))
    assert series(run) == series(lab.reference(*layout(2)))


@slow
@pytest.mark.parametrize("weight", [3.0, NAN], ids=["spike", "not-finite"])
def test_a_rollback_skips_the_offending_batches_and_says_so(lab, tmp_path, weight):
    lab.train(*ROLLING, "train.steps=23", rank_fault=partial(rank_faults.record_samples, tmp_path / "all"))
    faults = (
        partial(bad_batch, 16 * BATCH, weight),
        partial(only, rank_faults.record_samples, tmp_path / "2", attempt=2),
    )
    run = lab.train(*ROLLING, rank_fault=partial(several, *faults))

    (rollback,) = events(run, "rollback")
    assert (rollback["step"], rollback["to_step"], rollback["skipped"]) == (17, 10, [14 * BATCH, 17 * BATCH])
    assert "skips samples 336 to 407" in read_status(run).warnings[0]
    everything, trained = (np.fromfile(tmp_path / name, np.int64).reshape(-1, BATCH, 33) for name in ("all", "2"))
    assert np.array_equal(trained, everything[[*range(10, 14), *range(17, 23)]])
    assert [event["checkpoint"] for event in events(run, "set_aside")] == ["step_0000015"]
    assert committed.newest(run).manifest.tokens == 20 * BATCH * 32

    losses = series(run)
    assert series(lab.resume(run, from_step=10)) == losses


@slow
def test_rollbacks_that_do_not_help_end_the_run(lab):
    run = lab.train(
        *ROLLING, "spikes.max_rollbacks=1", rank_fault=partial(rank_faults.poison_weights, 7), ends="failed"
    )
    assert "2 rollbacks led to no new checkpoint" in read_status(run).detail


def test_noise_and_a_falling_loss_are_no_spikes():
    noise = np.random.default_rng(0).normal(0, 0.4, 5000)
    for losses in (2 + noise, np.linspace(11, 2, 200) + noise[:200] / 10):
        assert not any(describe_spike(loss, losses[:step][-50:], 1.2) for step, loss in enumerate(losses))
    assert describe_spike(2.5, 2 + noise[:50] / 20, 1.2)
    assert not describe_spike(2.3, 2 + noise[:50] / 20, 1.2)
