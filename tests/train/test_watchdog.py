"""The supervisor and its agent, around real ranks with planted faults."""

import pickle
from functools import partial

import pytest
from support import events, rank_faults, series
from support.lab import layout
from support.rank_faults import only

from staffel.report.status.run_status import read_status

pytestmark = pytest.mark.slow
WATCHED = ("job.retries=2", "job.hang_timeout=3s")
TWO = layout(2)


@pytest.mark.parametrize(
    ("ranks", "culprit"),
    [pytest.param(layout(2, tensor=2), 0, marks=pytest.mark.long), (layout(4, pipeline=2), 3)],
    ids=["tp2", "pp2-dp2"],
)
def test_the_rank_that_the_others_wait_for_is_named_and_restarted(lab, ranks, culprit):
    run = lab.train(*ranks, *WATCHED, rank_fault=partial(only, rank_faults.pause_during, 8, 600, rank=culprit))
    (failure,) = events(run, "setback")
    assert (failure["cause"], failure["ranks"], failure["step"]) == ("hang", [culprit], 7)
    assert "rank_faults.py" in failure["detail"]
    assert f"==> rank {culprit} <==" in (run.attempt_path(1) / "stacks.txt").read_text()
    assert pickle.loads((run.attempt_path(1) / "flight/rank_1").read_bytes())["entries"]
    assert len(series(run)) == 10


def test_a_save_may_take_longer_than_a_step_may(lab):
    run = lab.train(*WATCHED, "train.steps=2", "job.hang_timeout=1s", rank_fault=partial(rank_faults.slow_writes, 2.6))
    assert events(run, "setback") == []


def test_a_finished_run_that_hangs_in_its_teardown_has_finished(lab):
    run = lab.train(
        *WATCHED,
        "train.steps=2",
        "job.hang_timeout=1s",
        "site.network.silence=1s",
        rank_fault=rank_faults.hang_in_teardown,
    )
    assert (run.last_attempt(), events(run, "setback")) == (1, [])


def test_term_makes_all_ranks_save_so_that_no_step_is_repeated(lab):
    run = lab.train(*TWO, *WATCHED, rank_fault=partial(only, rank_faults.term_during, 7, rank=1))
    assert events(run, "resumed")[0]["step"] == 7
    assert [line["loss"] for line in run.metrics.read()] == series(lab.reference(*TWO))


def test_at_the_deadline_the_ranks_leave_a_checkpoint(lab):
    run = lab.train(*TWO, *WATCHED, rank_fault=partial(only, rank_faults.deadline_after, 7, rank=0), ends="stopped")
    assert (read_status(run).cause, read_status(run).step) == ("time-limit", 7)
    assert [save["step"] for save in events(run, "saved")] == [5, 7]


@pytest.mark.parametrize(
    ("error", "cause", "attempts", "said"),
    [
        (ModuleNotFoundError("No module named 'apex'"), "config", 1, "apex"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB."), "memory", 1, "micro"),
        (ZeroDivisionError("planted"), "unknown", 3, "3 attempts failed after step 6"),
    ],
    ids=["config", "memory", "same-step"],
)
def test_a_hopeless_run_stops_and_the_person_is_told(lab, error, cause, attempts, said):
    tell = 'notify.command=echo "$STAFFEL_STATE $STAFFEL_CAUSE $STAFFEL_STEP" >> told'
    run = lab.train(*WATCHED, tell, rank_fault=partial(rank_faults.raise_during, 7, error), ends="failed")
    assert (read_status(run).cause, read_status(run).attempt) == (cause, attempts)
    assert said in read_status(run).detail
    assert (run.path / "told").read_text() == f"failed {cause} 6\n"


def test_a_command_that_fails_does_not_fail_the_finished_run(lab):
    run = lab.train("train.steps=1", "notify.command=[ -d . ] && echo $STAFFEL_STATE > told; exit 7")
    assert (run.path / "told").read_text() == "finished\n"
    assert "status 7" in read_status(run).warnings[0]


def test_a_persistently_slow_rank_is_named(lab):
    run = lab.train(*TWO, rank_fault=partial(rank_faults.slow_forward_passes, 0.15))
    assert [event["ranks"] for event in events(run, "slow")] == [[1]]


def test_a_device_that_is_slow_at_the_start_is_named_and_still_used(lab):
    run = lab.train(*TWO, *WATCHED, rank_fault=partial(only, rank_faults.slow_matrix_products, rank=1))
    assert "is slow: its matrix product takes" in read_status(run).warnings[0]
    assert run.last_attempt() == 1


@pytest.mark.parametrize(
    ("fault", "cause"), [(rank_faults.wrong_matrix_products, "hardware"), (rank_faults.wrong_sums, "network")]
)
def test_a_device_or_a_network_that_computes_wrongly_never_trains(lab, fault, cause):
    run = lab.train(*TWO, rank_fault=partial(only, fault, rank=1), ends="failed")
    assert (read_status(run).cause, run.metrics.read()) == (cause, [])
